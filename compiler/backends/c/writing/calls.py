"""The nests that are calls: to the matrix product of `products.h`, or to a routine for each line or matrix."""

from __future__ import annotations

import functools
from collections.abc import Collection

from gradfuse.compiler.backends.c import runtime
from gradfuse.compiler.backends.c.places import Buffer, Element, times
from gradfuse.compiler.backends.c.steps import Apply, Extent, Mapped, Nest
from gradfuse.compiler.backends.c.writing.nest_loops import bounds, initialised, name_loops, within
from gradfuse.compiler.backends.c.writing.ordering import Cut, Level, merged
from gradfuse.compiler.backends.c.writing.values import Terms
from gradfuse.compiler.backends.c.writing.variables import BAD, FIRST, LAST, Variables
from gradfuse.compiler.ops import c_syntax as c


def _start_of_block(terms: Terms, loop: Level) -> None:
    """Take addresses at the first step of a loop that the routine runs."""
    terms.counters[loop.number] = bounds(terms.variables, loop)[0]
    if loop.scale is None:
        del terms.counters[loop.number]


def _length(variables: Variables, loop: Level | None) -> c.Expr:
    if loop is None or loop.scale is None:
        return c.ONE if loop is None else variables.size(loop.size)
    return c.times(variables.size(loop.scale), c.Binary(LAST, "-", FIRST))


def mapped_calls(variables: Variables, nest: Mapped, cut: Cut | None) -> list[c.Statement]:
    loops, terms = merged(nest, cut), Terms(variables, 0)
    counters = name_loops(terms, loops)
    terms.announce(nest.statements[0].tag)
    inner = loops.pop() if loops else None
    if inner:
        _start_of_block(terms, inner)
    strides = (times(x.offset().factor(inner.number), x.buffer.item.itemsize) if inner else 0 for x in nest.operands)
    call = nest.call(
        _length(variables, inner), list(map(terms.address, nest.operands)), list(map(variables.size, strides))
    )
    call = c.replaced(call, lambda tree: variables.size(tree.size) if isinstance(tree, Extent) else None)
    return [*terms.statements[0], within(variables, counters, loops, c.Assign(BAD, call, "|"))]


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
    fresh = statement.first is not None and out.buffer not in started
    prologue = [initialised(terms, counters, loops, statement)] if repeats and fresh else []
    for side in filter(None, sides):
        _start_of_block(terms, side)

    def matrix(element: Element, *axes: Level | None) -> c.Expr:
        strides = (variables.size(0 if axis is None else element.offset().factor(axis.number)) for axis in axes)
        return c.Braces((terms.address(element), *strides), "Matrix")

    names = "ADDING", "A_ABSORBS", "B_ABSORBS", "THREADED", "MAY_USE_BLAS", "SYMMETRIC"
    square = rows is not None and columns is not None and rows.number not in b.loops() and rows.size == columns.size
    whole = square and all(side and side.scale is None for side in (rows, columns))
    wanted = (
        repeats or not fresh,
        *absorbing,
        cut is None,
        nest.product.blas,
        nest.product.symmetric and whole,
    )
    flags: list[c.Expr] = [c.Literal(name) for name, holds in zip(names, wanted) if holds]
    call = runtime.pure(
        f"product_{c.type_name(out.dtype)}",
        *(_length(variables, side) for side in sides),
        functools.reduce(lambda x, y: c.Binary(x, "|", y), flags or [c.ZERO]),
        matrix(out, rows, columns),
        matrix(a, rows, depth),
        matrix(b, depth, columns),
    )
    return [*terms.statements[0], *prologue, within(variables, counters, outer, c.Do(call))]
