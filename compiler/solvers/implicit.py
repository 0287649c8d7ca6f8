"""The derivatives of the solution of residual(x) = 0, and whether they can be trusted."""

from __future__ import annotations

import functools

import numpy as np
import scipy.sparse.linalg

from gradfuse.compiler import tuning
from gradfuse.compiler.ir import Array, Node, sizes
from gradfuse.compiler.ops.activity import active_nodes
from gradfuse.compiler.ops.basic import Identity
from gradfuse.compiler.ops.elementwise import Elementwise
from gradfuse.compiler.ops.shape import RESHAPE
from gradfuse.compiler.solvers.functions import NO, Derivative, Function, Map, held, probe, pushed, staged
from gradfuse.compiler.solvers.krylov import LinearSystem, inverse
from gradfuse.compiler.solvers.linear import FAILED, SINGULAR, corrected, doubted, linear, tied
from gradfuse.compiler.solvers.matrices import DENSE, Matrices

_FEW = 32  # unknowns, which are never worth iterating for
_ITERATED_TO = 1e-10
_NEAR = 1e-4  # a solve that reports no success is taken as done if Newton's step from it is this small a part of it
_STEADY = 0.1  # over that step, a Jacobian changes by less than this part unless it is singular nearby


def direct_solve(_: Derivative | None, b: Array, transposed: bool, matrices: Matrices, slopes: Array) -> Array:
    return matrices.solved(matrices.factored(slopes[..., None, None], np.zeros((1, 1)), transposed), b)


def _slopes(residual: Function, x: Array, direction: Array) -> Array:
    return pushed(residual, [x], [direction])[1]


def _is_elementwise(nodes: set[Node], x: Node) -> bool:
    plain = (isinstance(n.op, Elementwise | Identity) or n.op is RESHAPE or n is x for n in nodes)
    return x.shape == (1,) or (all(plain) and all(n.type.elements == x.type.elements for n in nodes))


class Equations:
    """A residual and its root, both flat and real. `symmetric` says that the residual is a gradient."""

    def __init__(self, residual: Map, x: Array, matrices: Matrices, symmetric: bool = False) -> None:
        self._residual, self._x = Function.of(residual, x), held(x)
        fixed, own = held(self._residual), self._residual.arguments[0]
        moving = active_nodes(fixed.graph.nodes, [own])
        count, largest = sizes.typical(x.shape[0]), max(node.type.nbytes for node in moving)
        fits = count <= tuning.DENSE_UNKNOWNS and count * largest <= tuning.DENSE_JACOBIAN_BYTES
        self._fixed, self._iterates = fixed, False
        if _is_elementwise(moving, own):
            slope = _slopes(fixed, self._x, np.ones_like(self._x))
            self._solve: Map = lambda b: b / slope
        elif count <= _FEW or fits or matrices is not DENSE:
            self._solve = linear(direct_solve, matrices, matrices.jacobian(fixed, self._x))
        else:
            method = scipy.sparse.linalg.cg if symmetric else scipy.sparse.linalg.lgmres
            product = Function.of(functools.partial(_slopes, fixed, self._x), x)
            self._solve = linear(inverse, LinearSystem(method, product, self._x, None, {"rtol": _ITERATED_TO}))
            self._iterates = True

    def _step(self) -> Array:
        return self._solve(self._fixed(self._x))

    @staged
    def _is_singular(self) -> Array:
        """Both a Jacobian without full rank and a multiple root fail to give a direction back."""
        if self._iterates:  # which would not converge
            return False
        step = self._step()
        tiny = np.finfo(float).tiny
        direction = step / (np.max(abs(step)) + tiny) + probe(np.ones_like(step), 0) / 4
        lost = self._lost(step, direction)
        if np.max(abs(lost)) <= _STEADY * np.max(abs(direction)):
            return NO
        # Unknowns in very different units make much of a small change, but only once.
        return ~(np.max(abs(self._lost(step, lost))) <= _STEADY**2 * np.max(abs(lost)))

    def _lost(self, step: Array, direction: Array) -> Array:
        return self._solve(_slopes(self._fixed, self._x - step, direction)) - direction

    def _is_far(self, slack: Array) -> Array:
        return ~(np.max(abs(self._step())) <= slack + _NEAR * np.max(abs(self._x)))

    @staged
    def is_kinked(self, slack: Array) -> Array:
        """Where the residual jumps past 0, Newton's steps do not shrink."""
        if not (np.any(self._fixed(self._x) != 0) & self._is_far(slack)):
            return NO
        step = self._step()
        return ~(np.max(abs(self._solve(self._fixed(self._x - step)))) < np.max(abs(step)) / 2)

    @staged
    def has_failed(self, trusted: Array, slack: Array) -> Array:
        """A solver may give up only because rounding hides its progress, and some give no verdict at all."""
        return False if trusted else self._is_far(slack)

    def root(self, order: int, start: Array | None = None) -> Array:
        """`start` is the root with those derivatives that need no solve."""
        return corrected(self._residual, self._x if start is None else start, self._solve, order)

    def checked_root(self, derivative: Derivative, trusted: Array, slack: Array) -> Array:
        failed, singular, root = self.has_failed(trusted, slack), self._is_singular(), self.root(derivative.order)
        root = root if derivative.moves(root) else tied(root, singular, derivative)
        return doubted(root, {SINGULAR: singular, FAILED: failed & np.logical_not(singular)})
