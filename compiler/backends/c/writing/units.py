"""The small C functions that nests and regions become. Those that do the same are written once."""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Collection
from typing import NamedTuple

from gradfuse.compiler.backends.c.lowering.forms import c_type
from gradfuse.compiler.backends.c.memory import Scratch
from gradfuse.compiler.backends.c.places import Buffer, product
from gradfuse.compiler.backends.c.steps import Nest, Region
from gradfuse.compiler.backends.c.writing.kernels import Kernel
from gradfuse.compiler.backends.c.writing.ordering import Cut
from gradfuse.compiler.backends.c.writing.products import product_lines
from gradfuse.compiler.backends.c.writing.text import Scope, comment

_WIDTH = 112


class Unit(NamedTuple):
    """A C function, with the parts that the template lays out."""

    result: str
    name: str
    parameters: list[str]
    lines: list[str]


class Use(NamedTuple):
    """What a caller passes to a unit, and whether that returns true for a bad index."""

    name: str
    buffers: list[Buffer]
    sizes: list[str]
    checks: bool


def wrapped(line: str) -> list[str]:
    return textwrap.wrap(line, _WIDTH, subsequent_indent="    ", break_long_words=False, break_on_hyphens=False)


def byte_count(scope: Scope, buffer: Buffer) -> str:
    """In floating point, which cannot overflow."""
    return " * ".join([f"{buffer.type.dtype.itemsize}.0", *(scope.size(n) for n in buffer.held.shape if n != 1)])


def scratch_offsets(scope: Scope, scratch: Scratch) -> tuple[dict[Buffer, str], str]:
    offsets, end = {buffer: str(offset) for buffer, offset in scratch.arena.offsets.items()}, str(scratch.arena.size)
    for buffer in scratch.varying:
        offsets[buffer], end = end, f"{end} + in_lines({byte_count(scope, buffer)})"
    return offsets, end


def arguments_of(
    scope: Scope, nest: Nest, use: Use, pointer: Callable[[Buffer], str], value: Callable[[Buffer], str]
) -> list[str]:
    arguments = [value(x) if nest.takes_value(x) else pointer(x) for x in use.buffers]
    return arguments + [scope.named_size(name) for name in use.sizes]


class Units:
    def __init__(self) -> None:
        self.written: list[Unit] = []
        self._names: dict[str, str] = {}

    def _add(self, scope: Scope, kind: str, result: str, parameters: list[str], lines: list[str]) -> str:
        pattern = scope.pattern([result, *parameters, *lines])
        if pattern not in self._names:
            self._names[pattern] = f"{kind}_{len(self.written) + 1}"
            self.written.append(Unit(result, self._names[pattern], parameters, lines))
        return self._names[pattern]

    def nest(self, nest: Nest, cut: Cut | None = None, region: Region | None = None) -> Use:
        scope, started = Scope(), region.sums if region else ()
        buffers = list(dict.fromkeys(x.buffer for x in nest.accesses() if x.buffer in nest.buffers))
        for buffer in sorted(buffers, key=lambda buffer: not buffer.name):  # the user's names have first choice
            scope.name(buffer)
        by_value = {buffer for buffer in buffers if nest.takes_value(buffer)}
        parameters = [self._parameter(scope, buffer, by_value, nest.writes) for buffer in buffers]
        if nest.is_product:
            lines, checks = product_lines(scope, nest, cut, started), False
        else:
            kernel = Kernel(scope, nest, cut, by_value, started)
            lines, checks = kernel.lines(), kernel.values.checks
        parameters += [f"i64 {name}" for name in scope.sizes.values()]
        if region is not None and region.is_even:
            parameters, lines = [*parameters, "i64 first"], [f"const i64 last = first + {region.step};", *lines]
        elif region is not None:
            parameters += ["i64 first", "i64 last"]
        lines = ["int bad = 0;", *lines, "return bad;"] if checks else lines
        return Use(
            self._add(scope, "loop", "int" if checks else "void", parameters, lines), buffers, list(scope.sizes), checks
        )

    def _parameter(self, scope: Scope, buffer: Buffer, by_value: Collection[Buffer], writes: Collection[Buffer]) -> str:
        type, name = c_type(buffer.type.dtype), scope.name(buffer)
        return f"{type} {name}" if buffer in by_value else f"{'const ' * (buffer not in writes)}{type} *restrict {name}"

    def region(self, region: Region, scratch: Scratch) -> Use:
        """The function for one block. It finds the caller's buffers, and then its sizes, in `given`."""
        scope, calls, checks = Scope(), [], False
        used: dict[Buffer, None] = {}
        ends = ["first"] if region.is_even else ["first", "last"]
        for nest, loop in region.members.items():
            use = self.nest(nest, Cut(loop, region.step), region)
            arguments = arguments_of(scope, nest, use, scope.name, lambda buffer: f"*{scope.name(buffer)}")
            calls += wrapped(f"{'bad |= ' * use.checks}{use.name}({', '.join(arguments + ends)});")
            used |= dict.fromkeys(use.buffers)
            checks |= use.checks
        offsets, _ = scratch_offsets(scope, scratch)
        given = [buffer for buffer in used if buffer not in offsets and buffer not in region.sums]
        head = [f"const i64 {name} = given[{i}].size;" for i, name in enumerate(scope.sizes.values(), len(given))]
        for buffer in used:
            type, name = c_type(buffer.type.dtype), scope.name(buffer)
            if buffer in offsets:
                head.append(f"{type} *{name} = ({type} *)(scratch + {offsets[buffer]}); {comment(str(buffer.held))}")
            elif buffer in region.sums:
                head.append(f"{type} *{name} = ({type} *)(sums + {scratch.sums.offsets[buffer]});")
            else:
                head.append(f"{type} *{name} = given[{given.index(buffer)}].array;")
        lines = [*head, *["int bad = 0;"] * checks, *calls, "return bad;" if checks else "return 0;"]
        parameters = ["const Word *given", "i64 first", "i64 last", "char *scratch", "char *sums"]
        return Use(self._add(scope, "region", "int", parameters, lines), given, list(scope.sizes), checks)


def sum_descriptions(region: Region, scratch: Scratch, pointer: Callable[[Buffer], str]) -> str:
    items = []
    for buffer, fresh in region.sums.items():
        layout = scratch.sums.offsets[buffer], product(buffer.shape), buffer.type.dtype.itemsize, int(not fresh)
        items.append(f"{{{pointer(buffer)}, {', '.join(map(str, layout))}}}")
    return f"{len(items)}, (Sum[]){{{', '.join(items)}}}" if items else "0, NULL"
