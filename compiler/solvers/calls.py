"""The plan of a call of one of SciPy's solvers."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import ClassVar, NamedTuple, TypeAlias, TypeVar

import numpy as np

from gradfuse.compiler.errors import GradfuseError
from gradfuse.compiler.ir import Array, Graph, Node, Type, resizing, sizes
from gradfuse.compiler.ops.control.deferred import Demand
from gradfuse.compiler.ops.control.solver_calls import BodySlot, Path, solver_call, solver_function
from gradfuse.compiler.ops.opaque import Invocation, Slot
from gradfuse.compiler.solvers.functions import Derivative, Function, Record, packed, staged, unpacked
from gradfuse.compiler.solvers.matrices import DENSE, Matrices, matrices_of
from gradfuse.compiler.solvers.plans import Traced, as_type, derivative_of, mentioned
from gradfuse.compiler.tracing.define import asarray
from gradfuse.compiler.tracing.recording import Recording
from gradfuse.compiler.tracing.trace import current
from gradfuse.compiler.tracing.tracer import Tracer

P = TypeVar("P", bound="Problem")
Fields: TypeAlias = dict[str, Array]

TEXT = Type((512,), np.dtype(np.uint8))  # a message, in UTF-8


@dataclasses.dataclass(frozen=True, eq=False)
class Call(Record):
    """A call that the generated code makes. Its arguments may hold arrays, traced functions and further calls."""

    function: Callable[..., object]
    args: tuple[object, ...] = ()
    kwargs: dict[str, object] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True, eq=False)
class Attributed(Record):
    """A traced function, with the attributes that SciPy looks for on it."""

    function: Function
    attributes: dict[str, float]


@dataclasses.dataclass(frozen=True, eq=False)
class Problem(Record):
    """What a solver solves. Its results are fields, by name."""

    # The fields that `derivable` is given, if there are such. "trusted" is "success", as only the derivative reads it.
    reads: ClassVar[tuple[str, ...]] = ("x", "trusted")

    # The form of the Jacobian that it is solved with.
    matrices: Matrices = dataclasses.field(default=DENSE, kw_only=True)

    def derivable(self, found: Fields, wanted: Collection[str], derivative: Derivative) -> Fields:
        """Arrays that have the derivatives of the wanted fields."""
        raise NotImplementedError

    def square(self) -> Function | None:
        """A function whose Jacobian in its last argument has the pattern of that matrix."""
        return None

    def solved(self, wanted: Collection[str]) -> tuple[Array, Fields] | None:
        """Whether a solver of our own has succeeded, and then the fields. SciPy is left all else."""
        return None


def prepared(problem: P) -> P:
    """With the form of matrix that suits it."""
    with contextlib.suppress(GradfuseError):  # a derivative that is lacking is an error only if it is needed
        if (square := problem.square()) is not None:
            return dataclasses.replace(problem, matrices=matrices_of(square))
    return problem


class Result(NamedTuple):
    path: Path
    type: Type


class Solve(Traced):
    rare = False  # it is only for when another solver has failed

    def __init__(self, title: str, call: Call, problem: Problem, fields: Mapping[str, Result]) -> None:
        (self._call, self._problem), self.nodes = packed((call, problem))
        self._fields, self._names = fields, list(fields)
        super().__init__(title, self.nodes, [field.type for field in fields.values()], mentioned((call, problem)))
        self.holds = tuple(i for i, name in enumerate(fields) if name.partition(" ")[0] in problem.reads)

    def arrays(self) -> Fields:
        """The fields, from a node in the current trace."""
        return dict(zip(self._names, map(current().wrap, self.added(self.nodes))))

    def build(self, inputs: list[Array], demand: Demand) -> Sequence[Array]:
        call, problem = unpacked((self._call, self._problem), inputs)
        wanted = {self._names[i]: self._fields[self._names[i]] for i in demand.results}
        if demand.order:
            found = {self._names[i]: x for i, x in zip(self.holds, inputs[len(self.nodes) :])}
            arrays = problem.derivable(found, wanted, derivative_of(inputs, demand))
            if missing := [name for name in wanted if name not in arrays]:
                remedy = "Compute it from the solution, or wrap it in gf.stop_gradient."
                raise GradfuseError(f"the result {missing[0]!r} of {self} has no derivative", remedy, self.place)
            return [as_type(arrays[name], field.type) for name, field in wanted.items()]
        attempt = Recording()
        with contextlib.suppress(GradfuseError):  # ours may need a derivative that the function lacks
            if demand.native and (own := problem.solved(wanted)) is not None:
                succeeded, arrays = own[0], own[1] | {"raised": False, "trusted": True}
                if wanted.keys() <= arrays.keys():
                    return self._unless_failed(succeeded, arrays, call, wanted)
        attempt.forget()
        return self._called(call, list(wanted.values()), {}, self.rare)

    def _unless_failed(self, succeeded: Array, own: Fields, call: Call, wanted: Mapping[str, Result]) -> list[Array]:
        trace, fields = current(), list(wanted.values())
        arrays = [_encoded(own[name], field.type) for name, field in wanted.items()]

        def scipy() -> list[Array]:
            return self._called(call, fields, {name: trace.new_size() for name in self.found}, rare=True)

        def lengths(results: list[Array]) -> list[Array]:
            pairs = (pair for x, field in zip(results, fields) for pair in zip(field.type.shape, x.shape))
            found = {size.name: actual for size, actual in pairs if isinstance(size, sizes.Size)}
            return [asarray(found[name], np.int64) for name in self.found]

        def fitted(results: list[Array]) -> list[Array]:
            return [as_type(x, field.type) for x, field in zip(results, fields)]

        if self.found:  # both arms must give the same shapes, so a failed solve is run once more for its sizes
            for name, size in zip(self.found, _either(succeeded, lambda: lengths(arrays), lambda: lengths(scipy()))):
                trace.name_size(name, size.node)
        return _either(succeeded, lambda: fitted(arrays), lambda: fitted(scipy()))

    def _called(self, call: Call, fields: list[Result], names: dict[str, str], rare: bool) -> list[Array]:
        trace, slots, bodies = current(), dict[Node, Slot](), dict[str, Graph]()

        def argument(value: object, name: str) -> object:
            if isinstance(value, Function | Attributed):
                function, attributes = (value, {}) if isinstance(value, Function) else vars(value).values()
                name = f"{name}_{len(bodies)}" if name in bodies else name
                bodies[name] = resizing.renamed(
                    function.graph, resizing.fresh_names(function.graph, lambda _: trace.new_size())
                )
                types = tuple(
                    (x.shape if sizes.is_static(x.shape) else (-1,), x.dtype.name) for x in function.arguments
                )
                value = Call(solver_function, (BodySlot(name), types, *function.captures), dict(attributes))
            if isinstance(value, Call):
                args = tuple(argument(item, "function") for item in value.args)
                kwargs = {key: argument(item, key) for key, item in value.kwargs.items()}
                return Invocation(value.function, args, kwargs, repr((args, kwargs, self)) + str(id(self)))
            if isinstance(value, dict):
                return {key: argument(item, name) for key, item in value.items()}
            if isinstance(value, list | tuple):
                return type(value)(argument(item, name) for item in value)
            return slots.setdefault(value.node, Slot(len(slots))) if isinstance(value, Tracer) else value

        def shape(type: Type) -> sizes.Shape:
            return tuple(
                -1 if isinstance(size, sizes.Size) and size.name in self.found else size for size in type.shape
            )

        invocation = argument(call, "")
        assert isinstance(invocation, Invocation)
        results = resizing.renamed(Type.several(field.type for field in fields), names)
        params = {"call": dataclasses.replace(invocation, results=results), "title": self.title, "rare": rare}
        params["fields"] = tuple((path, shape(type), type.dtype.name) for path, type in fields)
        return list(trace.results(trace.add(solver_call(tuple(bodies)), tuple(slots), params | bodies)))


def _encoded(value: Array, type: Type) -> Array:
    if type != TEXT:
        return asarray(value)
    codes = asarray(np.frombuffer(value.encode(), np.uint8) if isinstance(value, str) else value)
    return np.concatenate([codes, np.zeros(type.elements - codes.size, np.uint8)])


@staged
def _either(test: Array, then: Callable[[], list[Array]], otherwise: Callable[[], list[Array]]) -> list[Array]:
    return then() if test else otherwise()
