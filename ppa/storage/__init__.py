"""Objects at URLs: naming, fetching, caching and locking them."""
