"""What solvers are written with: traced functions that they call, and Python loops that go into the graph."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar, cast

import numpy as np

from gradfuse.compiler.autodiff import derivatives, jacobians, mapping
from gradfuse.compiler.ir import Array, Graph, Node, Type, interpret, resizing, sizes
from gradfuse.compiler.ops.activity import active_nodes
from gradfuse.compiler.ops.basic import DERIVED_AS, STOP_GRADIENT
from gradfuse.compiler.ops.opaque import Slot
from gradfuse.compiler.tracing import define, trees
from gradfuse.compiler.tracing.python import routing
from gradfuse.compiler.tracing.recording import Recording
from gradfuse.compiler.tracing.trace import current
from gradfuse.compiler.tracing.tracer import Tracer

P = ParamSpec("P")
T = TypeVar("T")
Map = Callable[[Array], Array]

EPSILON = float(np.finfo(float).eps)
YES: Array = np.True_  # NumPy's, for which `~` is `not`
NO: Array = np.False_
REAL = Type((), np.dtype(float))


def staged(function: Callable[P, T]) -> Callable[P, T]:
    """Trace a function as the user's are traced, so that its `while` and `if` become nodes."""

    @functools.wraps(function)
    def routed(*args: P.args, **kwargs: P.kwargs) -> T:
        return cast(T, routing.routed_copy(function)(*args, **kwargs))

    return routed


@contextlib.contextmanager
def without_values() -> Iterator[None]:
    """A function's arguments have none, even on the eager tape."""
    trace = current()
    eager, trace.eager = trace.eager, False
    try:
        yield
    finally:
        trace.eager = eager


@dataclasses.dataclass(frozen=True, eq=False)
class Record:
    """A base for what holds arrays, functions and settings, and can be taken from one trace into another."""


@dataclasses.dataclass(frozen=True, eq=False)
class Function(Record):
    """A graph, whose last inputs are the values that it captures."""

    graph: Graph
    captures: tuple[Array, ...]

    @staticmethod
    def of(function: Callable[..., Array], *like: Array) -> Function:
        """One of our own functions, traced for arguments like these."""
        trace, recording = current(), Recording()
        own = [trace.input(define.asarray(x).node.type) for x in like]
        with without_values():
            result = function(*map(trace.wrap, own))
            outputs = [define.asarray(x).node for x in (result if isinstance(result, tuple) else [result])]
        return Function.closed(*recording.close(own, outputs, hoist=True))

    @staticmethod
    def closed(graph: Graph, captures: Sequence[Node]) -> Function:
        trace = current()
        if trace.eager:
            interpret.evaluate(captures, trace.values, trace.sizes)
        return Function(graph, tuple(map(trace.wrap, captures)))

    @property
    def arguments(self) -> tuple[Node, ...]:
        return self.graph.inputs[: len(self.graph.inputs) - len(self.captures)]

    def __call__(self, *args: Array) -> Array:
        trace = current()
        given = [
            define.asarray(x, like.dtype).reshape(like.shape) for x, like in zip(args, self.arguments, strict=True)
        ]
        graph = resizing.renamed(self.graph, resizing.fresh_names(self.graph, lambda _: trace.new_size()))
        results = [trace.wrap(x) for x in trace.inline(graph, [trace.lift(x).node for x in (*given, *self.captures)])]
        return results[0] if len(results) == 1 else tuple(results)

    def result(self, index: int) -> Function:
        """The function of one of the results."""
        graph = self.graph
        return Function(Graph(graph.inputs, graph.nodes, graph.outputs[index : index + 1]), self.captures)


def traced_once(function: Callable[..., T], *like: object) -> Callable[..., T]:
    """A function of nested arrays, for a loop's body, which is traced several times over."""
    (leaves, given), forms = trees.flatten(like, numbers=True), []

    def flat(*own: Array) -> tuple[Array, ...]:
        results, form = trees.flatten(function(*given.build(iter(own))), numbers=True)
        forms.append(form)
        return tuple(results)

    once = Function.of(flat, *leaves)
    return lambda *args: cast(T, forms[0].build(iter(once(*trees.flatten(args, numbers=True)[0]))))


def changed(value: T, change: Callable[[Any], object]) -> T:
    """A nesting of containers and records, with a change to each array, or to each slot that stands for one."""
    new: object = value
    if isinstance(value, Tracer | np.ndarray | Slot | sizes.Size):
        new = change(value)
    elif isinstance(value, dict):
        new = {key: changed(item, change) for key, item in value.items()}
    elif isinstance(value, list | tuple) and not isinstance(value, Type):
        items = [changed(item, change) for item in value]
        new = type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    elif isinstance(value, Record):
        new = dataclasses.replace(value, **changed(vars(value), change))
    return cast(T, new)


def packed(value: T) -> tuple[T, list[Node]]:
    """A nesting with slots in the place of its arrays, and the nodes of those."""
    slots: dict[Node, Slot] = {}
    return changed(value, lambda x: slots.setdefault(define.asarray(x).node, Slot(len(slots)))), list(slots)


def unpacked(value: T, arrays: Sequence[Array]) -> T:
    return changed(value, lambda slot: current().wrap(arrays[slot.index].node))


def functions_in(value: object) -> Iterator[Function]:
    if isinstance(value, Function):
        yield value
    elif isinstance(value, Record | dict | list | tuple):
        items = vars(value) if isinstance(value, Record) else value
        for item in items.values() if isinstance(items, dict) else items:
            yield from functions_in(item)


def held(value: T) -> T:
    """Arrays, or whatever holds them, as values with no derivative."""
    return changed(value, lambda x: STOP_GRADIENT(x) if isinstance(x, Tracer) and x.node.type.inexact else x)


def valued(value: Array, derived: Array) -> Array:
    """`value`, with the derivatives of `derived`."""
    value = define.asarray(value)
    return DERIVED_AS(value, define.cast(derived, value.dtype).reshape(value.shape))


class Derivative(NamedTuple):
    """How often what is being written will be differentiated, and in which inputs."""

    order: int
    sources: frozenset[Node]

    def moves(self, value: Array) -> bool:
        if not isinstance(value, Tracer):
            return False
        return value.node in active_nodes(Graph.reaching(self.sources, [value.node]).nodes, self.sources)

    def probed(self, function: Function, arguments: int = 0) -> Function:
        """A function's value, and its slope in one direction of the captures that move, which is 0 where not finite.

        The last of its `arguments` move too, along directions that are further arguments.
        """
        fixed, count = held(function), len(function.arguments)
        moving = [i for i, x in enumerate(function.captures) if self.moves(x)]
        directions = [probe(fixed.captures[i], i) for i in moving]

        def both(*own: Array) -> tuple[Array, Array]:
            def moved(*values: Array) -> Array:
                new = dict(zip(moving, values[arguments:]))
                captures = tuple(new.get(i, x) for i, x in enumerate(fixed.captures))
                return Function(fixed.graph, captures)(*own[: count - arguments], *values[:arguments])

            at = [*own[count - arguments : count], *(fixed.captures[i] for i in moving)]
            value, slope = pushed(moved, at, [*own[count:], *directions])
            return value, np.where(np.isfinite(slope), slope, 0)

        like = [define.full(x.shape, 0, x.dtype) for x in function.arguments]
        found = Function.of(both, *like, *like[count - arguments :])
        return Function(found.graph.everywhere(_without_care), found.captures)


def _without_care(graph: Graph) -> Graph:
    """Plain products, which are quicker than those that keep 0 * inf from being NaN."""

    def plain(_: Node, node: Node) -> Node | None:
        params = {key: value for key, value in node.params.items() if key != "both"}
        op = node.op.plain
        return None if op is None else Node(op, node.inputs, params, node.type, node, node.name)

    return graph.rewritten(plain)


def probe(like: Array, seed: int) -> Array:
    """A direction in which no symmetry of a problem is likely to hide a derivative."""
    count = np.arange(like.size, like=like).reshape(like.shape) + (seed + 1) * 0.618
    return define.cast(
        np.where(np.isfinite(like), np.maximum(abs(like), 1), 0) * (0.3 + np.cos(count * count)), like.dtype
    )


def pushed(function: Callable[..., Array], at: Sequence[Array], directions: Sequence[Array]) -> tuple[Array, Array]:
    """A function's value, and its slope in a direction."""
    value, slope = derivatives.jvp(function, list(at), list(directions), False)
    return value, slope


def pulled(function: Map, x: Array, cotangent: Array) -> Array:
    return derivatives.vjp(function, [x], False)[1](cotangent)[0]


def with_gradient(function: Map, x: Array) -> tuple[Array, Array]:
    return derivatives.value_and_grad(function, [x], {}, 0, False)


def jacobian(function: Map, x: Array) -> Array:
    return jacobians.jacobian(function, [x], {}, 0, False)


def mapped(function: Callable[..., Array], *rows: Array) -> Array:
    return mapping.vmap(function, rows, {}, 0, 0)


def length(x: Array) -> Array:
    return np.sqrt(np.sum(x * x))


def as_reals(x: Array) -> Array:
    """A flat array of float64, which for complex values has the real parts and then the imaginary ones."""
    x = np.ravel(define.asarray(x))
    return define.cast(np.concatenate([x.real, x.imag]) if x.dtype.kind == "c" else x, float)


def from_reals(x: Array, like: Array | Type) -> Array:
    """Undoes `as_reals`, along the last axis."""
    half = x.shape[-1] // 2
    whole = x[..., :half] + 1j * x[..., half:] if like.dtype.kind == "c" else x
    return whole.reshape((*x.shape[:-1], *like.shape))
