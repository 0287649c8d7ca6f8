"""The sine and cosine of degrees, which are exact at right angles."""

import math

from scipy import special

from gradfuse.compiler.library.scipy_.special.rules import define

_DEGREE = math.pi / 180

define(special.sindg, lambda out, x: _DEGREE * special.cosdg(x))
define(special.cosdg, lambda out, x: -_DEGREE * special.sindg(x))
