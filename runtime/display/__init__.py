"""A compiled function as a web page, a notebook cell or DOT. The templates hold the layout, and nothing else."""
