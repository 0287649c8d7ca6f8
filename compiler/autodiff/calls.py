"""A call of the user's function, recorded so that derivatives can be taken of it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from gradfuse.compiler.autodiff import tangents
from gradfuse.compiler.autodiff.adjoint import Sweep
from gradfuse.compiler.autodiff.closures import rolled, tidy
from gradfuse.compiler.autodiff.norms import curved_at_zero
from gradfuse.compiler.errors import BadTypeError, ShapeError
from gradfuse.compiler.ir import Graph, Node, Tag, sizes
from gradfuse.compiler.ops.activity import active_inputs, active_nodes
from gradfuse.compiler.ops.basic import IDENTITY, INPUT
from gradfuse.compiler.passes.kinks import two_sided
from gradfuse.compiler.passes.stabilise import stabilise
from gradfuse.compiler.passes.subjects import describe
from gradfuse.compiler.tracing import program, shortcuts, trees
from gradfuse.compiler.tracing.captured import streams
from gradfuse.compiler.tracing.define import asarray, cast
from gradfuse.compiler.tracing.program import ArgNums
from gradfuse.compiler.tracing.python import hooks
from gradfuse.compiler.tracing.recording import Closure, Recording
from gradfuse.compiler.tracing.trace import current


class Call:
    """`fn(*args, **kwargs)` as a function of the arguments that `argnums` picks.

    `outputs` are the leaves of the whole result, and `values` those that are differentiated. They give the types;
    the nodes that hold them come from `run`, `pull` or `push`. `orders` is how often its rules may be differentiated.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        argnums: ArgNums,
        has_aux: bool,
        orders: int = 1,
        numbers: bool = False,
    ) -> None:
        trace, self.place, self.name = current(), program.place_of(fn), program.name_of(fn)
        self.argnums = program.checked_argnums(argnums, len(args))
        if self.argnums is None:
            raise BadTypeError("argnums=None leaves nothing to differentiate", "Use gf.compile for the value alone.")
        recording, given = Recording(), list(args)
        self.sources: list[Node] = []
        self.arguments: list[tuple[trees.Tree, Any]] = []
        for position in program.positions(self.argnums):
            given[position] = self._marked(args[position], program.argument_names(fn, len(args))[position])
        trace.orders += orders
        trace.derivatives += 1
        try:
            result = program.call_routed(fn, given, kwargs)
        finally:
            trace.orders -= orders
            trace.derivatives -= 1
        if has_aux:
            program.require_pair(result, self.place)
        if numbers:  # as the 0 in `[x[1], 0]`, which has a row in a Jacobian
            result = (_with_floats(result[0]), result[1]) if has_aux else _with_floats(result)
        self.outputs, self.result = program.result_leaves(trace, result, has_aux)
        if trace.watch is not None:
            trace.watch.returned(self.result, result)
        self.value = self.result.children[0] if has_aux else self.result
        self.values = self.outputs[: len(self.value.paths())]
        if trace.eager:
            nodes, older = Graph.since(recording.start, self.outputs, set(self.sources))
            self.closure = Closure(Graph((*self.sources, *older), nodes, tuple(self.outputs)), tuple(older))
            self._given = self.sources
        else:
            nodes, older = Graph.since(recording.start, [*self.outputs, *recording.pinned], set(self.sources))
            recorded = Graph((*self.sources, *older), nodes, tuple(self.outputs))
            streams.require_pathwise(recorded, self.sources)
            shortcuts.flag(trace, recorded, self.sources)
            closure = rolled(recording, self.sources, self.outputs).after(describe).after(tidy)
            moving = active_inputs(closure.graph, closure.graph.inputs[: len(self.sources)])
            moving |= self._moved_outside(closure) if trace.derivatives else set()
            ready = functools.partial(for_adjoint, twice=bool(trace.derivatives), moving=moving)
            self.closure = closure.after(lambda graph: graph.everywhere(ready))
            self._given = [node.inputs[0] for node in self.sources]

    @staticmethod
    def _moved_outside(closure: Closure) -> set[Node]:
        """The inputs that an outer derivative may move: all but those that come from fixed arguments alone."""
        nodes, fixed = Graph.reaching((), closure.captures).nodes, current().fixed
        active = active_nodes(nodes, (node for node in nodes if node.op in (IDENTITY, INPUT) and node not in fixed))
        inputs = zip(closure.graph.inputs[::-1], closure.captures[::-1])
        return active_inputs(closure.graph, (inside for inside, outside in inputs if outside in active))

    def _marked(self, argument: object, name: str) -> Any:
        """The argument over new nodes, so that what the function captures is constant even if it is this very array."""
        trace = current()
        leaves, tree = program.opened(argument)
        program.require_floats(name, tree, list(map(program.leaf_type, leaves, tree.paths(name))), self.place)
        nodes = [trace.add(IDENTITY, (trace.lift(hooks.use(leaf)).node,), {}) for leaf in leaves]
        for node in nodes:
            node.name, node.about = node.inputs[0].name, node.inputs[0].about
        self.sources += nodes
        self.arguments.append((tree, argument))
        arrays = (program.labelled_like(program.traced_leaf(trace, node, x), x) for node, x in zip(nodes, leaves))
        return tree.build(arrays, example=argument)

    @contextlib.contextmanager
    def deriving(self) -> Iterator[None]:
        """What is made here, and stands for none of the function's lines, belongs to its first."""
        with current().standing_for(Tag(self.place)), np.errstate(all="ignore"):
            yield

    def run(self) -> list[Node]:
        return self.outputs if current().eager else self.closure.inline(self._given)

    def pull(self, cotangents: dict[int, Node], sparse: bool = True) -> tuple[list[Node], list[Node]]:
        """The outputs, and the sources' cotangents from those of some values, by position."""
        trace, sources, outputs = current(), self.sources, self.outputs
        if not trace.eager:
            sources = [trace.add(IDENTITY, (value,), {}) for value in self._given]
            outputs = self.closure.inline(sources)
        sweep = Sweep(trace, marked=not trace.eager)
        for position, cotangent in cotangents.items():
            sweep.add(outputs[position], cotangent, sparse)
        nodes = Graph.since(sources[0].serial, [outputs[position] for position in cotangents], set(sources))[0]
        found = sweep.run(Graph(tuple(sources), nodes, ()), sources)
        return outputs, [g or tangents.zeros(source) for g, source in zip(found, sources)]

    def push(self, seeds: Sequence[Node], positions: Sequence[int]) -> tuple[list[Node], list[Node]]:
        """The outputs, and the tangents of the values at these positions from those of the sources."""
        graph, values = self.closure.graph, [*self._given, *self.closure.captures]
        return tangents.push(graph, values, dict(zip(graph.inputs, seeds)), [graph.outputs[i] for i in positions])

    def as_result(self, nodes: Sequence[Node]) -> Any:
        return self.result.build(map(current().wrap, nodes))

    def as_gradient(self, nodes: Sequence[Node]) -> Any:
        """One node for each source, nested as the differentiated arguments are."""
        return self.nested(map(current().wrap, nodes))

    def nested(self, leaves: Iterable[object]) -> Any:
        arrays = iter(leaves)
        parts = tuple(tree.build(arrays, statics=False, example=example) for tree, example in self.arguments)
        return parts if isinstance(self.argnums, tuple) else parts[0]


def for_adjoint(graph: Graph, twice: bool, moving: set[Node] | None = None) -> Graph:
    graph = two_sided(stabilise(graph), moving, twice)
    return curved_at_zero(graph) if twice else graph


def _with_floats(value: object) -> Any:
    leaves, tree = trees.flatten(value, numbers=True)
    return tree.build((float(leaf) if isinstance(leaf, int) else leaf for leaf in leaves), example=value)


def matched(tree: trees.Tree, like: Iterator[Node], value: object, path: str, strict: bool = False) -> list[Node]:
    """The leaves of a tangent or cotangent that is nested like `tree`, with the types of `like`.

    With `strict`, a number for one of the tree's ints is refused rather than ignored.
    """
    if tree.kind == "static":
        if strict and isinstance(tree.cls.value, int) and (trees.is_leaf(value) or value not in (None, 0)):
            raise BadTypeError(f"{path} is for an int, which has no tangent", "Make that a float, or pass None here.")
        return []
    if tree.kind == "leaf":
        return [_fitted(value, next(like), path)]
    if tree.kind == "shared":
        return []
    found = trees.entries(value, trees.ALL)
    if found is None or set(found[1]) != set(tree.keys):
        raise BadTypeError(
            f"{path} must be a {tree.kind} with the items {list(tree.keys)}", "Nest it like the value that it is for."
        )
    items = dict(zip(found[1], found[2]))
    leaves = []
    for key, child in zip(tree.keys, tree.children):
        leaves += matched(child, like, items[key], path + trees.step_to(tree.kind, key), strict)
    return leaves


def _fitted(value: object, like: Node, path: str) -> Node:
    if not like.type.inexact:
        return tangents.zeros(like)
    if not (trees.is_leaf(value) or isinstance(value, int | list | tuple)):
        raise BadTypeError(f"{path} must be {like.type}, not {type(value).__name__}", "Pass zeros where it is 0.")
    array = asarray(hooks.use(value))
    if array.ndim != like.ndim or not all(map(sizes.agree, array.shape, like.shape)):
        raise ShapeError(
            f"{path} must have shape {like.shape}, not {array.shape}", "Shape it like the value it is for."
        )
    if array.dtype.kind == "c" and like.dtype.kind != "c":
        raise BadTypeError(
            f"{path} is complex, and the value that it is for is real", "Pass its .real and .imag apart."
        )
    return cast(array, like.dtype).node  # type: ignore[no-any-return]
