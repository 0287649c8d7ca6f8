"""Primitives of linear algebra. Each works on the last two axes, and maps over the others.

They lie above the adjoint and the passes, which the rules for repeated eigenvalues call.
"""
