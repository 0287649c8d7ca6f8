"""np.linalg, apart from its norms and plain products."""

from __future__ import annotations

import numpy as np

from gradfuse.compiler.ir import Array
from gradfuse.compiler.library.numpy_._matrices import square
from gradfuse.compiler.ops.linalg.triangular import CHOLESKY
from gradfuse.compiler.tracing.define import implements


@implements(np.linalg.cholesky)
def cholesky(a: Array, /, *, upper: bool = False) -> Array:
    return CHOLESKY(square(a).mT).mT if upper else CHOLESKY(square(a))
