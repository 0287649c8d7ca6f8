"""The C forms of elementwise ops. An op that has none here runs as a NumPy call."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np


class Form(NamedTuple):
    """C text in which {0}, {1} and {2} are the operands, and {t} is their type: `f64`, or `vf64` for vectors.

    `vector` is the text for vectors, or "" if only a plain loop will do. `cost` is in additions.
    """

    text: str
    vector: str = ""
    cost: int = 1


def c_type(dtype: np.dtype[Any]) -> str:
    return f"{dtype.kind}{8 * dtype.itemsize}"


def is_native(dtype: np.dtype[Any]) -> bool:
    return dtype.isnative and (dtype.kind in "biu" or dtype.char in "fd")


def _both(text: str, cost: int = 1) -> Form:
    return Form(text, text, cost)


def _helper(name: str, cost: int, operands: int = 1) -> Form:
    """A function of the support code, which has one for each type."""
    return _both(f"{name}_{{t}}({', '.join(f'{{{i}}}' for i in range(operands))})", cost)


def _libm(name: str, operands: int = 1, cost: int = 80) -> Form:
    """A function of the C library, which vectors call lane by lane."""
    arguments = ", ".join(f"{{{i}}}" for i in range(operands))
    return Form(f"{name}{{f}}({arguments})", f"MAP{operands}({{s}}, {name}{{f}}, {arguments})", cost)


_COMPARISONS = {
    "less": "<",
    "less_equal": "<=",
    "greater": ">",
    "greater_equal": ">=",
    "equal": "==",
    "not_equal": "!=",
}
_ARITHMETIC = {"add": "+", "subtract": "-", "multiply": "*"}
_BITS = {"bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^"}


def _operators(symbols: dict[str, str]) -> dict[str, Form]:
    return {name: _both(f"{{0}} {symbol} {{1}}") for name, symbol in symbols.items()}


_NUMBERS = _operators(_COMPARISONS | _ARITHMETIC) | {
    "negative": _both("-{0}"),
    "positive": _both("{0}", 0),
    "conjugate": _both("{0}", 0),
    "square": _both("{0} * {0}"),
}

_FLOATS = _NUMBERS | {
    "divide": _both("{0} / {1}", 8),
    "reciprocal": _both("1 / {0}", 8),
    "isnan": _both("{0} != {0}"),
    "isinf": _both("abs_{t}({0}) == INFINITY"),
    "isfinite": _both("abs_{t}({0}) < INFINITY"),
    "where": _helper("where", 1, 3),
    "absorbing_multiply": _helper("absorb", 2, 2),
    "absorbing_multiply_both": _helper("absorb_both", 3, 2),
    "absorbing_divide": _helper("absorb_divide", 9, 2),
    "share": _helper("share", 3, 2),
    "maximum": _helper("maximum", 2, 2),
    "minimum": _helper("minimum", 2, 2),
    "copysign": _helper("copysign", 1, 2),
    "sign": _helper("sign", 3),
    "power": _helper("pow", 60, 2),
    "logaddexp": _helper("logaddexp", 50, 2),
    **dict.fromkeys(("absolute", "fabs"), _helper("abs", 1)),
    "sqrt": _helper("sqrt", 12),
    **{name: _helper(name, 20) for name in ("exp", "expm1", "log", "log1p")},
    **{name: _helper(name, 30) for name in ("tanh", "sin", "cos", "erf", "erfc", "expit")},
    **{name: _helper(name, 50) for name in ("log_expit", "ndtr")},
    **{f"math_{name}": _helper(name, 30) for name in ("erf", "erfc")},
    **{name: _libm(name) for name in ("tan", "sinh", "cosh", "cbrt", "exp2", "log2", "log10")},
    **{name: _libm(name, cost=4) for name in ("floor", "ceil", "trunc", "rint")},
    **{f"arc{name}": _libm(f"a{name}") for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{name: _libm(name, 2) for name in ("hypot", "fmod", "fmax", "fmin", "nextafter")},
    "arctan2": _libm("atan2", 2),
}

_CHOICES = {
    "where": Form("{0} ? {1} : {2}"),
    "maximum": Form("{0} > {1} ? {0} : {1}"),
    "minimum": Form("{0} < {1} ? {0} : {1}"),
}
_UNSIGNED = {name: Form(form.text) for name, form in (_NUMBERS | _operators(_BITS) | _CHOICES).items()}
_UNSIGNED["invert"] = Form("~{0}")
_SIGNED = _UNSIGNED | {
    "absolute": Form("{0} < 0 ? -{0} : {0}"),
    "sign": Form("({0} > 0) - ({0} < 0)"),
    "floor_divide": Form("floor_divide({0}, {1})", cost=20),
    "remainder": Form("modulo({0}, {1})", cost=20),
}

_BOOLS = {name: Form(form.text) for name, form in (_operators(_COMPARISONS) | _CHOICES).items()} | {
    **_operators(_BITS | {"logical_and": "&", "logical_or": "|", "logical_xor": "^"}),
    **_operators({"add": "|", "maximum": "|", "multiply": "&", "minimum": "&"}),
    **dict.fromkeys(("invert", "logical_not"), Form("!{0}", "~{0}")),
}

_BY_KIND = {"f": _FLOATS, "i": _SIGNED, "u": _UNSIGNED, "b": _BOOLS}


def named(name: str, dtype: np.dtype[Any]) -> Form | None:
    """The form of the op called `name`, on operands of this dtype."""
    return _BY_KIND[dtype.kind].get(name)


def cast(source: np.dtype[Any], result: np.dtype[Any]) -> Form | None:
    if result.kind == "b":
        return Form("{0} != 0", "{0} != 0" if source.kind == "f" else "")
    if source.kind == "f" and result.kind in "iu":  # C leaves a value that is out of range undefined
        return Form(f"truncated_{c_type(result)}({{0}})") if result.kind == "i" and result.itemsize >= 4 else None
    vector = "keep_{v}({0}, splat_{s}(1))" if source.kind == "b" and result.kind == "f" else ""
    return Form(f"({c_type(result)}){{0}}", vector)


def literal(value: Any) -> str:
    dtype = value.dtype
    if dtype.kind != "f":
        number = int(value)
        if abs(number) < 2**31:
            return f"({number})" if number < 0 else str(number)
        return f"({c_type(dtype)}){number % 2**64}u"
    if math.isfinite(value):
        single = dtype.itemsize == 4
        text = np.format_float_scientific(value) if not 1e-4 < abs(value) < 1e9 and value else ""
        text = (text or np.format_float_positional(value, trim="0")) + "f" * single
    else:
        text = "NAN" if math.isnan(value) else "INFINITY" if value > 0 else "-INFINITY"
    return f"({text})" if text.startswith("-") else text
