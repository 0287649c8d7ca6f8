"""One recording of a function: its nodes, its guards, and the example values that decisions are made on."""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any, NamedTuple, cast

import numpy as np

from gradfuse.compiler import origin
from gradfuse.compiler.errors import BadTypeError, GradfuseError
from gradfuse.compiler.ir import Graph, Node, Op, Type, context, interpret, now, sizes
from gradfuse.compiler.ops.basic import CONSTANT, GUARD, IDENTITY, INPUT, PART, SIZE, Data
from gradfuse.compiler.ops.elementwise import for_ufunc
from gradfuse.compiler.ops.shape import BROADCAST, TRANSPOSE
from gradfuse.compiler.tracing.captured.watch import Watch
from gradfuse.compiler.tracing.cells import Cell, View, order_of
from gradfuse.compiler.tracing.shadows import Shadows
from gradfuse.compiler.tracing.tracer import Tracer
from gradfuse.compiler.tracing.values import Values

_LARGEST_PROBE = 10**9

_TRACED_ONCE = "the step of a gf.scan is traced once for all steps, and a function under gf.vmap once for all rows"
MAX_NODES = 500_000  # operations; with their constants and their adjoints, that is about two million nodes


class LoopMarks(NamedTuple):
    """Where a `for` loop is, and the serial numbers at which each iteration starts and the last one ends."""

    origin: origin.Origin
    times: list[int]


class Trace:
    """An eager trace computes each node as it is made. Any other computes only what a decision needs."""

    array_class: type[Tracer] = Tracer

    def __init__(self, eager: bool = False, watch: Watch | None = None, implied: bool = False) -> None:
        self.implied = implied  # of derivative rules alone, whose sizes the forward pass has already checked
        self.eager, self.watch = eager, watch
        self.values: MutableMapping[Node, Any] = Values()
        self.sizes: dict[str, int] = {}
        self.pinned: list[Node] = []
        self.shadows = Shadows(self)
        self.origin: origin.Origin | None = None  # overrides the stack, while derivative rules run
        self.layout_matters = False
        self.loops: list[LoopMarks] = []
        self.room = self.max_nodes = MAX_NODES
        self.step_start = 0  # the serial number at which the innermost `gf.scan` step began
        self._region, self._regions = 0, itertools.count(1)
        self.catching = 0  # how many of the user's `try` blocks are open
        self.orders = 1  # how many times what is being traced may be differentiated
        self.seeded: list[Any] = []  # random generators that were given a seed inside the function
        self.may_draw = False  # code that is not routed has a random generator within reach
        self.cleanups: list[Callable[[], Any]] = []
        self.memo: dict[Any, Any] = {}
        self._specs: set[Node] = set()
        self._settled = 0  # how many of the pinned nodes have been evaluated
        self._varies: MutableMapping[Node, frozenset[str]] = weakref.WeakKeyDictionary()
        self._computed_sizes = itertools.count()

    @contextlib.contextmanager
    def active(self) -> Iterator[Trace]:
        token = context.ACTIVE.set(self)
        try:
            yield self
        finally:
            context.ACTIVE.reset(token)
            self.shadows.restore()
            while self.cleanups:
                self.cleanups.pop()()

    @contextlib.contextmanager
    def routing(self) -> Iterator[None]:
        """Let routed code run, which the tape otherwise never does."""
        with contextlib.nullcontext() if context.ACTIVE.get() is self else self.active():
            yield

    @contextlib.contextmanager
    def checkpointed(self) -> Iterator[None]:
        outer, self._region = self._region, self._region or next(self._regions)
        try:
            yield
        finally:
            self._region = outer

    @contextlib.contextmanager
    def in_step(self) -> Iterator[None]:
        outer, self.step_start = self.step_start, now()
        try:
            yield
        finally:
            self.step_start = outer

    def marking(self, items: Iterator[Any]) -> Iterator[Any]:
        """A loop's items, with a note of where its iterations start."""
        marks = LoopMarks(origin.caller(), [now()])
        try:
            for item in items:
                yield item
                marks.times.append(now())
        finally:
            if marks.times[-1] - marks.times[0] >= len(marks.times):  # else it traced nothing
                self.loops.append(marks)

    def checked(self) -> Trace:
        if current() is not self:
            raise GradfuseError(
                "a traced value is used outside the call that made it: after it, or in another thread or trace",
                "Return the value, with has_aux=True if it is not the loss, or pass it as an argument.",
            )
        return self

    def add(self, op: Op, inputs: tuple[Node, ...], params: dict[str, Any]) -> Node:
        type = op.infer(*[node.type for node in inputs], **params)
        place = self.origin or origin.caller()
        node = Node(op, inputs, params, type, place._replace(region=self._region) if self._region else place)
        self.room -= bool(inputs)
        if self.room < 0 and not self.eager and not self.implied:
            raise GradfuseError(
                f"the trace has passed {self.max_nodes:,} operations",
                "If this loop is meant to run so long, write it with gf.scan, or raise max_nodes.",
            )
        if self.eager:
            self.values[node] = interpret.step(node, [self.values[source] for source in inputs], self.sizes)
        elif op.pinned(node):
            self.pinned.append(node)
        return node

    def input(self, type: Type, example: Any = None, name: str = "") -> Node:
        node = INPUT.new(type, name)
        if example is None:
            self._specs.add(node)
        else:
            self.values[node] = example
        return node

    def wrap(self, node: Node, weak: bool = False) -> Any:
        """A new array, sharing memory with nothing, that holds `node`; a tuple of them if it has several results."""
        if node.type.parts:
            return tuple(self.wrap(self.add(PART, (node,), {"index": i})) for i in range(len(node.type.parts)))
        return self.viewing(View(Cell(self, node)), not node.type.shape, weak)

    def viewing(self, view: View, scalar: bool = False, weak: bool = False) -> Tracer:
        array = object.__new__(self.array_class)
        Tracer.__init__(array, view, scalar, weak)
        return array

    def apply(self, op: Op, operands: tuple[Any, ...], params: dict[str, Any]) -> Any:
        return self.wrap(self.add(op, tuple([self.lift(value).node for value in operands]), params))

    def constant(self, value: Any) -> Node:
        array = np.asarray(value)
        if type(value) is not np.ndarray and isinstance(value, np.ma.MaskedArray | np.matrix):
            raise BadTypeError(f"a {type(value).__name__} cannot be traced", "Use a plain array, and np.where or @.")
        if array.dtype.kind not in "biufc":
            what = f"an array of {array.dtype}" if isinstance(value, np.ndarray) else type(value).__name__
            raise BadTypeError(f"numbers are needed here, not {what}", "Convert it to a numeric array first.")
        if array.size > 1:
            if array.ndim > 1 and array.flags.f_contiguous and not array.flags.c_contiguous:
                return self.add(TRANSPOSE, (self.constant(array.T),), {"axes": tuple(range(array.ndim))[::-1]})
            first = array.flat[0]
            if first == array.flat[-1] and array.tobytes() == first.tobytes() * array.size:
                return self.add(BROADCAST, (self.constant(first),), {"shape": array.shape})
        data = Data(array.astype(array.dtype.newbyteorder("="), copy=False))
        return self.add(CONSTANT, (), {"data": self.shared(data)})

    def shared(self, data: Data) -> Data:
        """One copy of each constant, however often a loop reads it."""
        return cast(Data, self.memo.setdefault(data, data))

    def lift(self, value: Any) -> Tracer:
        """A traced array, size, NumPy array or number as a traced array of this trace."""
        if isinstance(value, Tracer):
            if value._view.cell.trace is not self:
                value._recorder()
            value._sync()
            return value
        if isinstance(value, sizes.Size):
            return self.size_value(value)
        if isinstance(value, context.Symbolic):  # a column
            return self.lift(cast(Any, value).values)
        if isinstance(value, np.ndarray) and (shadow := self.shadows.find(value)) is not None:
            return shadow
        array: Tracer = self.wrap(self.constant(value), weak=type(value) in (int, float, complex))
        array.counts = type(value) is bool
        if isinstance(value, np.ndarray):
            array.scalar, array._view.cell.order = False, order_of(value.shape, value.strides)
        return array

    def size_value(self, size: Any) -> Tracer:
        return cast(Tracer, self.wrap(self.add(SIZE, (), {"size": size}), weak=True))

    def new_size(self, bound: int | None = None) -> str:
        """A name for a size that depends on values."""
        name = f"{sizes.COMPUTED}count{next(self._computed_sizes) or ''}"
        if bound is not None and (bounds := sizes.BOUNDS.get()) is not None:
            bounds[name] = bound
        return name

    def require_equal(self, a: Any, b: Any) -> bool:
        if not self.implied and frozenset((a, b)) not in self.memo:
            same = self.add(for_ufunc(np.equal), (self.lift(a).node, self.lift(b).node), {})
            if not self._specs and not self.example(same):
                return False
            self.memo[frozenset((a, b))] = self.guard(same, True, f"the sizes {a} and {b} must be equal")
        return True

    def guard(self, node: Node, expected: Any, cause: str) -> Node:
        place = self.origin or origin.caller()
        message = f"{place.label}: {cause}" + (f"\n    {place.text}" if place.text else "")
        return self.add(GUARD, (node,), {"expected": Data(expected), "message": message})

    def forget_guards(self, kept: int) -> None:
        """Undo the guards of an attempt that was given up."""
        dropped = set(self.pinned[kept:])
        self.memo = {
            key: value for key, value in self.memo.items() if not (isinstance(value, Node) and value in dropped)
        }
        del self.pinned[kept:]
        self._settled = min(self._settled, kept)

    def varies_with(self, node: Node) -> frozenset[str]:
        """Which of "input", "spec" and "size" (a named one) the node's value depends on."""
        stack = [node]
        while stack:
            top = stack.pop()
            missing = [source for source in top.inputs if source not in self._varies]
            if missing:
                stack += [top, *missing]
            elif top not in self._varies:
                # An identity marks what is differentiated, which is no constant even if its value is.
                found = {"spec" if top in self._specs else "input"} if top.op in (INPUT, IDENTITY) else set()
                for name in sizes.names_in(tuple(top.params.values())):
                    computed = "spec" if self._specs else "input"
                    found.add(computed if name.startswith(sizes.COMPUTED) else "size")
                self._varies[top] = frozenset(found.union(*(self._varies[source] for source in top.inputs)))
        return self._varies[node]

    def is_constant(self, node: Node) -> bool:
        return not self.varies_with(node)

    def has_example(self, node: Node) -> bool:
        return self.eager or self.varies_with(node) <= {"input"}

    def example(self, node: Node) -> Any:
        if not self.eager:
            binders = [n for n in self.pinned[self._settled :] if n.op is not GUARD and self.has_example(n)]
            self._settled = len(self.pinned)
            with np.errstate(all="ignore"):
                interpret.evaluate([*binders, node], self.values, self.sizes)
        return self.values[node]

    def decide(self, node: Node) -> Any:
        """The value of a node that Python needs now. Each call then checks that it is the same."""
        if self.eager or self.is_constant(node):
            return self.example(node)
        value = self.example(node) if self.has_example(node) else self._for_every_size(node)
        self.guard(
            node,
            value,
            "these arguments decide this line differently from those that the function was compiled for; "
            "use np.where in place of the decision, or compile for these arguments",
        )
        return value

    def _for_every_size(self, node: Node) -> Any:
        """A decision such as `n > 0`, which comes out the same for all but empty arrays."""
        if self.varies_with(node) != {"size"}:
            raise GradfuseError(
                "Python needs a value here, but " + (_TRACED_ONCE if self.step_start else "a gf.spec has no values"),
                "Use np.where in place of the decision, or use a plain loop and example arrays.",
            )
        graph = Graph.reaching((), [node])
        names = sorted({name for n in graph.nodes for name in sizes.names_in(tuple(n.params.values()))})
        found = set()
        if all(not n.shape for n in graph.nodes):
            for probe, shift in itertools.product((1, 2, 3, 4, 5, 7, _LARGEST_PROBE), (0, 1)):
                values: dict[Node, Any] = {}
                interpret.evaluate([node], values, {name: probe + shift * i for i, name in enumerate(names)})
                found.add(values[node])
        if len(found) != 1:
            raise GradfuseError(
                f"a concrete size is needed here, but {' and '.join(names)} can be anything in a call",
                "Use array operations over that axis in place of Python, or give the size as a number.",
            )
        return found.pop()


class Tape(Trace):
    """The eager trace that is current when no other is. It holds a value only while its node lives."""

    def __init__(self) -> None:
        super().__init__(eager=True)
        self.values = weakref.WeakKeyDictionary()

    def shared(self, data: Data) -> Data:
        return data


TAPE = Tape()


def current() -> Trace:
    return cast(Trace, context.ACTIVE.get() or TAPE)
