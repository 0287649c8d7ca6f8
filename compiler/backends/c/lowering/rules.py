"""The statements for reductions, products, joins, gathers and updates."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from gradfuse.compiler import tuning
from gradfuse.compiler.backends.c.lowering import routines, views
from gradfuse.compiler.backends.c.lowering.graphs import RULES, Lowering, apply, number
from gradfuse.compiler.backends.c.places import (
    Affine,
    AffineTerm,
    Buffer,
    Element,
    Index,
    Lookup,
    plus,
    product,
    spanning,
)
from gradfuse.compiler.backends.c.steps import (
    Address,
    Apply,
    Branch,
    Code,
    Contents,
    Extent,
    MatrixProduct,
    Nest,
    Position,
    Store,
    Value,
    elements,
)
from gradfuse.compiler.ir import DType, Node, Op, Type, sizes
from gradfuse.compiler.ir.sizes import Dim, Shape
from gradfuse.compiler.ops import c_syntax as c
from gradfuse.compiler.ops.basic import GUARD
from gradfuse.compiler.ops.contract import ABSORBING_CONTRACT, Contract, mirrored_axes, terms
from gradfuse.compiler.ops.elementwise import ABSORBING_MULTIPLY, ADD, COMPLEX, MULTIPLY
from gradfuse.compiler.ops.indexing import GATHER, PUT_SLICE, SCATTER
from gradfuse.compiler.ops.moving import PUT_AT, moving_shape
from gradfuse.compiler.ops.opaque import ARANGE, NONZERO
from gradfuse.compiler.ops.reduce import Reduce
from gradfuse.compiler.ops.shape import CONCATENATE, CONTIGUOUS, STACK
from gradfuse.compiler.ops.windows import OVERLAP_ADD

Rule = Callable[[Lowering, Node], None]


def rule(*ops: Op | type[Op]) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(ops, function))
        return function

    return register


def _identity(ufunc: np.ufunc, dtype: DType) -> object:
    if ufunc.identity is not None:
        return ufunc.identity
    if dtype.kind == "b":
        return ufunc is np.minimum
    least, greatest = (-np.inf, np.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return least if ufunc is np.maximum else greatest


@rule(Reduce)
def _reduce(low: Lowering, node: Node) -> None:
    assert isinstance(node.op, Reduce)
    source, axes, ufunc = node.inputs[0], node.params["axes"], node.op.ufunc
    for axis in axes if ufunc.identity is None else ():
        low.require(0, "<", source.shape[axis])
    space, index = spanning(source.shape)
    value, buffer = low.read(source, index), low.new(node)
    target = low.at(buffer, node.shape, tuple(part for axis, part in enumerate(index) if axis not in axes))
    if len(target.loops()) == len(space):
        low.write(space, target, value)
    else:
        low.write(space, target, value, node.op.combine, number(_identity(ufunc, node.dtype), node.dtype))
    low.hold(node, buffer)


def _sides(node: Node, lengths: dict[str, Dim]) -> list[int]:
    """The rows, the columns and the depth of a product."""
    left, right, result = (set(term) for term in terms(node.params["spec"]))
    return [math.prod(sizes.typical(lengths[c]) for c in side) for side in (left - right, right - left, left - result)]


def _is_matrix_product(node: Node, lengths: dict[str, Dim]) -> bool:
    (left, right, _), sides = map(set, terms(node.params["spec"])), _sides(node, lengths)
    last = [label for label in terms(node.params["spec"])[2] if lengths[label] != 1][-1:]
    shared = bool(left & right & set(last))
    return (
        node.dtype.kind == "f"
        and min(sides) >= tuning.C_LEAST_SIDE
        and math.prod(sides) >= tuning.C_LEAST_PRODUCTS
        and not shared
    )


def _matrix(low: Lowering, node: Node, index: Index) -> Element:
    found = low.element(node, index)
    return low.at(low.memory(node), node.shape, index) if found.indirect() else found


def _with_unit_stride(low: Lowering, operand: Element, space: Shape, columns: AffineTerm) -> Element:
    """A product's right operand. One that each step of a loop would transpose is transposed once, before the loop."""
    unit = operand.offset().factor(columns) == 1
    if unit or low.outer is None or operand.buffer not in low.invariant or low.shared.frugal:
        return operand
    order = sorted(operand.loops(), key=lambda loop: loop == columns)
    numbers: dict[AffineTerm, int] = {loop: i for i, loop in enumerate(order)}
    shape = tuple(space[loop] for loop in order)
    if any(name.startswith(sizes.COMPUTED) for name in sizes.names_in(shape)):
        return operand
    copy = Buffer(Type(shape, operand.dtype), f"{operand.buffer.name or 't'}_transposed")
    renamed = tuple(Affine(part.constant, tuple((numbers[i], k) for i, k in part.terms)) for part in operand.index)
    low.outer.write(shape, Element(copy, spanning(shape)[1]), replace(operand, index=renamed))
    return Element(copy, tuple(map(Affine.of, order)))


@rule(Contract)
def _contract(low: Lowering, node: Node) -> None:
    left, right, result = terms(node.params["spec"])
    a, b = node.inputs
    lengths = dict(zip(left, a.shape))
    for label, size in zip(right, b.shape):
        low.require(lengths.setdefault(label, size), "==", size)
    labels = list(dict.fromkeys(left + right if a.type.elements >= b.type.elements else right + left))
    space, loops = spanning(tuple(lengths[label] for label in labels))
    first, second, kept = (tuple(loops[labels.index(label)] for label in term) for term in (left, right, result))
    absorbs, both = node.op is ABSORBING_CONTRACT, bool(node.params.get("both"))
    buffer, zero = low.new(node), number(0, node.dtype)
    target = low.at(buffer, node.shape, kept)
    if _is_matrix_product(node, lengths):
        operands = _matrix(low, a, first), _matrix(low, b, second)
        columns = next(part.terms[0][0] for part in kept[::-1] if part.terms)
        x, y = (_with_unit_stride(low, x, space, columns) if columns in x.loops() else x for x in operands)
        blas = min(_sides(node, lengths)) >= tuning.C_BLAS_SIDE and routines.has_scipy()
        total = None if blas else low.total_for(node)
        if total and total[1] not in (x.buffer, y.buffer):
            node, buffer = total
            statement = Store(low.at(buffer, node.shape, kept), apply(MULTIPLY, x, y), low.tag, ADD)
        else:
            statement = Store(target, apply(MULTIPLY, x, y), node, ADD, zero)
        symmetric = (
            statement.first is not None
            and a is b
            and absorbs == both
            and mirrored_axes(node.params["spec"]) is not None
        )
        low.steps.append(Nest(space, [statement], MatrixProduct((absorbs, both), blas, symmetric)))
        low.shared.uses_blas |= blas
    else:
        form = MULTIPLY.c[node.dtype.kind]
        if absorbs and node.dtype.kind == "f":
            form = ABSORBING_MULTIPLY.BOTH if both else ABSORBING_MULTIPLY.c["f"]
        value = Apply(form, (low.read(a, first), low.read(b, second)), node.dtype)
        low.write(space, target, value, *((ADD, zero) if len(target.loops()) < len(space) else ()))
    low.hold(node, buffer)


@rule(CONTIGUOUS)
def _contiguous(low: Lowering, node: Node) -> None:
    low.hold(node, low.stored(node.inputs[0]) or low.fresh(node.inputs[0], node))


@rule(ARANGE)
def _arange(low: Lowering, node: Node) -> None:
    buffer = low.new(node)
    low.fill(buffer, node.shape, lambda index: Position(index[0]))
    low.hold(node, buffer)


@rule(CONCATENATE, STACK)
def _join(low: Lowering, node: Node) -> None:
    buffer, axis = low.new(node), node.params.get("axis", 0)
    start: Dim = 0
    for source in node.inputs:
        space, index = spanning(source.shape)
        shape, place = (source.shape, index) if node.op is CONCATENATE else ((1, *source.shape), (Affine(), *index))
        for other in set(range(node.ndim)) - {axis}:
            low.require(shape[other], "==", node.shape[other])
        place = tuple(part.shifted(start) if i == axis else part for i, part in enumerate(place))
        low.write(space, low.at(buffer, node.shape, place), low.read(source, index))
        start = plus(start, shape[axis])
    low.hold(node, buffer)


@rule(OVERLAP_ADD)
def _overlap_add(low: Lowering, node: Node) -> None:
    source, axis, buffer = node.inputs[0], node.params["axis"] % node.ndim, low.new(node)
    low.fill(buffer, node.shape, lambda _: number(0, node.dtype))
    space, index = spanning(source.shape)
    place = tuple(part.added(index[-1]) if i == axis else part for i, part in enumerate(index[:-1]))
    low.write(space, low.at(buffer, node.shape, place), low.read(source, index), ADD)
    low.hold(node, buffer)


def _looked_up(low: Lowering, array: Node, indices: tuple[Node, ...], axis: int, index: Index, shape: Shape) -> Index:
    """The index into `array`, from that into `array[:, *indices]`, which has this shape."""
    end = len(shape) - (array.ndim - axis - len(indices))
    for size in array.shape:
        low.require(0, "<", size)  # a bad index reads element 0 before the call fails
    found = []
    for source, size in zip(indices, array.shape[axis:]):
        position = low.element(source, views.stretched(index[axis:end], shape[axis:end], source.shape, low.require))
        found.append(Affine.of(Lookup(position, size)))
    return (*index[:axis], *found, *index[end:])


@rule(GATHER)
def _gather(low: Lowering, node: Node) -> None:
    source, buffer = node.inputs[0], low.new(node)

    def value(index: Index) -> Value:
        return low.element(source, _looked_up(low, source, node.inputs[1:], node.params["axis"], index, node.shape))

    low.fill(buffer, node.shape, value)
    low.hold(node, buffer)


def _update(low: Lowering, node: Node, shape: Shape, place: Callable[[Index], Index]) -> None:
    """Write or add the second input to a part of the first, which has this shape."""
    space, index = spanning(shape)
    where, value = place(index), low.operand(node.inputs[1], index, shape)
    own = low.stored(node.inputs[0])
    if any(source.buffer is own for source in Element(Buffer(node.type), where).sources()):
        buffer = low.fresh(node.inputs[0], node)
    else:
        buffer = low.taken(node.inputs[0], node)
    if any(element.buffer is buffer for element in elements(value)):  # the value is read before any of it is written
        copy = Element(Buffer(Type(shape, node.dtype)), index)
        low.write(space, copy, value)
        value = copy
    low.write(space, low.at(buffer, node.shape, where), value, ADD if node.params["add"] else None)
    low.hold(node, buffer)


@rule(PUT_SLICE, PUT_AT)
def _put(low: Lowering, node: Node) -> None:
    items, starts = node.params["index"], low.positions(node, node.inputs[2:])
    shape = moving_shape(node.shape, items)
    _update(low, node, shape, lambda index: views.sliced(index, items, node.shape, iter(starts), low.require))


@rule(SCATTER)
def _scatter(low: Lowering, node: Node) -> None:
    array, indices, axis = node.inputs[0], node.inputs[2:], node.params["axis"]
    shape = GATHER.infer(array.type, *(x.type for x in indices), axis=axis).shape
    _update(low, node, shape, lambda index: _looked_up(low, array, indices, axis, index, shape))


@rule(NONZERO)
def _nonzero(low: Lowering, node: Node) -> None:
    mask, count = (Address(low.memory(node.inputs[0])), Extent(product(node.inputs[0].shape))), Extent(node.shape[0])
    low.steps.append(Code(c.Assign(count, c.call("count_true", *mask)), tag=node))
    low.hold(node, buffer := low.new(node))
    low.steps.append(Code(c.Do(c.call("find_true", *mask, Address(buffer), count)), writes=[buffer], title="find_true"))


@rule(GUARD)
def _guard(low: Lowering, node: Node) -> None:
    value, expected = Contents(low.element(node.inputs[0], ())), node.params["expected"].array
    fails: c.Expr = c.Binary(value, "!=", c.number(expected))
    if node.inputs[0].dtype.kind == "b":
        fails = c.Unary("!", value) if expected else value
    low.steps.append(Branch(Code(fails, tag=node), [low.callback([node])]))


@rule(COMPLEX)
def _complex(low: Lowering, node: Node) -> None:
    (space, index), buffer = spanning(node.shape), low.new(node)
    low.write_parts(space, low.at(buffer, node.shape, index), [low.operand(x, index, node.shape) for x in node.inputs])
    low.hold(node, buffer)
