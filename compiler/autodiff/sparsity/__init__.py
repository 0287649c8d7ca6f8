"""Sparse Jacobians and Hessians: the pattern from the graph, a colouring, and one product for each colour."""
