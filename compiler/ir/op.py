"""The interface of a primitive."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, ClassVar, Literal, NamedTuple, Protocol, TypedDict, Unpack

from gradfuse.compiler import tuning
from gradfuse.compiler.errors import WAY_ON, GradfuseError
from gradfuse.compiler.ir import context, sizes
from gradfuse.compiler.ir.nodes import RECOMPUTED, UNTAGGED, Node, Tag
from gradfuse.compiler.ir.types import Array, Axes, Type


class Writer(Protocol):
    """What an op may ask of the NumPy back end while it renders itself."""

    matmul: Callable[..., Array] | None  # a kernel to call for large products, if NumPy's BLAS is to be left idle

    def literal(self, value: object) -> str:
        """Source for a parameter: numbers, sizes, strings, dtypes, None, tuples of these, and bodies."""

    def function(self, function: Callable[..., object]) -> str:
        """The name by which the module calls a NumPy or SciPy function, or a kernel that it is then given a copy of."""


class Activity(NamedTuple):
    """What a change in some of a node's inputs reaches: which of its results, and which nodes in its bodies."""

    results: list[bool]
    inside: set[Node]


class Usually(NamedTuple):
    """What an op gives unless a test holds: `value(*inputs)`."""

    value: Callable[..., Array]
    unless: Array


class Facts(TypedDict, total=False):
    """The attributes of `Op` that its constructor takes."""

    bodies: tuple[str, ...]
    bilinear: bool
    commutative: bool
    discards: bool
    linear: bool
    overflows: bool
    saturates: bool
    squared_distance: bool
    holomorphic: bool
    reverse_only: bool
    rare: bool
    plain: Op
    written_out: Callable[..., Array | None]


class Op:
    """A primitive: its type rule, value, derivative and NumPy form, and all that a pass may need to know of it.

    Parameters are hashable, and may hold symbolic sizes inside tuples.
    """

    registry: ClassVar[dict[str, Op]] = {}

    # The parameters that hold graphs. `evaluate` gets each as a function, and so does the generated code.
    bodies: tuple[str, ...] = ()
    structure: Literal["loop", "branch", "fused"] = "loop"  # how it runs them
    passes_nan = False  # a NaN that a backward body makes is sure to reach the results

    view = False  # the result may share memory with the first input
    updates = False  # rendered as statements that change a copy of the first input: see `render_update`
    fills = False  # the result is copies of the first input
    commutative = False
    slowness = 1.0  # its time, relative to that of moving its inputs and result

    discards = False  # its cotangents have exact zeros that stand for values that it dropped
    linear = False  # in its float inputs together, so that it is its own tangent
    bilinear = False  # in each of its two inputs alone: a product
    overflows = False  # it grows so fast that moderate inputs give inf
    saturates = False  # an input of inf gives a finite result, where the chain rule then meets 0 * inf
    squared_distance = False  # so that its root is a norm
    holomorphic = True
    reverse_only = False  # its rule examines the cotangent, so that forward mode has to transpose it with care
    plain: Op | None = None  # for an absorbing op, the one that lets 0 * inf be NaN
    # `written_out(*inputs, **params)`: its value in NumPy on traced arrays, for where it has no C form of its own.
    # No derivative is taken of that. It may give a `Usually`, or None if it does not apply.
    written_out: Callable[..., Array | None] | None = None
    rare = False  # it stands in an arm that few calls take

    def __init__(self, name: str, **facts: Unpack[Facts]) -> None:
        self.name = name
        for fact, value in facts.items():
            setattr(self, fact, value)
        Op.registry[name] = self

    def infer(self, *inputs: Any, **params: Any) -> Type:
        """The result's type, from the inputs' types."""
        raise NotImplementedError

    def evaluate(self, *inputs: Array, **params: Any) -> Array:
        """The result, from NumPy values. Changes none of them."""
        raise NotImplementedError

    def vjp(self, *args: Array, **params: Any) -> Array | None:
        """`vjp(i, g, out, *inputs, **params)`: the cotangent of input `i`, in NumPy on traced arrays.

        The driver undoes broadcasting and restores the dtype. None means zero. Complex rules transpose
        without conjugating, as JAX's do. With several results, `g` and `out` are tuples, and an unused
        result's `g` is None.
        """
        raise GradfuseError(
            f"gradfuse has no derivative for {self.describe(**params)}",
            f"Put its argument in gf.stop_gradient if none is wanted, or {WAY_ON}",
        )

    def has_rule(self, i: int) -> bool:
        """False if `vjp` would refuse this input."""
        return True

    def vjps(self, *args: Array, **params: Any) -> list[Array | None] | None:
        """`vjps(g, out, *inputs, **params)`: every input's cotangent at once, for ops that cannot give them singly."""
        return None

    def render(self, *args: Any, **unused: Any) -> str:
        """`render(writer, node, *inputs)`: a NumPy expression for the result."""
        raise NotImplementedError

    def render_update(self, writer: Writer, node: Node, target: str, *inputs: str) -> list[str]:
        """Statements that turn `target`, which holds the first input, into the result."""
        raise NotImplementedError

    def axes(self, node: Node) -> Axes | None:
        return None

    def batch(self, node: Node, size: sizes.Dim, *inputs: Array) -> Array | None:
        """`node` for each of `size` rows, in NumPy on traced arrays. None means that it is done in a loop.

        The rows lie along a new first axis of the result, and of each input that has more axes than `node`'s.
        """
        return None

    def differentiable(self, node: Node, i: int) -> bool:
        """Whether a gradient can pass from the result to input `i`."""
        return node.type.inexact

    def activity(self, node: Node, inputs: Sequence[bool]) -> Activity | None:
        """None if a change in any differentiable input may reach every result."""
        return None

    def may_overflow(self, node: Node) -> bool:
        if self.bodies and self.repeats(node):
            return any(inner.op.may_overflow(inner) for body in node.bodies for inner in body.nodes)
        return self.overflows

    def may_saturate(self, node: Node, i: int) -> bool:
        return self.saturates

    def pinned(self, node: Node) -> bool:
        return bool(self.bodies) and any(body.pinned for body in node.bodies)

    def distinct(self, node: Node) -> bool:
        """Whether its derivative may not be linear in the cotangent, so that each application needs its own.

        Such a node is never merged with an equal one, nor moved out of a loop.
        """
        return bool(self.bodies) and any(x.op.distinct(x) for body in node.bodies for x in body.nodes)

    def written(self, node: Node) -> tuple[Node, ...]:
        """The inputs that it would rather change in place than copy."""
        return node.inputs[: self.updates]

    def in_place_of(self, node: Node, index: int) -> Node | None:
        """The one of those that a result is a changed form of."""
        written = self.written(node)
        return written[index] if index < len(written) else None

    def counted(self, node: Node) -> Collection[str]:
        """The sizes that it finds, other than as the lengths of its results."""
        return ()

    def counts(self, node: Node, value: Array) -> Mapping[str, int]:
        """Those sizes, from what `evaluate` gave."""
        return {}

    def own_sizes(self, node: Node) -> Collection[str]:
        """The named sizes that it gives to its bodies."""
        return ()

    def repeats(self, node: Node) -> float:
        """How often it typically runs each body."""
        return 1

    def cost(self, node: Node) -> float:
        """Rough seconds on one core. Only ratios matter: they decide what is worth computing twice."""
        if self.bodies and (repeats := self.repeats(node)):
            return repeats * sum(body.seconds() for body in node.bodies)
        if not node.inputs:
            return 0.0
        moved = 0 if self.view else sum(x.type.nbytes for x in (node, *node.inputs))
        return tuning.CALL_SECONDS + self.slowness * moved / tuning.BYTES_PER_SECOND

    def recomputation(self, node: Node) -> float:
        """The part of the cost that goes to computing values a second time."""
        if node.phase is RECOMPUTED:
            return self.cost(node)
        inside = (inner.op.recomputation(inner) for body in node.bodies for inner in body.nodes)
        return self.repeats(node) * sum(inside) if self.bodies else 0.0

    def scratch(self, node: Node) -> int:
        """Bytes that its NumPy form needs for a moment, beyond its inputs and result."""
        return 0

    def describe(self, **params: object) -> str:
        return self.name

    def title(self, node: Node) -> str:
        """For a node with bodies, the words over them in a drawing."""
        return self.name

    def node(self, *inputs: Node, tag: Tag = UNTAGGED, **params: object) -> Node:
        return Node(self, inputs, params, self.infer(*[i.type for i in inputs], **params), tag)

    def __call__(self, *operands: Array, **params: object) -> Array:
        """Apply to traced arrays or, if none is traced, to NumPy values."""
        for value in operands:
            if isinstance(value, context.Symbolic):
                return value._trace().apply(self, operands, params)
        trace = context.ACTIVE.get()
        if trace is not None and sizes.names_in(tuple(params.values())):
            return trace.apply(self, operands, params)
        return self.evaluate(*operands, **params)

    def __repr__(self) -> str:
        return self.name
