"""Plans that are traced when they are asked for, and the derivatives and batches of any plan."""

from __future__ import annotations

import abc
import itertools
from collections.abc import Callable, Collection, Iterable, Sequence

import numpy as np

from gradfuse.compiler.autodiff.adjoint import Sweep
from gradfuse.compiler.autodiff.batching import batch, for_all
from gradfuse.compiler.autodiff.calls import for_adjoint
from gradfuse.compiler.autodiff.closures import tidy
from gradfuse.compiler.autodiff.control import RULES, ControlRules
from gradfuse.compiler.autodiff.tangents import push, zeros
from gradfuse.compiler.autodiff.taping import Taping
from gradfuse.compiler.errors import GradfuseError
from gradfuse.compiler.ir import BACKWARD, Array, Graph, Node, Tag, Type, sizes
from gradfuse.compiler.ops.basic import IDENTITY
from gradfuse.compiler.ops.control.deferred import DEFERRED, Demand, Plan
from gradfuse.compiler.origin import Origin
from gradfuse.compiler.passes.cleanup import dce, drop_marks
from gradfuse.compiler.passes.loops.tidy import merge_loops
from gradfuse.compiler.solvers.functions import Derivative, functions_in, packed, unpacked
from gradfuse.compiler.tracing.define import asarray
from gradfuse.compiler.tracing.flow.staging import Restart, Staging, Unstageable
from gradfuse.compiler.tracing.trace import Trace, current

_TRACES = itertools.count()  # so that no two name a size alike


class Traced(Plan):
    """A plan whose graphs come from tracing `build`. It stands for `nodes`, and needs the sizes in `mentions`."""

    def __init__(self, title: str, nodes: Sequence[Node], results: Iterable[Type], mentions: Iterable[str] = ()):
        self.title, self.inputs, self.results = title, tuple(node.type for node in nodes), tuple(results)
        self.labels, self.place = [node.name for node in nodes], current().here().origin
        self.names = tuple(sorted(sizes.names_in(self.inputs).union(mentions)))
        self.found = tuple(sorted(sizes.names_in(self.results).difference(self.names)))
        self._graphs: dict[Demand, Graph] = {}

    @abc.abstractmethod
    def build(self, inputs: list[Array], demand: Demand) -> Sequence[Array]:
        """The results that are demanded."""

    def added(self, nodes: Sequence[Node]) -> list[Node]:
        """The results of a node with this plan, in the current trace."""
        params = {"plan": self, "given": tuple(map(sizes.Size, self.names)), "found": self.found}
        return current().parts(current().add(DEFERRED, tuple(nodes), params))

    def graph(self, demand: Demand) -> Graph:
        if demand not in self._graphs:
            try:
                self._graphs[demand] = self._traced(demand)
            except (Unstageable, Restart) as failure:
                raise GradfuseError(f"{self} cannot be compiled: {failure.reason}", origin=self.place) from None
            except GradfuseError as error:
                error.origin = error.origin if error.origin.file == self.place.file else self.place
                raise
        return self._graphs[demand]

    def _traced(self, demand: Demand) -> Graph:
        trace = Trace(implied=True)
        trace.tag, trace.derivatives = Tag(self.place), demand.order
        trace.staging, trace.size_stem = Staging({}, ours=True), f"solver{next(_TRACES)}_"
        inputs = [trace.input(type, name=name) for type, name in zip(self.inputs, self.labels)]
        inputs += [trace.input(self.results[i]) for i in self.holds if demand.order]
        with trace.active(), np.errstate(all="ignore"):
            outputs = [asarray(x).node for x in self.build(list(map(trace.wrap, inputs)), demand)]
        graph = merge_loops(Graph.reaching(inputs, outputs, trace.pinned))
        if not demand.order:
            return graph.everywhere(lambda part: dce(drop_marks(part)))
        return tidy(graph).everywhere(lambda part: for_adjoint(part, demand.order > 1))


def derivative_of(inputs: Sequence[Array], demand: Demand) -> Derivative:
    return Derivative(demand.order, frozenset(inputs[i].node for i in demand.active))


def mentioned(value: object) -> set[str]:
    return {name for function in functions_in(value) for name in function.graph.free_sizes}


class _Later(Traced):
    def __init__(self, function: Callable[..., Array], results: Sequence[Type], args: tuple[object, ...]) -> None:
        self._function, (self._args, self.nodes) = function, packed(args)
        super().__init__(function.__name__.strip("_"), self.nodes, results, mentioned(args))

    def build(self, inputs: list[Array], demand: Demand) -> Sequence[Array]:
        found = self._function(derivative_of(inputs, demand), *unpacked(self._args, inputs))
        found = found if isinstance(found, tuple) else (found,)
        return [as_type(found[i], self.results[i], self.found) for i in demand.results]


def later(function: Callable[..., Array], results: Sequence[Type], *args: object) -> list[Array]:
    """`function(derivative, *args)` as one node, which no pass looks into and which costs nothing unless it is read."""
    plan = _Later(function, results, args)
    return list(map(current().wrap, plan.added(plan.nodes)))


def as_type(value: Array, type: Type, found: Collection[str] = ()) -> Array:
    """A value in a type that it fits. It gives their values to those of the `found` sizes that have none yet."""
    array, trace = asarray(value, type.dtype), current()
    for size, actual in zip(type.shape, array.shape):
        if isinstance(size, sizes.Size) and size.name in found:
            trace.name_size(size.names[0], trace.lift(actual).node)
    return array.reshape(type.shape)


class _Derived(Traced):
    """Its inputs are those of `node`, the results that the derivatives of that read, and then `seeds`."""

    def __init__(
        self, title: str, node: Node, moving: Sequence[int], used: Sequence[int], seeds: Sequence[Node], reverse: bool
    ) -> None:
        inner: Traced = node.params["plan"]
        parts, trace = node.type.parts, current()
        self.nodes = [*node.inputs, *(trace.parts(node)[i] for i in inner.holds), *seeds]
        results = [node.inputs[i].type for i in moving] if reverse else [parts[i] for i in used]
        super().__init__(f"{title} of {inner}", self.nodes, results, node.size_names())
        self.fixed = inner.fixed.union(range(len(node.inputs), len(self.nodes) - len(seeds)))
        self._node, self._moving, self._used, self.place = node, tuple(moving), tuple(used), inner.place

    def inner(self, demand: Demand) -> Graph:
        active = frozenset(i for i in demand.active if i < len(self._node.inputs)).union(self._moving)
        return DEFERRED.graph(self._node, Demand(self._used, demand.order + 1, active))


class _Pulled(_Derived):
    sparse = False  # the cotangents may be zeros that stand for a result that was discarded

    def build(self, inputs: list[Array], demand: Demand) -> Sequence[Array]:
        trace, graph = current(), self.inner(demand)
        given = [(IDENTITY(x) if i in self._moving else x).node for i, x in enumerate(inputs[: len(graph.inputs)])]
        sources, seeds = [given[self._moving[i]] for i in demand.results], inputs[len(given) :]
        outputs = trace.inline(graph, given)
        sweep = Sweep(trace, marked=not demand.order, final=None if demand.order else Taping(False, demand.native))
        for output, seed in zip(outputs, seeds):
            sweep.add(output, seed.node, sparse=True)
        found = sweep.run(Graph.reaching(given, outputs), sources)
        gradients = [trace.wrap(g or zeros(source)) for g, source in zip(found, sources)]
        if demand.order or not self.sparse:
            return gradients
        with trace.standing_for(Tag(self.place, BACKWARD)):
            wanted = np.stack([np.any(seed != 0) for seed in seeds]).any()
            return [np.where(wanted, g, 0) for g in gradients]


class _Pushed(_Derived):
    def build(self, inputs: list[Array], demand: Demand) -> Sequence[Array]:
        graph, nodes = self.inner(demand), [x.node for x in inputs]
        seeds = {graph.inputs[i]: seed for i, seed in zip(self._moving, nodes[len(graph.inputs) :])}
        found = push(graph, nodes[: len(graph.inputs)], seeds, [graph.outputs[i] for i in demand.results])[1]
        return list(map(current().wrap, found))


class _Mapped(Traced):
    def __init__(self, node: Node, inputs: Sequence[Node], size: sizes.Dim) -> None:
        inner: Traced = node.params["plan"]
        results = [Type((size, *part.shape), part.dtype) for part in node.type.parts]
        super().__init__(inner.title, inputs, results, node.size_names())
        self._node, self._size, self.holds, self.fixed, self.place = node, size, inner.holds, inner.fixed, inner.place

    def build(self, inputs: list[Array], demand: Demand) -> Sequence[Array]:
        graph = DEFERRED.graph(self._node, demand)
        outputs = batch(graph, [x.node for x in inputs], self._size)
        return [current().wrap(for_all(x, one, self._size)) for x, one in zip(outputs, graph.outputs)]


def _moving(node: Node, active: Collection[Node]) -> list[int]:
    return [i for i, source in enumerate(node.inputs) if source in active and DEFERRED.differentiable(node, i)]


def _pull(sweep: Sweep, node: Node, given: dict[int, Node], active: set[Node], overflowing: set[Node]) -> None:
    moving, used = _moving(node, active), sorted(given)
    plan = _Pulled("gradient", node, moving, used, [given[i] for i in used], reverse=True)
    plan.nodes[: len(node.inputs)], plan.sparse = map(sweep.undoing.read, node.inputs), node in sweep.sparse
    for i, gradient in zip(moving, plan.added(plan.nodes)):
        sweep.add(node.inputs[i], gradient, sparse=True)


def _push(
    node: Node, inputs: list[Node], slopes: Sequence[Node | None], active: set[Node], wanted: set[int]
) -> tuple[list[Node], dict[int, Node]]:
    trace, used = current(), sorted(wanted)
    node = node if trace.eager else trace.again(node, inputs)
    seeds = {i: slope for i, slope in enumerate(slopes) if slope and DEFERRED.differentiable(node, i)}
    plan = _Pushed("slope", node, list(seeds), used, list(seeds.values()), reverse=False)
    return trace.parts(node), dict(zip(used, plan.added(plan.nodes) if seeds else map(zeros, plan.results)))


def _batch(node: Node, inputs: list[Node], size: sizes.Dim) -> list[Node]:
    return _Mapped(node, inputs, size).added(inputs)


RULES[DEFERRED] = ControlRules(
    _pull, lambda node, active, _: [node.inputs[i] for i in _moving(node, active)], _push, _batch
)


class Unknown(Traced):
    """A value that cannot be known. It is an error only if a result depends on it."""

    def __init__(self, before: Node, cause: str, place: Origin) -> None:
        super().__init__(cause, [before], [before.type])
        self.place = place

    def build(self, inputs: list[Array], demand: Demand) -> Sequence[Array]:
        raise GradfuseError(self.title, "Compute it from the solver's result instead.", self.place)
