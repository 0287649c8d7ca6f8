"""Python expressions as text."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

CHOICE, LOGIC, NOT, COMPARE, OR, XOR, AND, SHIFT, SUM, PRODUCT, UNARY, POWER, ATOM = range(13)
_PRECEDENCE = {
    **dict.fromkeys(("<", "<=", ">", ">=", "==", "!="), COMPARE),
    **dict.fromkeys(("*", "/", "//", "%", "@"), PRODUCT),
    "|": OR,
    "^": XOR,
    "&": AND,
    "<<": SHIFT,
    ">>": SHIFT,
    "+": SUM,
    "-": SUM,
    "**": POWER,
}


class Expr(str):
    """Source text that binds less tightly than a name or a call, which are plain strings."""

    precedence: int

    def __new__(cls, text: str, precedence: int) -> Expr:
        self = super().__new__(cls, text)
        self.precedence = precedence
        return self


def operand(text: str, least: int = ATOM) -> str:
    """`text`, in parentheses unless it binds at least as tightly as `least`."""
    return f"({text})" if getattr(text, "precedence", ATOM) < least else text


def binary(a: str, symbol: str, b: str) -> Expr:
    level = _PRECEDENCE[symbol]
    left = level + 1 if level in (COMPARE, POWER) else level
    return Expr(f"{operand(a, left)} {symbol} {operand(b, level + 1)}", level)


def unary(symbol: str, a: str) -> Expr:
    return Expr(symbol + operand(a, POWER), UNARY)


def choice(test: str, a: str, b: str) -> Expr:
    return Expr(f"{operand(a, LOGIC)} if {operand(test, LOGIC)} else {operand(b, LOGIC)}", CHOICE)


def logical(word: str, *inputs: str) -> Expr:
    """`and`, `or` or `not`."""
    parts = [operand(text, NOT) for text in inputs]
    return Expr(f"not {parts[0]}", NOT) if word == "not" else Expr(f" {word} ".join(parts), LOGIC)


def call(function: str, *args: str, **keywords: str) -> str:
    return f"{function}({', '.join([*args, *(f'{key}={value}' for key, value in keywords.items())])})"


def method(target: str, name: str, *args: str, **keywords: str) -> str:
    return call(f"{operand(target)}.{name}", *args, **keywords)


def subscript(target: str, *items: str) -> str:
    """`target[items]`, less the trailing colons that change nothing."""
    kept = list(items)
    while len(kept) > 1 and kept[-1] == ":":
        kept.pop()
    return f"{operand(target)}[{', '.join(kept) or '()'}]"


def tuple_of(items: list[str]) -> str:
    return f"({items[0]},)" if len(items) == 1 else f"({', '.join(items)})"


def container(kind: type, items: list[Any]) -> str:
    """A list, a tuple, or from pairs a dict."""
    if kind is dict:
        return "{" + ", ".join(f"{key}: {item}" for key, item in items) + "}"
    return f"[{', '.join(items)}]" if kind is list else tuple_of(items)


def string(text: str) -> str:
    """A literal for any text, in double quotes where that needs no more escapes."""
    literal = repr(str(text))
    return f'"{literal[1:-1]}"' if literal[0] == "'" and '"' not in text else literal


def number(value: Any) -> str:
    """A Python literal that reads back as exactly `value`, once converted to its dtype."""
    if isinstance(value, complex | np.complexfloating):
        return f"complex({number(value.real)}, {number(value.imag)})"
    if isinstance(value, float | np.floating):
        if not math.isfinite(value):
            text = "np.nan" if math.isnan(value) else "np.inf" if value > 0 else "-np.inf"
        elif isinstance(value, np.float32) and np.float32(short := float(np.format_float_scientific(value))) == value:
            text = repr(short)
        else:
            text = repr(float(value))
    else:
        text = repr(bool(value) if isinstance(value, bool | np.bool_) else int(value))
    return Expr(text, UNARY) if text[0] == "-" else text


def dtype_name(dtype: np.dtype[Any]) -> str:
    return dtype.name if dtype.kind in "bO" else f"np.{dtype.name}"


def printable(text: str) -> str:
    """Users' text made safe for one line of a comment."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
