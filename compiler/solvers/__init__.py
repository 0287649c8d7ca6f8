"""Solvers and their derivatives.

While a function is traced, a solver is one node. It is written out for each back end after the adjoint has been made:
as a call of SciPy, or for C as loops of its own; and its derivatives as those of the problem that it solves.
"""
