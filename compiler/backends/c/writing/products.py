"""A matrix product as calls to the routine of `products.h`."""

from __future__ import annotations

import functools
from collections.abc import Collection

from gradfuse.compiler.backends.c import runtime
from gradfuse.compiler.backends.c.places import Buffer, Element
from gradfuse.compiler.backends.c.steps import Apply, Nest
from gradfuse.compiler.backends.c.writing.nest_loops import bounds, initialised, name_loops, within
from gradfuse.compiler.backends.c.writing.ordering import Cut, Level, merged
from gradfuse.compiler.backends.c.writing.values import Terms
from gradfuse.compiler.backends.c.writing.variables import FIRST, LAST, Variables
from gradfuse.compiler.ops import c_syntax as c


def product_calls(variables: Variables, nest: Nest, cut: Cut | None, started: Collection[Buffer]) -> list[c.Statement]:
    (statement,), loops = nest.statements, merged(nest, cut)
    assert isinstance(statement.value, Apply) and nest.product is not None
    absorbing = nest.product.absorbing
    a, b = (operand for operand in statement.value.operands if isinstance(operand, Element))
    out = statement.target
    last = min((x for x in loops if x.number in out.loops()), key=lambda x: out.offset().factor(x.number) != 1)
    if last.number in a.loops():
        a, b, absorbing = b, a, absorbing[::-1]

    def longest(outside: Element, taken: list[Level | None]) -> Level | None:
        free = (loop for loop in loops if loop.number not in outside.loops() and loop not in taken)
        return max(free, key=lambda loop: loop.typical, default=None)

    columns = last if last.number not in a.loops() else None
    depth = longest(out, [])
    rows = longest(b, [columns, depth, *(loop for loop in loops if loop.number not in out.loops())])
    sides = [rows, columns, depth]
    outer = [loop for loop in loops if loop not in sides]
    terms = Terms(variables, 0)
    counters = name_loops(terms, loops)
    terms.announce(statement.tag)
    repeats = any(loop.number not in out.loops() for loop in outer)
    prologue = [initialised(terms, counters, loops, statement)] if repeats and out.buffer not in started else []
    for side in filter(None, sides):
        terms.counters[side.number] = bounds(variables, side)[0]
        if side.scale is None:
            del terms.counters[side.number]

    def length(side: Level | None) -> c.Expr:
        if side is None or side.scale is None:
            return c.ONE if side is None else variables.size(side.size)
        return c.times(variables.size(side.scale), c.Binary(LAST, "-", FIRST))

    def matrix(element: Element, *axes: Level | None) -> c.Expr:
        strides = (variables.size(0 if axis is None else element.offset().factor(axis.number)) for axis in axes)
        return c.Braces((terms.address(element), *strides), "Matrix")

    names = "ADDING", "A_ABSORBS", "B_ABSORBS", "THREADED", "MAY_USE_BLAS"
    wanted = repeats or out.buffer in started, *absorbing, cut is None, nest.product.blas
    flags: list[c.Expr] = [c.Literal(name) for name, holds in zip(names, wanted) if holds]
    call = runtime.pure(
        f"product_{c.type_name(out.dtype)}",
        *map(length, sides),
        functools.reduce(lambda x, y: c.Binary(x, "|", y), flags or [c.ZERO]),
        matrix(out, rows, columns),
        matrix(a, rows, depth),
        matrix(b, depth, columns),
    )
    return [*terms.statements[0], *prologue, within(variables, counters, outer, c.Do(call))]
