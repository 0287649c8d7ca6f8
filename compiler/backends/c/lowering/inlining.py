"""Which nodes have a C form, and which of those are computed where they are read rather than stored."""

from __future__ import annotations

import math

import numpy as np

from gradfuse.compiler import tuning
from gradfuse.compiler.backends.c.lowering import routines
from gradfuse.compiler.backends.c.support import PORTABLE, is_defined
from gradfuse.compiler.ir import Graph, Node, Type, sizes
from gradfuse.compiler.ops import c_syntax as c
from gradfuse.compiler.ops.basic import CONSTANT, GUARD, INPUT, PART, SIZE
from gradfuse.compiler.ops.c_forms import Form, helper
from gradfuse.compiler.ops.contract import Contract, terms
from gradfuse.compiler.ops.control.boxes import BOX, UNBOX
from gradfuse.compiler.ops.control.cond import COND
from gradfuse.compiler.ops.control.counts import MEASURE, RANGE
from gradfuse.compiler.ops.control.scan import SCAN
from gradfuse.compiler.ops.control.segments import REVOLVE, SEGMENTS
from gradfuse.compiler.ops.elementwise import COMPLEX, IMAG, REAL, Elementwise
from gradfuse.compiler.ops.indexing import GATHER, PUT_SLICE, SCATTER, SLICE
from gradfuse.compiler.ops.moving import PUT_AT, SLICE_AT
from gradfuse.compiler.ops.opaque import ARANGE, NONZERO
from gradfuse.compiler.ops.reduce import Reduce
from gradfuse.compiler.ops.shape import BROADCAST, CONCATENATE, CONTIGUOUS, RESHAPE, ROLL, STACK, TRANSPOSE
from gradfuse.compiler.ops.ufunc_calls import UFUNC_CALL
from gradfuse.compiler.ops.windows import OVERLAP_ADD, WINDOWS

_HUGE = 1 << 40  # a shift or a step that could overflow an address

_SAME_ELEMENTS = frozenset({RESHAPE, TRANSPOSE, BROADCAST})
VIEWS = _SAME_ELEMENTS | {SLICE, SLICE_AT, ROLL, WINDOWS, REAL, IMAG}
_MOVERS = VIEWS | {CONTIGUOUS, CONCATENATE, STACK, PUT_SLICE, PUT_AT, GATHER, SCATTER, ARANGE, OVERLAP_ADD}


def _form(node: Node) -> Form | None:
    if not isinstance(node.op, Elementwise):
        return None
    if (form := node.op.c_form(node)) or not PORTABLE.get() or not isinstance(node.op.function, np.ufunc):
        return form
    name, is_real = node.op.function.__name__, all(x.dtype.kind == "f" for x in (node, *node.inputs))
    return helper(name, 60) if is_real and is_defined(f"{name}_f64") else None


def form_of(node: Node) -> Form:
    """The C form of an elementwise node that has one."""
    form = _form(node)
    assert form is not None
    return form


def has_form(node: Node) -> bool:
    real = all(c.is_native(x.dtype) for x in (node, *node.inputs))
    return real and _form(node) is not None


def _types(node: Node) -> list[Type]:
    return [part for x in (node, *node.inputs) for part in (x.type.parts if x.type.several_results else [x.type])]


def has_native_types(node: Node) -> bool:
    return all(c.can_hold(type.dtype) and 0 not in type.shape for type in _types(node))


def _numbers(value: object) -> list[object]:
    return [number for item in value for number in _numbers(item)] if isinstance(value, tuple) else [value]


def is_native(node: Node) -> bool:
    if node.op in (INPUT, CONSTANT, SIZE):
        return True
    if node.op is PART:
        return is_native(node.inputs[0])
    if not has_native_types(node):
        return False
    if node.op in (REAL, IMAG):
        return node.inputs[0].dtype.kind == "c"
    if node.op is COMPLEX:
        return all(source.dtype == np.finfo(node.dtype).dtype for source in node.inputs)
    if isinstance(node.op, Elementwise):
        return has_form(node) or routines.ufunc_of(node) is not None
    if node.op is UFUNC_CALL:
        return not PORTABLE.get() or node.params["module"] == "numpy.fft"
    if node.op in (MEASURE, RANGE, BOX, UNBOX):
        return True
    if node.op not in _MOVERS and any(type.dtype.kind == "c" for type in _types(node)):
        return routines.routine_of(node) is not None
    if node.op in (SCAN, COND):  # NumPy would get a copy of the whole array for each update
        return all(is_native(step) for body in node.bodies for step in body.nodes if step.op.written(step))
    if isinstance(node.op, Reduce):
        return node.dtype.kind in node.op.combine.c
    if isinstance(node.op, Contract):
        return node.inputs[0].dtype == node.inputs[1].dtype and node.dtype.kind != "b"
    if any(type(number) is int and abs(number) >= _HUGE for number in _numbers(tuple(node.params.values()))):
        return False
    if node.op is NONZERO:
        return node.inputs[0].dtype.kind == "b"
    if node.op is GUARD:
        return not node.inputs[0].ndim
    if node.op in (GATHER, SCATTER) and any(x.dtype.kind == "b" for x in node.inputs[1 + node.op.updates :]):
        return False
    if node.op in _MOVERS:
        data = node.inputs if node.op in (CONCATENATE, STACK) else node.inputs[: 1 + node.op.updates]
        return all(source.dtype == node.dtype for source in data)
    return node.op in (SEGMENTS, REVOLVE) or routines.routine_of(node) is not None


def _points(node: Node) -> int:
    """How many times a node reads each operand, at most."""
    if isinstance(node.op, Contract):
        left, right, _ = terms(node.params["spec"])
        lengths = dict(zip(left + right, node.inputs[0].shape + node.inputs[1].shape))
        return math.prod(map(sizes.typical, lengths.values()))
    return node.type.elements if isinstance(node.op, Elementwise) or node.op in (BROADCAST, WINDOWS, GATHER) else 0


def _repeatedly_read(graph: Graph) -> set[Node]:
    found: set[Node] = set()
    for node in reversed(graph.nodes):
        for source in node.inputs:
            if _points(node) > source.type.elements or (node.op in VIEWS and node in found):
                found.add(source)
    return found


def inlined(graph: Graph, native: set[Node]) -> set[Node]:
    """Views, and cheap ops on at most one array of their own size: to redo those moves no more memory than to load.

    Only exactly rounded ops are cheap, so every reader finds the same bits.
    """
    repeated = _repeatedly_read(graph)
    updated = {node.inputs[0] for node in graph.nodes if node.op.updates}
    work: dict[Node, frozenset[Node]] = {}  # for each inlined node, the inlined nodes that a read computes
    arrays: dict[Node, frozenset[Node]] = {}
    costs: dict[Node, int] = {}
    for node in graph.nodes:
        if node not in native or not node.ndim:
            continue
        if node.op is RANGE:
            costs[node], read = 1, frozenset[Node]()
        elif node.op in VIEWS:
            source = node.inputs[0]
            if node.op in (SLICE, SLICE_AT) and source in updated:  # a copy of the part lets the whole be overwritten
                continue
            costs[node] = 0
            read = arrays.get(source, frozenset({source})) if node.op in _SAME_ELEMENTS else frozenset({node})
        elif node not in repeated and has_form(node):
            form = form_of(node)
            if not form.vectors:
                continue
            costs[node] = form.cost
            read = frozenset().union(*(arrays.get(source, {source}) for source in node.inputs))
        else:
            continue
        done = frozenset({node}).union(*(work.get(source, ()) for source in node.inputs))
        large = frozenset(array for array in read if 2 * array.type.elements > node.type.elements)
        if (
            len(done) <= tuning.C_DEEPEST_VIEW
            and sum(costs[part] for part in done) <= tuning.C_MOST_REDONE
            and len(large) <= 1
        ):
            work[node], arrays[node] = done, large
    return set(work)
