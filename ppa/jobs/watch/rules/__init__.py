"""A rule is a function of a `Job`, whose keyword arguments are its thresholds."""
