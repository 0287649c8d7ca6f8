"""What a factorisation leaves open: the basis for a null space, and complex phases.

A function that does not depend on these choices gets its gradient. Where the chain rule cannot be relied on, the
undetermined terms are left out with a warning.
"""

from __future__ import annotations

import warnings

import numpy as np

from gradfuse.compiler.ir import Array
from gradfuse.compiler.ir.op import Usually
from gradfuse.compiler.ir.sizes import Dim
from gradfuse.compiler.ops.kernel import Kernel
from gradfuse.compiler.ops.linalg.common import adjoint, conjugate, like_first


def significant(x: Array, scale: Array) -> Array:
    """Where x is more than the rounding error of a computation with the matrices in `scale`."""
    return abs(x) > np.sqrt(np.finfo(x.dtype).eps) * abs(scale).max((-2, -1), keepdims=True, initial=0)


def unless_arbitrary(g: Array, dependence: Array) -> Array:
    """A copy of g, with a warning if the function's dependence on an arbitrary choice of vectors is not 0."""
    if significant(dependence, g).any():
        warnings.warn(
            "the gradient may be incomplete: the function depends on vectors that a factorisation picks arbitrarily, "
            "such as a basis of a null space or a complex phase",
            RuntimeWarning,
            stacklevel=2,
        )
    return g.copy()


def phase_slopes(vectors: Array, g: Array) -> Array:
    """The function's slope in the phase of each column."""
    return (conjugate(vectors) * g).imag.sum(-2, keepdims=True)


def with_real_entries(g: Array, vectors: Array, anchors: Array, slopes: Array) -> Array:
    """The gradient in vectors whose phases are such that their entries at `anchors` stay real."""
    usable = anchors & (np.abs(vectors) > np.finfo(g.dtype).eps ** 0.5)
    return g - 1j * np.where(usable, slopes / np.where(usable, vectors.real, 1), 0)


def row_mask(x: Array, row: int) -> Array:
    return (np.arange(x.shape[-2], like=x) == (row if row >= 0 else x.shape[-2] + row))[:, None]


def leading_columns(q: Array, g: Array | None, count: Dim) -> tuple[Array, Array | None]:
    """The first columns of a unitary matrix and their gradient, which takes in that of the space that is left."""
    if q.shape[-1] == count:
        return q, g
    first, rest = q[..., :count], q[..., count:]
    if g is None:
        return first, None
    mixing = adjoint(rest) @ g[..., count:]
    g = UNLESS_ARBITRARY(g, mixing - adjoint(mixing))
    return first, g[..., :count] - rest @ (adjoint(g[..., count:]) @ first)


UNLESS_ARBITRARY = Kernel(
    unless_arbitrary,
    like_first,
    lambda i, g, *_: None if i else g,
    core=(2, 2),
    written_out=lambda g, dependence: Usually(lambda g, _: g, unless=significant(dependence, g)),
)
