"""LU factors that are kept for many solves. They have no derivative, and a singular matrix gives inf or NaN."""

from __future__ import annotations

import numpy as np

from gradfuse.compiler.ir import Array, Node, Type
from gradfuse.compiler.ir.sizes import Dim
from gradfuse.compiler.ops.c_forms import Routine
from gradfuse.compiler.ops.kernel import Kernel
from gradfuse.compiler.ops.linalg.common import like_last
from gradfuse.compiler.ops.rows import varies


def decompose(columns: Array) -> Array:
    """The columns of both factors, and then a row of the swaps."""
    import scipy.linalg

    packed, swaps, _ = scipy.linalg.lapack.dgetrf(columns.T)
    return np.concatenate([packed.T, swaps[None]])


def substitute(factors: Array, rows: Array) -> Array:
    """The solution for each row."""
    import scipy.linalg

    given = rows.reshape(-1, rows.shape[-1]).T
    return scipy.linalg.lapack.dgetrs(factors[:-1].T, factors[-1].astype(np.int32), given)[0].T.reshape(rows.shape)


def band_decompose(columns: Array) -> Array:
    """The factors of a band in LAPACK's form, which reaches equally far each way. Each column ends with its swap."""
    import scipy.linalg

    packed, swaps, _ = scipy.linalg.lapack.dgbtrf(columns.T, columns.shape[1] // 3, columns.shape[1] // 3)
    return np.column_stack([packed.T, swaps])


def band_substitute(factors: Array, rows: Array) -> Array:
    import scipy.linalg

    given, reach, swaps = rows.reshape(-1, rows.shape[-1]).T, factors.shape[1] // 3, factors[:, -1].astype(np.int32)
    return scipy.linalg.lapack.dgbtrs(factors[:, :-1].T, reach, reach, given, swaps)[0].T.reshape(rows.shape)


class _OfOneMatrix(Kernel):
    def batch(self, node: Node, size: Dim, *inputs: Array) -> Array | None:
        return None if varies(inputs[0], node.inputs[0]) else self(*inputs)


_DECOMPOSE = _OfOneMatrix(
    decompose,
    lambda a: Type((a.shape[0] + 1, a.shape[1]), a.dtype),
    None,
    core=(1,),
    routines=(Routine("decompose", home="call", lapack=True),),
)
SUBSTITUTE = _OfOneMatrix(substitute, like_last, None, core=(1, 1), routines=(Routine("substitute"),))
BAND_DECOMPOSE = _OfOneMatrix(
    band_decompose,
    lambda a: Type((a.shape[0], a.shape[1] + 1), a.dtype),
    None,
    core=(1,),
    routines=(Routine("band_decompose"),),
)
BAND_SUBSTITUTE = _OfOneMatrix(band_substitute, like_last, None, core=(1, 1), routines=(Routine("band_substitute"),))


def factored(matrix: Array) -> Array:
    return _DECOMPOSE(matrix.T)
