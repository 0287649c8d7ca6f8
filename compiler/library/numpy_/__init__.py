"""NumPy, one family of functions to a module."""
