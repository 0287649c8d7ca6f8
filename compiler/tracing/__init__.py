"""Turning a run of the user's function into a graph."""
