"""A trace: a ledger of nodes, and the traced arrays that stand for them."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import cast

import numpy as np

from gradfuse.compiler.errors import BadTypeError
from gradfuse.compiler.ir import Array, Graph, Node, Op, Params, Type, context, sizes
from gradfuse.compiler.ops.basic import CONSTANT, PART, SIZE, Data
from gradfuse.compiler.ops.elementwise import EQUAL
from gradfuse.compiler.ops.shape import BROADCAST, TRANSPOSE
from gradfuse.compiler.tracing.captured.kept import Change, Kept
from gradfuse.compiler.tracing.captured.streams import Stream
from gradfuse.compiler.tracing.captured.watch import Watch
from gradfuse.compiler.tracing.cells import Cell, View, order_of
from gradfuse.compiler.tracing.flow.journal import Journal
from gradfuse.compiler.tracing.kinds import Flag
from gradfuse.compiler.tracing.ledger import Ledger
from gradfuse.compiler.tracing.shadows import Shadows
from gradfuse.compiler.tracing.tracer import Tracer

_PYTHON_NUMBERS = frozenset({int, float, complex})
_REFUSED = np.ma.MaskedArray, np.matrix


def _refusal(cls: type) -> BadTypeError:
    return BadTypeError(
        f"a {cls.__name__} cannot be traced here", "Take a plain array from it: np.asarray, or .filled()."
    )


class Trace(Ledger):
    array_class: type[Tracer] = Tracer
    journal: Journal | None

    def __init__(self, eager: bool = False, watch: Watch | None = None, implied: bool = False) -> None:
        super().__init__(eager, implied)
        self.watch = watch
        self.shadows = Shadows(self.lift, watch)
        self.kept = watch.kept if watch else Kept()
        self.changes: list[Change] = []  # what the function wrote to outside state, once it has ended
        self.catching = 0  # how many of the user's `try` blocks are open
        self.orders = 1  # how many times what is being traced may be differentiated
        self.fixed: set[Node] = set()  # the inputs of the whole trace that it does not differentiate
        self.derivatives = 0  # how many times it is known to be
        self.seeded: list[object] = []  # random generators that were given a seed inside the function
        self.fresh: list[object] = []  # and those that it made with none
        self.streams: dict[int, Stream] = {}  # the generators whose draws are in the graph
        self.follow_generator: Callable[[object], Tracer | None] | None = None  # makes an input of one's state
        self.drew = 0  # how many draws there have been
        self.may_draw = False  # code that is not routed has a random generator within reach
        self.lists: dict[int, context.Symbolic] = {}  # by id, a view of each list that a loop or an arm has filled
        self.cleanups: list[Callable[[], object]] = []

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
            self.changes = self.kept.restore()

    @contextlib.contextmanager
    def routing(self) -> Iterator[None]:
        """Let routed code run, which the tape otherwise never does."""
        with contextlib.nullcontext() if context.ACTIVE.get() is self else self.active():
            yield

    def wrap(self, node: Node, weak: Flag = False) -> Tracer:
        """A new array, sharing memory with nothing, that holds `node`."""
        return self.viewing(View(Cell(self, node)), not node.shape, weak)

    def parts(self, node: Node) -> list[Node]:
        """Each result of a node, whether it has one or several."""
        return [self.add(PART, (node,), {"index": i}) for i in range(len(node.type.parts))] or [node]

    def results(self, node: Node) -> Array:
        """A traced array; or a tuple of them, if the node has several results."""
        return tuple(map(self.wrap, self.parts(node))) if node.type.parts else self.wrap(node)

    def viewing(self, view: View, scalar: Flag = False, weak: Flag = False) -> Tracer:
        array = object.__new__(self.array_class)
        array._view, array.scalar, array.weak, array.counts = view, scalar, weak, False
        return array

    def apply(self, op: Op, operands: Sequence[Array], params: Params) -> Array:
        return self.results(self.add(op, tuple([self.lift(value).node for value in operands]), params))

    def call(self, body: Graph, operands: Sequence[Array]) -> list[Tracer]:
        return list(map(self.wrap, self.inline(body, [self.lift(value).node for value in operands], self.here())))

    def constant(self, value: object) -> Node:
        array = np.asarray(value)
        if isinstance(value, _REFUSED):
            raise _refusal(type(value))
        if array.dtype.kind not in "biufc":
            what = f"an array of {array.dtype}" if isinstance(value, np.ndarray) else type(value).__name__
            raise BadTypeError(f"numbers are needed here, not {what}", "Convert it to a numeric array first.")
        self.shadows.require_unread(array)
        if array.size > 1:
            if array.ndim > 1 and array.flags.f_contiguous and not array.flags.c_contiguous:
                return self.add(TRANSPOSE, (self.constant(array.T),), {"axes": tuple(range(array.ndim))[::-1]})
            first = array.flat[0]
            if first == array.flat[-1] and array.tobytes() == first.tobytes() * array.size:
                return self.add(BROADCAST, (self.constant(first),), {"shape": array.shape})
        data = Data(array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("=")))
        data = self.shared(data) if array.ndim else data
        return self.enter(Node(CONSTANT, (), {"data": data}, Type(array.shape, data.array.dtype), self.here()))

    def shared(self, data: Data) -> Data:
        """One copy of each constant, however often a loop reads it."""
        return cast(Data, self.memo.setdefault(data, data))

    def lift(self, value: Array) -> Tracer:
        """A traced array, size, NumPy array or number as a traced array of this trace."""
        if isinstance(value, Tracer):
            if value._view.cell.ledger is not self:
                value._trace()
            value._sync()
            return value
        if type(value) in _PYTHON_NUMBERS:
            return self.wrap(self.constant(value), weak=True)
        if isinstance(value, sizes.Size):
            return self.size_value(value)
        if isinstance(value, context.Disguised) and issubclass(value.kind, _REFUSED):
            raise _refusal(value.kind)
        if isinstance(value, context.Symbolic):  # a column
            return self.lift(cast(Array, value).values)
        if isinstance(value, np.ndarray) and (shadow := self.shadows.find(value)) is not None:
            return shadow
        array = self.wrap(self.constant(value))
        array.counts = type(value) is bool
        if isinstance(value, np.ndarray):
            self.shadows.note_constant(value, array.node)
            array.scalar, array._view.cell.order = False, order_of(value.shape, value.strides)
        return array

    def note_copy(self, copy: object, original: object) -> None:
        if self.watch is not None:
            self.watch.note_copy(copy, original)

    def size_value(self, size: sizes.Size) -> Tracer:
        return self.wrap(self.add(SIZE, (), {"size": size}), weak=True)

    def require_equal(self, a: sizes.Dim, b: sizes.Dim) -> bool:
        if not self.implied and frozenset((a, b)) not in self.memo:
            same = self.add(EQUAL, (self.lift(a).node, self.lift(b).node), {})
            if self.indices.of(a) == self.indices.of(b):
                return True
            # Running a loop for its example would take as long as the plain function.
            if not self.staging.tried and self.has_example(same) and not self.example(same):
                return False
            self.memo[frozenset((a, b))] = self.guard(same, True, f"the sizes {a} and {b} must be equal")
        return True


class Tape(Trace):
    """The eager trace that is current when no other is. It holds a value only while its node lives."""

    is_ambient = True

    def __init__(self) -> None:
        super().__init__(eager=True)
        self.values = weakref.WeakKeyDictionary()

    def shared(self, data: Data) -> Data:
        return data


TAPE = Tape()


def current() -> Trace:
    return context.ACTIVE.get() or TAPE  # type: ignore[return-value]
