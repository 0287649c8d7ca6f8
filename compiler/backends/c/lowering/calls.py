"""The statements that call a routine of the support code, or a ufunc's own loop."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from gradfuse.compiler import tuning
from gradfuse.compiler.backends.c import runtime, support
from gradfuse.compiler.backends.c.lowering import routines, views
from gradfuse.compiler.backends.c.lowering.graphs import Lowering
from gradfuse.compiler.backends.c.lowering.rules import rule
from gradfuse.compiler.backends.c.places import Affine, Buffer, Element, plus, product, spanning, times, typical
from gradfuse.compiler.backends.c.steps import Address, Code, Extent, Mapped
from gradfuse.compiler.ir import Node, Type
from gradfuse.compiler.ir.sizes import Dim, Shape
from gradfuse.compiler.ops import c_syntax as c
from gradfuse.compiler.ops.c_forms import Routine, Ufunc
from gradfuse.compiler.ops.elementwise import Elementwise
from gradfuse.compiler.ops.kernel import Kernel
from gradfuse.compiler.ops.shape import TRANSPOSE
from gradfuse.compiler.ops.ufunc_calls import UFUNC_CALL

_SCALAR_FUNCTION_COST = 150  # in additions


def _results(low: Lowering, node: Node) -> list[tuple[Buffer, Type]]:
    """A buffer for each result, whether anything reads it or not."""
    used, found = low.used_parts(node) if node.type.parts else {0: node}, []
    for i, type in enumerate(node.type.parts or [node.type]):
        found.append((low.new(used[i]) if i in used else Buffer(type), type))
        if i in used:
            low.hold(used[i], found[-1][0])
    return found


def _starts(low: Lowering, batch: Shape, arrays: Sequence[tuple[Buffer, Type]], cores: Sequence[int]) -> list[Element]:
    """Where each array's line or matrix starts, at a point of the batch."""
    index, found = spanning(batch)[1], []
    for (buffer, type), core in zip(arrays, cores, strict=True):
        leading = views.stretched(index, batch, type.shape[: type.ndim - core], low.require)
        found.append(low.at(buffer, type.shape, (*leading, *[Affine()] * core)))
    return found


def _operands(node: Node, routine: Routine) -> list[Node]:
    """A node's inputs, less a transposition that the routine can do for itself."""
    first, last = node.inputs[0], node.ndim - 1
    swapped = first.op is TRANSPOSE and first.params["axes"] == (*range(last - 1), last, last - 1)
    return [first.inputs[0] if swapped and "transposed" in routine.flags else first, *node.inputs[1:]]


def _with_spare(
    low: Lowering,
    node: Node,
    name: str,
    extents: Sequence[Dim],
    results: list[Buffer],
    inputs: list[Buffer],
    flags: Sequence[c.Expr],
    items: Dim,
) -> None:
    """In exported C, a routine does not allocate, but is given this many numbers to work in."""
    spare = Buffer(Type((items,), np.dtype(np.float64)), "spare")
    call = c.call(name, *map(Extent, extents), *map(Address, results + inputs), *flags, Address(spare))
    low.steps.append(Code(runtime.give_up_if(call, "BAD_MATRIX"), writes=[*results, spare], tag=node, fixed=False))


@rule(Kernel)
def _routine(low: Lowering, node: Node) -> None:
    """Each takes the number of lines or matrices, their size, the last input's columns, the arrays, and its flags."""
    routine, first, last = routines.routine_of(node), node.inputs[0], node.inputs[-1]
    assert routine is not None and isinstance(node.op, Kernel)
    sources, core = _operands(node, routine), node.op.core
    inputs = [(low.memory(source), source.type) for source in sources]
    results, batch = _results(low, node), last.shape[: last.ndim - core[-1]]
    extents: Sequence[Dim] = product(batch), product(first.shape[-1:]), product(last.shape[-1:])
    extents = [product((size,)) for size in routine.extents(node) or ()] if routine.extents else extents
    settings = {"transposed": sources[0] is not first} | node.params
    named = (flag.partition("=") for flag in routine.flags)
    flags = [c.integer(settings.get(key) == value if value else bool(settings.get(key))) for key, _, value in named]
    flags += map(Extent, routine.sizes(node) if routine.sizes else ())
    name = f"{routine.name}_{c.type_name(first.dtype)}"
    if support.PORTABLE.get():
        name, routine = routines.portable_name(routine, first.dtype), routine._replace(home="module", lapack=False)
        if support.takes_spare(name):
            each = len(batch) if routine.cost or core[0] > 1 else 0
            items = [times(1 + routine.copies, product(type.shape[each:])) for _, type in inputs]
            items += [product(type.shape[each:]) for _, type in results]
            arrays = [buffer for buffer, _ in results], [buffer for buffer, _ in inputs]
            return _with_spare(low, node, name, extents, *arrays, flags, functools.reduce(plus, [1, *items]))
    elif "D" in routine.types:  # one routine for real and complex numbers, which is told the items in each
        name, flags = routine.name, [*flags, c.integer(1 + (first.dtype.kind == "c"))]
    function = {"call": runtime.ask, "runtime": runtime.pure, "module": c.call}[routine.home]
    step: Code | Mapped

    def call(count: c.Expr, arrays: Sequence[c.Expr], _: object = None) -> c.Expr:
        return function(name, count, *map(Extent, extents[1:]), *arrays[len(inputs) :], *arrays[: len(inputs)], *flags)

    if routine.cost:
        given = _starts(low, batch, inputs, core)
        made = _starts(low, batch, results, [type.ndim - len(batch) for _, type in results])
        written = sum(type.elements for _, type in results) / math.prod(map(typical, batch))
        cost = routine.cost(*map(typical, extents[1:])) + written
        alone = routine.lapack and min(map(typical, first.shape[-2:])) >= tuning.C_THREADED_MATRIX
        step = Mapped(spanning(batch)[0], given, made, call, int(cost), node, alone)
    else:
        whole = call(Extent(extents[0]), [Address(buffer) for buffer, _ in inputs + results])
        line = c.Do(whole) if routine.home == "call" else runtime.give_up_if(whole, "BAD_MATRIX")
        step = Code(line, writes=[buffer for buffer, _ in results], tag=node, fixed=False, title=name)
    each = 1 if not routine.cost else math.prod(map(typical, batch))
    step.scratch = routine.copies * sum(max(x.dtype.itemsize, 8) * x.type.elements // each + 256 for x in node.inputs)
    low.steps.append(step)
    low.shared.uses_blas |= routine.lapack


def _call_ufunc(
    low: Lowering,
    node: Node,
    ufunc: Ufunc,
    inputs: list[tuple[Buffer, Type]],
    results: list[tuple[Buffer, Type]],
    labels: Sequence[str],
) -> None:
    """`labels` name the core axes of each input and result. The loop wants their sizes, and then their strides."""
    arrays, first = inputs + results, results[0][1]
    batch, cores = first.shape[: first.ndim - len(labels[len(inputs)])], list(map(len, labels))
    shapes = [type.shape[type.ndim - core :] for (_, type), core in zip(arrays, cores)]
    lengths = {label: size for own, shape in zip(labels, shapes) for label, size in zip(own, shape)}
    inner = [
        product((*shape[axis + 1 :], type.dtype.itemsize))
        for (_, type), shape in zip(arrays, shapes)
        for axis in range(len(shape))
    ]
    for size in lengths.values():
        low.require(0, "<", size)
    elements = max(math.prod(map(typical, shape)) for shape in shapes)

    def call(count: c.Expr, addresses: Sequence[c.Expr], strides: Sequence[c.Expr]) -> c.Expr:
        pointers = c.Braces(tuple(c.Cast(c.CType("char", pointer=True), x) for x in addresses), "char *[]")
        numbers = (count, *map(Extent, lengths.values())), (*strides, *map(Extent, inner))
        given = c.Unary("&", c.Literal(ufunc.variable)), pointers, *(c.Braces(x, "i64[]") for x in numbers)
        return c.call("run_ufunc", *given)

    cost = 3 * elements * elements.bit_length() if lengths else _SCALAR_FUNCTION_COST
    starts = _starts(low, batch, arrays, cores)
    step = Mapped(spanning(batch)[0], starts[: len(inputs)], starts[len(inputs) :], call, cost, node)
    step.scratch = 6 * 16 * elements if lengths else 0
    low.steps.append(step)
    low.shared.ufuncs[ufunc] = None


@rule(Elementwise)
def _elementwise(low: Lowering, node: Node) -> None:
    ufunc, inputs = routines.ufunc_of(node), [(low.memory(source), source.type) for source in node.inputs]
    assert ufunc is not None
    _call_ufunc(low, node, ufunc, inputs, _results(low, node), [""] * (len(inputs) + 1))


@rule(UFUNC_CALL)
def _generalised(low: Lowering, node: Node) -> None:
    params, inputs = node.params, [(low.memory(source), source.type) for source in node.inputs]
    results, labels = _results(low, node), params["axes"].replace("->", ",").split(",")
    if support.PORTABLE.get():  # a Fourier transform
        (line, _), (y, made), name = inputs[0], results[0], params["name"]
        n, m = node.inputs[0].shape[-1], made.shape[-1]
        low.require(0, "<", n)
        low.require(0, "<", m)
        given, flags = [line, inputs[1][0]], [c.integer(name[0] == "i"), c.integer("r" in name)]
        extents, items = (product(made.shape[:-1]), n, m), times(22, m if name == "irfft" else n)
        return _with_spare(low, node, f"fourier_{c.type_name(y.item)}", extents, [y], given, flags, items)
    types = Ufunc.types_of([type.dtype for _, type in inputs], [type.dtype for _, type in results])
    _call_ufunc(low, node, Ufunc(params["module"], params["name"], types), inputs, results, labels)
