"""Primitives of linear algebra. Each works on the last two axes, and maps over the others."""
