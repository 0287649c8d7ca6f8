"""A matrix product as calls to the routine of `products.h`."""

from __future__ import annotations

from collections.abc import Collection

from gradfuse.compiler.backends.c.lowering.forms import c_type
from gradfuse.compiler.backends.c.places import Affine, Buffer, Element
from gradfuse.compiler.backends.c.steps import Apply, Nest
from gradfuse.compiler.backends.c.writing.kernels import bounds, initialised, name_loops, plain_loop
from gradfuse.compiler.backends.c.writing.ordering import Cut, Loop, merged
from gradfuse.compiler.backends.c.writing.text import Scope, quoted
from gradfuse.compiler.backends.c.writing.values import Values


def product_lines(scope: Scope, nest: Nest, cut: Cut | None, started: Collection[Buffer]) -> list[str]:
    (statement,), loops = nest.statements, merged(nest, cut)
    assert isinstance(statement.value, Apply) and nest.product is not None
    absorbing = nest.product.absorbing
    a, b = (operand for operand in statement.value.operands if isinstance(operand, Element))
    c = statement.target
    last = min((loop for loop in loops if loop.number in c.loops()), key=lambda x: c.offset().factor(x.number) != 1)
    if last.number in a.loops():
        a, b, absorbing = b, a, absorbing[::-1]

    def longest(outside: Element, taken: list[Loop | None]) -> Loop | None:
        free = (loop for loop in loops if loop.number not in outside.loops() and loop not in taken)
        return max(free, key=lambda loop: loop.typical, default=None)

    columns = last if last.number not in a.loops() else None
    depth = longest(c, [])
    rows = longest(b, [columns, depth, *(loop for loop in loops if loop.number not in c.loops())])
    sides = [rows, columns, depth]
    outer = [loop for loop in loops if loop not in sides]
    values = Values(scope, 0, set())
    name_loops(values, loops)
    repeats = any(loop.number not in c.loops() for loop in outer)
    prologue = initialised(values, loops, statement) if repeats and c.buffer not in started else []
    for side in filter(None, sides):
        values.variables[side.number] = bounds(scope, side)[0]
        if side.scale is None:
            del values.variables[side.number]

    def length(side: Loop | None) -> str:
        if side is None or side.scale is None:
            return "1" if side is None else scope.size(side.size)
        return "last - first" if side.scale == 1 else f"{scope.size(side.scale)} * (last - first)"

    def matrix(element: Element, *axes: Loop | None) -> str:
        offset: Affine = element.offset()
        strides = (scope.size(0 if axis is None else offset.factor(axis.number)) for axis in axes)
        return f"(Matrix){{{values.address(element)}, {', '.join(strides)}}}"

    flags = ["ADDING"] * (repeats or c.buffer in started)
    flags += [name for name, absorbs in zip(("A_ABSORBS", "B_ABSORBS"), absorbing) if absorbs]
    flags += ["THREADED"] * (cut is None)
    flags += ["MAY_USE_BLAS"] * nest.product.blas
    lines = [
        f"gf->product_{c_type(c.dtype)}({', '.join(map(length, sides))}, {' | '.join(flags) or 0},",
        f"    {matrix(c, rows, columns)}, {matrix(a, rows, depth)}, {matrix(b, depth, columns)});",
    ]
    for loop in reversed(outer):
        lines = plain_loop(values.variables[loop.number], *bounds(scope, loop), lines)
    return [*[quoted(statement.origin)] * bool(statement.origin.file), *prologue, *lines]
