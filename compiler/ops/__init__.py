"""The primitives. Everything else in NumPy and SciPy is a function over them, in `library`."""
