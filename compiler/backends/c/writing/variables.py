"""The variables of one C function."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable

from gradfuse.compiler.backends.c.places import Buffer
from gradfuse.compiler.backends.names import Names
from gradfuse.compiler.ir import sizes
from gradfuse.compiler.ops import c_syntax as c

# C's keywords, the lower-case macros of compilers and libm, and what generated code calls.
_RESERVED = re.compile(
    r"""auto|break|case|char|const|continue|default|do|double|else|enum|extern|float|for|goto|if|inline|int|long
    |register|restrict|return|short|signed|sizeof|static|struct|switch|typedef|union|unsigned|void|volatile|while
    |asm|typeof\w*|alignas|alignof|bool|true|false|nullptr|constexpr|static_assert|thread_local|linux|unix|i386|sun
    |vector|pixel|errno|math_errhandling|[vmu]?[fiubcBIU]\d+|in_lines|\w+_[vm]?[fiub]\d+|\w+_(loop|blocks)|size_t|memcpy|memset|gf|call|bad|slot
    |arena|ticks|pile|piled|scratch|sums|given|lane|lanes|first|last|checked|wrapped|modulo|floor_divide|least|most|power|count_true|find_true
    |workspace(_bytes)?|run_ufunc|(a(sin|cos|tan)h|cbrt|exp2|floor|ceil|trunc|rint|fmod|fmax|fmin|nextafter)f?""",
    re.VERBOSE,
)

# Those with a fixed name and meaning.
FIRST, LAST = c.Variable("first", c.INDEX), c.Variable("last", c.INDEX)  # the ends of a region's block
BAD = c.Variable("bad", c.CType("int"))  # set at an index that is out of range


class CNames(Names):
    def take(self, wanted: str) -> str:
        name = re.sub(r"[^A-Za-z0-9]+", "_", wanted).strip("_") or "t"
        name = name if len(name) <= 2 else name.lower()  # macros have capitals
        name = super().take(f"{name}_value" if _RESERVED.fullmatch(name) else name)
        return self.take(wanted) if _RESERVED.fullmatch(name) else name


class Variables:
    """A buffer or a named size gets its variable when it is first mentioned. `type_of` gives a buffer's type."""

    def __init__(self, type_of: Callable[[Buffer], c.CType]) -> None:
        self._names, self._type_of = CNames(), type_of
        self._buffers: dict[Buffer, c.Variable] = {}
        self.sizes: dict[str, c.Variable] = {}
        self.made: list[c.Variable] = []

    def new(self, wanted: str, type: c.CType) -> c.Variable:
        self.made.append(c.Variable(self._names.take(wanted), type))
        return self.made[-1]

    def of(self, buffer: Buffer) -> c.Variable:
        if buffer not in self._buffers:
            self._buffers[buffer] = self.new(buffer.name, self._type_of(buffer))
        return self._buffers[buffer]

    def has(self, name: str) -> bool:
        return any(buffer.name == name for buffer in self._buffers)

    def pointer(self, buffer: Buffer) -> c.Expr:
        variable = self.of(buffer)
        return variable if variable.type.pointer else c.Unary("&", variable)

    def value(self, buffer: Buffer) -> c.Expr:
        variable = self.of(buffer)
        return c.Unary("*", variable) if variable.type.pointer else variable

    def named_size(self, name: str) -> c.Variable:
        if name not in self.sizes:
            self.sizes[name] = self.new(name, c.INDEX)
        return self.sizes[name]

    def size(self, size: sizes.Dim) -> c.Expr:
        return size.built(self.named_size, c.integer, _arithmetic) if isinstance(size, sizes.Size) else c.integer(size)

    def shape(self, shape: sizes.Shape) -> tuple[int, c.Expr]:
        """The number of axes and their lengths, as two arguments."""
        return len(shape), c.Braces(tuple(map(self.size, shape)), "i64[]") if shape else c.NULL

    def byte_count(self, buffer: Buffer) -> c.Expr:
        """In floating point, which cannot overflow."""
        lengths = (self.size(length) for length in buffer.held.shape if length != 1)
        return functools.reduce(c.times, [c.Literal(f"{buffer.type.dtype.itemsize}.0"), *lengths])


def _arithmetic(a: c.Expr, symbol: str, b: c.Expr) -> c.Expr:
    function = {"//": "floor_divide", "max": "most", "min": "least"}.get(symbol)
    return c.call(function, a, b) if function else c.Binary(a, symbol, b)
