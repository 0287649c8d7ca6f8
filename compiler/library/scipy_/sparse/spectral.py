"""A few eigenvalues and eigenvectors of a Hermitian sparse matrix."""

from __future__ import annotations

from typing import Any

import numpy as np
import scipy.sparse
from scipy.sparse import linalg

from gradfuse.compiler.errors import ShapeError, unhandled
from gradfuse.compiler.ir import Array
from gradfuse.compiler.library.scipy_.sparse.direct import square
from gradfuse.compiler.ops.linalg.sparse_spectral import SPARSE_EIGSH
from gradfuse.compiler.solvers.functions import held
from gradfuse.compiler.tracing.define import asarray, cast, implements


@implements(linalg.eigsh)
def eigsh(
    A: Any,
    k: int = 6,
    M: Any = None,
    sigma: Array | None = None,
    which: str = "LM",
    v0: Array | None = None,
    ncv: int | None = None,
    maxiter: int | None = None,
    tol: float = 0,
    return_eigenvectors: bool = True,
    Minv: object = None,
    OPinv: object = None,
    mode: str = "normal",
    rng: object = None,
) -> Any:
    """`Minv`, `OPinv` and `rng` choose only how the same answer is found."""
    if any(isinstance(matrix, linalg.LinearOperator) for matrix in (A, M)):
        raise unhandled("scipy.sparse.linalg.eigsh", "a LinearOperator")
    a = square(A)
    n, dtype = a.shape[0], np.result_type(a.dtype, np.float32, *([] if M is None else [M.dtype]))
    m = square(scipy.sparse.eye_array(n, dtype=dtype) if M is None else M)
    if m.shape != a.shape or not 0 < k < n:
        raise ShapeError(f"eigsh cannot find {k} eigenvalues for A of shape {a.shape} and M of shape {m.shape}")
    operands = [x for values, *at in (a.entries(), m.entries()) for x in (cast(values, dtype), *map(asarray, at))]
    start = np.random.default_rng(0).uniform(-1, 1, n) if v0 is None else v0
    given = {"which": which, "ncv": ncv, "maxiter": maxiter, "tol": tol, "mode": mode}
    values, vectors = SPARSE_EIGSH(
        *operands,
        *held((asarray(0.0 if sigma is None else sigma), asarray(start, dtype).reshape(n))),
        k=int(k),
        general=M is not None,
        shifted=sigma is not None,
        signed=v0 is None,
        ordered=bool(return_eigenvectors),
        options=tuple(given.items()),
    )
    return (values, vectors) if return_eigenvectors else values
