"""Names, sizes and comments in C."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable
from typing import Any

from gradfuse.compiler.backends.names import Names
from gradfuse.compiler.ir import sizes
from gradfuse.compiler.ops import syntax
from gradfuse.compiler.origin import Origin

# C's keywords, the lower-case macros of compilers and libm, and what generated code calls.
_RESERVED = re.compile(
    r"""auto|break|case|char|const|continue|default|do|double|else|enum|extern|float|for|goto|if|inline|int|long
    |register|restrict|return|short|signed|sizeof|static|struct|switch|typedef|union|unsigned|void|volatile|while
    |asm|typeof\w*|alignas|alignof|bool|true|false|nullptr|constexpr|static_assert|thread_local|linux|unix|i386|sun
    |vector|pixel|errno|math_errhandling|[vmu]?[fiubcBIU]\d+|in_lines|\w+_[vm]?[fiub]\d+|(loop|region)_\d+|size_t|memcpy|gf|call|bad|slot
    |arena|scratch|sums|given|lane|lanes|first|last|checked|wrapped|modulo|floor_divide|least|most|power
    |(a?(sin|cos|tan)h?|atan2|cbrt|exp2|log2|log10|floor|ceil|trunc|rint|hypot|fmod|fmax|fmin|nextafter)f?""",
    re.VERBOSE,
)
_LONGEST_QUOTE = 160


class CNames(Names):
    def take(self, wanted: str) -> str:
        name = re.sub(r"[^A-Za-z0-9]+", "_", wanted).strip("_") or "t"
        name = name if len(name) <= 2 else name.lower()  # macros have capitals
        name = super().take(f"{name}_value" if _RESERVED.fullmatch(name) else name)
        return self.take(wanted) if _RESERVED.fullmatch(name) else name


def comment(text: str) -> str:
    """Any text as a comment on one line."""
    safe = syntax.printable(text).replace("*/", "* /").replace("/*", "/ *").replace("??", "? ?")
    return f"/* {safe.strip()} */"


def quoted(origin: Origin) -> str:
    text = origin.text if len(origin.text) <= _LONGEST_QUOTE else origin.text[:_LONGEST_QUOTE] + " ..."
    return comment(f"{origin.role}{origin.label}  {text}")


def indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" if line else line for line in lines]


def _expression(node: Any) -> str:
    if isinstance(node, ast.Call):
        first, *rest = map(_expression, node.args)
        for other in rest:
            first = f"{'most' if node.func.id == 'max' else 'least'}({first}, {other})"  # type: ignore[attr-defined]
        return first
    if isinstance(node, ast.UnaryOp):
        return f"(-{_expression(node.operand)})"
    if not isinstance(node, ast.BinOp):
        return ast.unparse(node)
    left, right = _expression(node.left), _expression(node.right)
    if isinstance(node.op, ast.FloorDiv):
        return f"floor_divide({left}, {right})"
    if isinstance(node.op, ast.Pow):
        return f"({' * '.join([left] * int(right))})"
    symbol = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*"}[type(node.op)]  # type: ignore[index]
    return f"({left} {symbol} {right})"


class Scope:
    """The variables of one C function. A buffer or a named size gets its name when it is first mentioned."""

    def __init__(self) -> None:
        self.names = CNames()
        self.buffers: dict[Any, str] = {}
        self.sizes: dict[str, str] = {}
        self.taken: list[str] = []

    def take(self, wanted: str) -> str:
        self.taken.append(self.names.take(wanted))
        return self.taken[-1]

    def name(self, buffer: Any) -> str:
        if buffer not in self.buffers:
            self.buffers[buffer] = self.take(buffer.name)
        return self.buffers[buffer]

    def named_size(self, name: str) -> str:
        if name not in self.sizes:
            self.sizes[name] = self.take(name)
        return self.sizes[name]

    def size(self, size: Any) -> str:
        if not isinstance(size, sizes.Size):
            return str(size)
        return _expression(ast.parse(size.source(self.named_size), mode="eval").body)

    def shape(self, shape: sizes.Shape) -> str:
        """The number of axes and their lengths, as two arguments."""
        return f"{len(shape)}, (i64[]){{{', '.join(map(self.size, shape))}}}" if shape else "0, NULL"

    def pattern(self, lines: list[str]) -> str:
        """A function's text without its names and comments: equal for functions that do the same."""
        numbers = {name: f"${i}" for i, name in enumerate(self.taken)}
        bare = re.sub(r"\s*/\*.*?\*/", "", "\n".join(lines))
        return re.sub(r"\b[A-Za-z](\w*[^\W_])?", lambda found: numbers.get(found[0], found[0]), bare)
