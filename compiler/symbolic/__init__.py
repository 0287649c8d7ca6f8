"""Between graphs and SymPy. Every module here imports SymPy, so none is imported until it is needed."""
