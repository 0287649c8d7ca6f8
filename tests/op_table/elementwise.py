import math

import numpy as np

from op_table import Case, between, positive, real

ANY = "negative positive square exp exp2 expm1 sin cos sinh cosh tanh arctan arcsinh absolute fabs sign floor ceil trunc rint deg2rad radians rad2deg degrees conjugate"  # noqa: E501
POSITIVE = "sqrt cbrt reciprocal log log2 log10 log1p"
UNIT = "tan arcsin arccos arctanh"
BINARY = "add subtract multiply arctan2 hypot logaddexp logaddexp2 maximum minimum fmax fmin copysign heaviside"
BINARY_POSITIVE = "divide power float_power remainder fmod floor_divide"
COMPLEX = "negative square exp exp2 expm1 sin cos tan sinh cosh tanh arcsin arccos arctan arcsinh arccosh arctanh sqrt reciprocal log log2 log10 log1p absolute sign conjugate real imag angle"  # noqa: E501
COMPARISONS = "less less_equal greater greater_equal equal not_equal logical_and logical_or logical_xor"
MATH = "exp expm1 sqrt log log2 log10 log1p sin cos tan sinh cosh tanh asin acos atan asinh atanh fabs degrees cbrt"
LABELS = np.array([2, 0, 1], np.uint8)


def out_and_where(x, y):
    out = x * 2
    np.multiply(x, y, out=out, where=y > 0)
    np.exp(out, out)
    return out


CASES = [
    *(Case(name, getattr(np, name), real(2, 3)) for name in ANY.split()),
    *(Case(name, getattr(np, name), positive(2, 3)) for name in POSITIVE.split()),
    *(Case(name, getattr(np, name), between(-0.8, 0.8, 2, 3)) for name in UNIT.split()),
    Case("arccosh", np.arccosh, between(1.5, 3, 4)),
    *(Case(name, getattr(np, name), real(2, 1, 3), real(4, 1)) for name in BINARY.split()),
    *(Case(name, getattr(np, name), positive(2, 1, 3), positive(4, 1)) for name in BINARY_POSITIVE.split()),
    *(Case(f"{name}-empty", getattr(np, name), positive(0, 3), positive(3)) for name in ("add", "divide", "maximum")),
    *(Case(f"{name}-scalars", getattr(np, name), positive(), positive()) for name in ("power", "divide", "minimum")),
    *(
        Case(f"{n}-complex", lambda a, b, f=getattr(np, n): f(a + 1j * b), real(3), positive(3))
        for n in COMPLEX.split()
    ),
    *(
        Case(f"{n}-complex", lambda a, b, f=getattr(np, n): f(a + 1j * b, b - 0.5j * a), real(3), positive(3))
        for n in ("add", "subtract", "multiply", "divide", "power", "maximum")
    ),
    *(Case(name, lambda a, b, f=getattr(np, name): a * f(a, b), real(2, 3), real(3)) for name in COMPARISONS.split()),
    *(Case(f"math-{name}", getattr(math, name), between(0.2, 0.8), single=False) for name in MATH.split()),
    Case("math-binary", lambda a, b: math.atan2(a, b) + math.hypot(a, b, 1) * math.pow(a, b), positive(), positive()),
    Case(
        "operators",
        lambda a, b: (a + b, a - b, a * b, a / b, a**b, a % b, a // b, -a, +a, abs(a)),
        positive(3),
        positive(2, 3),
    ),
    Case("reflected", lambda a: (1 + a, 1 - a, 2 * a, 2 / a, 2**a, 5 % a, 5 // a, divmod(a, 0.3)), positive(3)),
    Case("integer-powers", lambda a: [a**k for k in (-3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 0.5, -0.5, 1.5)], positive(3)),
    Case("bit-operators", lambda a, k: a * (((k << 1) | 1) ^ (k >> 1) & ~k), real(3), LABELS),
    Case("integer-data", lambda a, k: (a * k, a + k / 2, a ** (k + 1), k - 3), positive(3), LABELS),
    Case("bool-data", lambda a, m: (a * m, a + (m + m), a - ~m), real(3), LABELS > 0),
    Case("where", lambda a, b: np.where(a > 0, a, b), real(2, 3), real(3)),
    Case("where-scalars", lambda a: (np.where(a > 0, a, 0), np.where(a > 0, 1.0, 2) * a), real(5)),
    Case(
        "clip",
        lambda a, b: (np.clip(a, -0.5, 0.5), a.clip(b), np.clip(a, None, b), a.clip(max=0.1)),
        real(2, 4),
        real(4),
    ),
    Case("round", lambda a: (a * np.round(a), a * a.round(1), a * np.around(30 * a, -1)), real(5)),
    Case("modf-frexp-ldexp", lambda a: (np.modf(3 * a), np.frexp(a), np.ldexp(a, LABELS)), real(3)),
    Case("predicates", lambda a: a * (np.isfinite(a) & ~np.isnan(a) & ~np.isinf(a) & np.signbit(a)), real(5)),
    Case("astype", lambda a: (a.astype(np.float64), a * (4 * a).astype(int), a * a.astype(bool)), real(4)),
    Case("out-where", out_and_where, real(5), real(5)),
    Case("outer", lambda a, b: (np.subtract.outer(a, b), np.multiply.outer(a, b)), real(2, 3), real(4)),
    Case("builtins", lambda a: (sum(a), max(a), min(a[0], a[1], 0.1), abs(a[2]), float(a[1]), pow(a[0], 2)), real(4)),
]
