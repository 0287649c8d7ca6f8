"""Some eigenpairs of a Hermitian pencil (A, M), whose two sparse matrices are given by their entries."""

from __future__ import annotations

import numpy as np

from gradfuse.compiler.ir import Array, Node, Type
from gradfuse.compiler.ir.sizes import Dim
from gradfuse.compiler.ops.indexing import SCATTER
from gradfuse.compiler.ops.kernel import Kernel
from gradfuse.compiler.ops.linalg.common import conjugate, conjugating, like_first, real_dtype
from gradfuse.compiler.ops.linalg.sparse import SPARSE_SOLVE, Options
from gradfuse.compiler.ops.linalg.ties import warn_of_tie


def sparse_eigsh(
    *arrays: Array, k: int, general: bool, shifted: bool, signed: bool, ordered: bool, options: Options
) -> tuple[Array, Array]:
    """The arrays are the values, rows and columns of A, those of M, the shift, and the vector to start from.

    SciPy's order depends on whether vectors are asked for; `ordered` says that they are. With `signed`, each vector
    leans towards the start, so that its sign stays the same from one call to the next.
    """
    import scipy.sparse.linalg

    start, settings = arrays[7], dict(options)
    a, m = (scipy.sparse.csc_array((arrays[i], arrays[i + 1 : i + 3]), (len(start),) * 2) for i in (0, 3))
    settings |= {"M": m if general else None, "sigma": arrays[6].item() if shifted else None, "v0": start}
    values, vectors = scipy.sparse.linalg.eigsh(a, k, rng=0, **settings)
    if not ordered and a.dtype.kind != "c":
        ranks = {} if shifted else {"LM": abs(values), "SM": -abs(values), "SA": -values}
        order = np.argsort(ranks.get(str(settings["which"]), values), kind="stable")
        values, vectors = values[order], vectors[:, order]
    if signed:
        vectors = vectors * np.sign(start @ vectors).conj()
    return values.astype(a.real.dtype), vectors.astype(a.dtype)


def sparse_untied(x: Array, b: Array, scale: Array) -> Array:
    """A copy of x, with a warning if it has grown from b as it does only where an eigenvalue is repeated."""
    limit = np.finfo(x.dtype).eps ** -0.8 * np.max(abs(b), -2)
    if not np.all(np.max(abs(x), -2) * scale[..., None] <= limit):
        warn_of_tie()
    return x.copy()


def _type(*inputs: Type, k: int, **settings: object) -> Type:
    start = inputs[-1]
    return Type.several([Type((k,), real_dtype(start.dtype)), Type((*start.shape, k), start.dtype)])


def _product(matrix: tuple[Array, ...], x: Array) -> Array:
    values, rows, columns = matrix
    return SCATTER(np.zeros_like(x), values[:, None] * x[columns], rows, axis=0, add=True)


def _dots(x: Array, y: Array) -> Array:
    return np.sum(conjugate(x) * y, 0)


def _shifted_solve(a: tuple[Array, ...], m: tuple[Array, ...], values: Array, vectors: Array, b: Array) -> Array:
    """For each eigenpair, a solution of the singular (A - value M) x = b, where b is orthogonal to the vector.

    Adding to the diagonal where the vector is largest makes the matrix regular and keeps it sparse. The solution is
    then 0 there, so what was added has no effect.
    """
    peak, k = np.argmax(np.abs(vectors), 0)[:, None], values.shape[0]
    stiff = np.broadcast_to(np.append(np.abs(a[0]), np.abs(values).max() * np.abs(m[0])).max(), (k, 1))
    entries = np.concatenate([np.broadcast_to(a[0], (k, *a[0].shape)), -values[:, None] * m[0], stiff], 1)
    at = (np.concatenate([np.broadcast_to(x, (k, *x.shape)) for x in (a[i], m[i])] + [peak], 1) for i in (1, 2))
    x = SPARSE_SOLVE(entries, *at, b.T[..., None], transposed=False, options=(), warns=False)[..., 0].T
    x = np.where(np.any(b != 0, 0) | np.isfinite(x), x, 0)  # a repeated eigenvalue whose vector is not used
    return _UNTIED(x, b, stiff[0, 0])


@conjugating
def _rule(i: int, g: Array, out: Array, *inputs: Array, options: Options, **settings: object) -> Array:
    (values, vectors), a, m = out, inputs[:3], inputs[3:6]
    unit = 0 if dict(options)["mode"] == "buckling" else 3  # the matrix in whose norm the vectors have length 1
    weighted = _product(m, vectors)
    mass = _dots(vectors, weighted).real
    pulled = np.zeros_like(vectors) if g[0] is None else vectors * (g[0] / mass)
    if g[1] is not None:
        along = _dots(vectors, g[1])
        x = _shifted_solve(a, m, values, vectors, g[1] - _product(inputs[unit : unit + 3], vectors) * along)
        pulled = pulled - x + vectors * (_dots(weighted, x) / mass)
    pulled = -values * pulled if i else pulled
    if g[1] is not None and i == unit:
        pulled = pulled - 0.5 * along.real * vectors
    return np.sum(pulled[inputs[i + 1]] * conjugate(vectors[inputs[i + 2]]), 1)


class _Eigsh(Kernel):
    def differentiable(self, node: Node, i: int) -> bool:
        return i in (0, 3)

    def batch(self, node: Node, size: Dim, *inputs: Array) -> None:
        return None


_UNTIED = Kernel(sparse_untied, like_first, lambda i, g, *_: None if i else g, core=(2, 2, 0))
SPARSE_EIGSH = _Eigsh(sparse_eigsh, _type, _rule, core=(1, 1, 1, 1, 1, 1, 0, 1), holomorphic=False)
