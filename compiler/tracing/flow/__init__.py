"""Conditionals and loops of the user's code as nodes of the graph."""
