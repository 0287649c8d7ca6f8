"""The primitive behind `relu` and `max_pool2d`."""

from __future__ import annotations

import numpy as np

from gradfuse.compiler.ops.c_forms import extreme, helper
from gradfuse.compiler.ops.elementwise import Elementwise, absorb

# `maximum`, but at a tie the whole gradient goes to the first operand. `where` would do, at many times the cost.
FIRST_MAXIMUM = Elementwise(
    np.maximum,
    lambda g, out, a, b: absorb(out == a, g),
    lambda g, out, a, b: absorb(out != a, g),
    name="first_maximum",
    c=[helper("maximum", 2), extreme(">")],
    discards=True,
)
