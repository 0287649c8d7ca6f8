"""The error and gamma functions of `math`, which must not make a saved module need SciPy."""

import math

from gradfuse.compiler.library.python import python_number
from gradfuse.compiler.ops.gamma import MATH_ERF, MATH_ERFC, MATH_GAMMA, MATH_LGAMMA
from gradfuse.compiler.tracing import table

_OPS = {math.erf: MATH_ERF, math.erfc: MATH_ERFC, math.gamma: MATH_GAMMA, math.lgamma: MATH_LGAMMA}

for _function, _op in _OPS.items():
    table.register(_function, lambda x, /, *, _op=_op: python_number(_op(python_number(x, float))))
