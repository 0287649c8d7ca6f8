"""SciPy, one subpackage to a module."""
