"""The native back end: C for a graph, and its build."""
