"""The training recipes, and each library's way to run them."""
