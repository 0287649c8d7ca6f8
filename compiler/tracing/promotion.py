"""A ufunc on traced values, with the dtypes that NumPy and Python would give it. Most of tracing comes here."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt

from gradfuse.compiler.errors import BadTypeError, ShapeError
from gradfuse.compiler.ir import Array, DType, Node, Type
from gradfuse.compiler.ops.basic import CONSTANT, Data, value_of
from gradfuse.compiler.ops.elementwise import Elementwise, for_ufunc
from gradfuse.compiler.tracing import layouts, table
from gradfuse.compiler.tracing.define import cast, operand, stretchable
from gradfuse.compiler.tracing.flow.staging import Unstageable
from gradfuse.compiler.tracing.kinds import Assumed, Flag, extremes, following, peek, rely
from gradfuse.compiler.tracing.trace import current
from gradfuse.compiler.tracing.tracer import Tracer

Kind: TypeAlias = tuple[DType, Flag, Flag]  # an operand's dtype, and its `weak` and `counts`

_WEAK: dict[str, type] = {"i": int, "u": int, "f": float, "c": complex}
_COMPARISONS = np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal
_GROWING: dict[np.ufunc, Callable[[Array, Array], Array]] = {
    **{ufunc: ufunc for ufunc in (np.add, np.subtract, np.multiply, np.power)},
    np.left_shift: lambda a, b: a * 2.0**b,
}
_INT, _FLOAT = (np.dtype(np.int64), True, False), (np.dtype(np.float64), True, False)


class _Loop(NamedTuple):
    """All that follows from the kinds of the operands."""

    op: Elementwise
    dtypes: tuple[DType, ...]
    weak: Flag
    counts: Flag


@functools.cache
def _loop(ufunc: np.ufunc, kinds: tuple[Kind, ...], python: bool, dtype: DType | None, casting: str) -> _Loop:
    if python and ufunc in (np.add, np.subtract, np.negative) and all(counts for _, _, counts in kinds):
        kinds = (_INT,) * len(kinds)
    # Python ints compare by value, and where all operands are Python numbers there is no dtype to adopt.
    strong = all(weak for _, weak, _ in kinds) or (ufunc in _COMPARISONS and all(x.kind in "iub" for x, _, _ in kinds))
    given = tuple(_WEAK[x.kind] if weak and not strong and x.kind != "b" else x for x, weak, _ in kinds)
    signature = {} if dtype is None else {"signature": (None,) * ufunc.nin + (dtype,)}
    try:
        *dtypes, result = ufunc.resolve_dtypes((*given, None), casting=casting, **signature)  # type: ignore[arg-type]
    except TypeError as error:
        raise BadTypeError(str(error), "Convert the operands with .astype().") from None
    numbers = python and all(weak or counts for _, weak, counts in kinds)
    weak = numbers and any(weak for _, weak, _ in kinds) and result.kind != "b"
    return _Loop(for_ufunc(ufunc), tuple(dtypes), weak, numbers and result.kind == "b")


def _assumed_loop(ufunc: np.ufunc, kinds: list[Kind], *options: Hashable) -> _Loop:
    """The loop for the examples' kinds of scalar, which are relied on if other kinds would compute otherwise."""
    dtypes, flags = [kind[0] for kind in kinds], [flag for kind in kinds for flag in kind[1:]]

    def given(values: list[bool]) -> _Loop:
        return _loop(ufunc, tuple(zip(dtypes, values[::2], values[1::2])), *options)

    loop = given(list(map(peek, flags)))
    with contextlib.suppress(BadTypeError):
        one, other = map(given, extremes(flags))
        if one.dtypes == other.dtypes == loop.dtypes:
            weak = following(peek(loop.weak), flags if one.weak != other.weak else ())
            counts = following(peek(loop.counts), flags if one.counts != other.counts else ())
            return loop._replace(weak=weak, counts=counts)
    rely(*flags)
    return loop


def _require_room(ufunc: np.ufunc, node: Node) -> None:
    """A Python int has no limit, and one that a loop carries has 64 bits."""
    trace = current()
    forms = list(map(trace.indices.of, node.inputs))
    a, b = (max(form.most(), -form.least()) for form in forms)
    if ufunc is np.power and forms[1].least() < 0:
        raise Unstageable("an int's power is a float where the exponent is negative")
    with np.errstate(all="ignore"):
        most = min(a, b) if ufunc in (np.add, np.subtract) else _GROWING[ufunc](np.float64(a), b)
    if most < 2**62:
        return
    if ufunc in (np.power, np.left_shift) and np.isfinite([a, b]).all():
        raise Unstageable("a Python int may outgrow 64 bits")
    roughly = _GROWING[ufunc](*(cast(trace.wrap(source), np.float64) for source in node.inputs))
    trace.guard((abs(roughly) < 2.0**62).node, True, "a Python int has outgrown the 64 bits that it has in a loop")


def _has_float(inputs: Sequence[Array]) -> bool:
    return any(isinstance(value, Tracer) and value.dtype.kind in "fc" for value in inputs)


def elementwise(
    ufunc: np.ufunc,
    inputs: Sequence[Array],
    dtype: npt.DTypeLike | None = None,
    casting: str = "same_kind",
    python: bool = False,
) -> Tracer:
    """`python` says that it was written as an operator, which keeps Python's numbers what they are."""
    trace = current()
    values, assumed = [], False
    kinds: list[Kind] = []
    for value in inputs:
        if type(value) is int and not -(2**63) <= value < 2**63 and _has_float(inputs):
            value = float(value)
        if type(value) is float or (type(value) is int and -(2**63) <= value < 2**63):
            kinds.append(_FLOAT if type(value) is float else _INT)  # it becomes a constant once its dtype is known
        else:
            value = trace.lift(value) if type(value) is Tracer else operand(value)
            kinds.append((value._view.node.dtype, value.weak, value.counts))
            assumed = assumed or type(value.weak) is Assumed or type(value.counts) is Assumed
        values.append(value)
    options = python, None if dtype is None else np.dtype(dtype), casting
    op, dtypes, weak, counts = (
        _assumed_loop(ufunc, kinds, *options) if assumed else _loop(ufunc, tuple(kinds), *options)
    )
    tag, nodes = trace.here(), []
    for value, kind, wanted in zip(values, kinds, dtypes):
        if isinstance(value, Tracer):
            nodes.append((value if kind[0] == wanted else cast(value, wanted))._view.read())
        else:
            nodes.append(trace.enter(Node(CONSTANT, (), {"data": Data(wanted.type(value))}, Type((), wanted), tag)))
    try:
        inferred = op.infer(*[node.type for node in nodes])
    except ShapeError:
        nodes = [array.node for array in stretchable(*map(trace.wrap, nodes))]
        inferred = op.infer(*[node.type for node in nodes])
    node = trace.enter(Node(op, tuple(nodes), {}, inferred, tag))
    result = trace.wrap(node, weak)
    result.counts = counts
    if trace.journal is not None and node.dtype.kind == "i" and ufunc in _GROWING and peek(weak):
        _require_room(ufunc, node)
    return layouts.inherit(result, values, layouts.elementwise) if node.ndim > 1 else result


def _operator(ufunc: np.ufunc, *inputs: Array) -> Array:
    if (handler := table.ENTRIES.get(id(ufunc))) is not None:
        return handler[1](*inputs)
    if ufunc is np.power:
        base = operand(inputs[0])
        value = value_of((exponent := operand(inputs[1])).node) if base.dtype.kind == "i" else None
        negative = value is not None and value.real < 0
        if value is None and base.dtype.kind == "i" and exponent.dtype.kind == "i" and current().staging.loops:
            negative = current().indices.of(exponent.node).most() <= 0  # the power 0 is then 1.0, and not 1
        if negative and exponent.weak and base.weak:
            base = current().wrap(cast(base, float).node, weak=True)  # Python's ints give a float where NumPy's refuse
        inputs = base, inputs[1]
    return elementwise(ufunc, inputs, python=True)


table.register(table.OPERATOR, _operator)
