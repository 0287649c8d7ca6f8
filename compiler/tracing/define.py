"""What a traced form of a NumPy or SciPy function is written with."""

from __future__ import annotations

import enum
import functools
import inspect
import operator
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias, TypeVar

import numpy as np
import numpy.typing as npt

from gradfuse.compiler.errors import BadTypeError, GradfuseError, ShapeError, unhandled
from gradfuse.compiler.ir import Array, context, sizes
from gradfuse.compiler.ops.basic import value_of
from gradfuse.compiler.ops.elementwise import CAST, REAL
from gradfuse.compiler.ops.shape import BROADCAST, RESHAPE, STACK
from gradfuse.compiler.tracing import kinds, layouts, signatures, table
from gradfuse.compiler.tracing.trace import current
from gradfuse.compiler.tracing.tracer import Tracer

Operand: TypeAlias = Any  # like Array, but a Python number stays weak: it adopts the other operands' dtype
Copy: TypeAlias = bool | None  # as `copy=`: always, never, or if needed
F = TypeVar("F", bound=Callable[..., Any])

_PYTHON_ZERO = {"b": False, "i": 0, "u": 0, "f": 0.0, "c": 0j}


def is_traced(value: object) -> bool:
    """Whether a value is traced, or is a list, tuple or slice that holds one that is."""
    if isinstance(value, context.Symbolic):
        return True
    if isinstance(value, list | tuple):
        return any(map(is_traced, value))
    if isinstance(value, np.ndarray):
        return current().shadows.find(value) is not None or (value.dtype == object and is_traced(value.tolist()))
    return isinstance(value, slice) and is_traced((value.start, value.stop, value.step))


def operand(value: object) -> Array:
    """Anything that NumPy takes as an array, as a traced one."""
    if isinstance(value, np.ndarray) and value.dtype == object and is_traced(value):
        value = value.tolist()
    if type(value) is list and (view := current().lists.get(id(value))) is not None:
        value = view
    if isinstance(value, list | tuple) and is_traced(value):
        items = [asarray(item) for item in value]
        dtype = np.result_type(*{item.dtype for item in items})
        return STACK(*[cast(item, dtype) for item in items])
    return current().lift(value)


def asarray(value: object, dtype: npt.DTypeLike | None = None) -> Array:
    """`operand`, with a dtype of its own. This may be the very array that was passed."""
    array = operand(value)
    if array.weak is not False or array.counts is not False:
        array = current().viewing(array._view, array.scalar)
    return array if dtype is None else cast(array, dtype)


def cast(x: Array, dtype: npt.DTypeLike) -> Array:
    """`x` itself if it has the dtype."""
    dtype = np.dtype(dtype)
    if x.dtype == dtype:
        return x
    if dtype.kind not in "biufc":
        raise BadTypeError(f"a traced array cannot be converted to {dtype}", "Keep it numeric.")
    if x.dtype.kind == "c" and dtype.kind not in "cb":
        return cast(REAL(x), dtype)
    if (value := value_of(x.node)) is not None and x.weak:
        return current().lift(dtype.type(value.item()))  # refuses what does not fit, as NumPy does
    return CAST(x, dtype=dtype)


def result_type(*values: object) -> np.dtype[Any]:
    def stand_in(value: Any, weak: bool) -> Any:
        return value if not isinstance(value, Tracer) else _PYTHON_ZERO[value.dtype.kind] if weak else value.dtype

    operands = [operand(value) if is_traced(value) else value for value in values]
    flags = [isinstance(value, Tracer) and value.weak for value in operands]
    return kinds.outcome(lambda *weak: np.result_type(*map(stand_in, operands, weak)), *flags)


def promote(*values: object) -> list[Array]:
    """The values as traced arrays of their common dtype."""
    arrays = [operand(value) for value in values]
    dtype = result_type(*arrays)
    return [asarray(cast(array, dtype)) for array in arrays]


def inexact(x: object) -> Array:
    """A traced array, with integers and bools turned into float64."""
    x = asarray(x)
    return x if x.dtype.kind in "fc" else cast(x, np.float64)


def full(shape: Any, value: object, dtype: npt.DTypeLike | None = None) -> Array:
    """A traced array to fill or to compute with. Its shape may hold named sizes."""
    shape = as_shape(shape)
    return BROADCAST(*stretchable(asarray(value, dtype), shape=shape), shape=shape)


def as_size(value: Any) -> Any:
    if not is_counted(value):
        return value if isinstance(value, sizes.Size) else operator.index(value)
    trace, node = current(), cast(value, np.int64).node
    if trace.indices.of(node).least() < 0:
        trace.guard((value >= 0).node, True, "a size must not be negative")
    return trace.measure(node)


def is_counted(value: object) -> bool:
    """Whether this is a whole number that a loop may change, which can then serve as a size with no guard."""
    whole = type(value) is Tracer and not value.shape and value.dtype.kind in "iu"
    return whole and bool(current().staging.open or current().staging.used) and not current().is_constant(value.node)  # type: ignore[attr-defined]


def as_shape(shape: Any) -> sizes.Shape:
    single = isinstance(shape, sizes.Size | int | np.integer) or getattr(shape, "ndim", 1) == 0
    return (as_size(shape),) if single else tuple(map(as_size, shape))


def as_axis(axis: Any, ndim: int) -> int:
    index: int = operator.index(axis)
    if not -ndim <= index < ndim:
        raise ShapeError(f"axis {index} is out of bounds for an array of {ndim} dimensions", "Check the axis.")
    return index % ndim


def as_axes(axis: Any, ndim: int) -> tuple[int, ...]:
    """None, an axis or several, as non-negative axes in the order given."""
    if axis is None:
        return tuple(range(ndim))
    axes = tuple(as_axis(a, ndim) for a in (axis if isinstance(axis, tuple | list | np.ndarray | range) else [axis]))
    if len(set(axes)) < len(axes):
        raise ShapeError(f"an axis is repeated in {axis}", "Name each axis once.")
    return axes


def concrete(value: object, what: str) -> Any:
    """An argument that decides the graph's form, as plain NumPy. A traced integer is guarded, a float refused."""
    if not is_traced(value):
        return value
    array = asarray(value)
    if array.node.type.inexact and not current().is_constant(array.node):
        raise GradfuseError(f"{what} cannot be a traced value", "Make it a constant: a literal or a captured value.")
    return np.array(current().decide(array.node))[()]


def as_array(x: Array) -> Array:
    """`x` itself, or for a scalar a new 0-d array."""
    if x.scalar is False:
        return x
    if not kinds.peek(x.scalar):
        return current().viewing(x._view)
    array = current().wrap(x.node)
    array.scalar = False
    if x.scalar is not True:
        array._view.cell.link(x._view.cell)
    return array


def same_kind(x: Array, value: Array, weak: kinds.Flag = False) -> Array:
    """A value of no dimensions as a new scalar if `x` is one, and else as a new array."""
    result = current().wrap(value.node, weak)
    result.scalar, result._view.cell.kind = x.scalar, x.scalar if isinstance(x.scalar, kinds.Assumed) else True
    return result


def writable(target: object) -> Tracer:
    """The traced array through which `target`, which may be a plain one, is written."""
    if isinstance(target, np.ndarray):
        return current().shadows.promote(target)
    if not isinstance(target, Tracer) or target.scalar:
        raise BadTypeError("only an array can be written to, not a scalar", "Assign to the variable instead.")
    return current().lift(target)


def assign(target: object, value: object, casting: Any = "unsafe") -> Array:
    """`target[...] = value`; returns the traced target."""
    array, value = writable(target), operand(value)
    if not np.can_cast(value.dtype, array.dtype, casting) and not value.weak:
        raise BadTypeError(
            f"{value.dtype} values cannot be stored in an array of {array.dtype}", "Make it a float array."
        )
    value = fitted(cast(value, array.dtype), array.ndim)
    if value.shape != array.shape:
        value = BROADCAST(*stretchable(value, shape=array.shape), shape=array.shape)
    array._view.write(value.node)
    return array


def stretchable(*arrays: Array, shape: sizes.Shape = ()) -> list[Array]:
    """Arrays that are to be broadcast with each other and `shape`.

    A length that depends on values does not stretch. Where it must, and is 1 in the example, each call checks that.
    """
    trace, shapes = current(), [shape, *(array.shape for array in arrays)]

    def example(size: sizes.Dim) -> int | None:
        if not isinstance(size, sizes.Size):
            return size
        node = size.traced().node
        return int(trace.example(node)) if trace.has_example(node) else None

    def settled(size: sizes.Dim, axis: int) -> sizes.Dim:
        others = {other[axis] for other in shapes if len(other) >= -axis} - {size, 1}
        stretches = isinstance(size, sizes.Size) and others and example(size) == 1
        return 1 if stretches and any(example(other) != 1 for other in others) else size

    wanted = [tuple(settled(size, axis) for axis, size in enumerate(x.shape, -x.ndim)) for x in arrays]
    return [x if new == x.shape else RESHAPE(x, shape=new) for x, new in zip(arrays, wanted)]


def fitted(value: Array, ndim: int) -> Array:
    """A value to assign, less the leading axes of length 1 that its target lacks."""
    extra = value.ndim - ndim
    dropped = extra > 0 and all(sizes.agree(size, 1) for size in value.shape[:extra])
    return RESHAPE(value, shape=value.shape[extra:]) if dropped else value


def fresh(result: object, sources: Iterable[Any] = (), name: str = "") -> Any:
    """A function's results as new arrays, so that none aliases an argument by accident."""
    if isinstance(result, Tracer):
        return layouts.of_function(name, current().wrap(result.node), sources)
    if isinstance(result, tuple | list):
        items = [fresh(item, sources, name) for item in result]
        return result._make(items) if hasattr(result, "_make") else type(result)(items)
    return result


def public_name(function: object) -> str:
    module = getattr(function, "__module__", None) or ""
    parts = [part for part in module.split(".") if part and part[0] != "_" and part != "builtins"]
    return ".".join([*parts, getattr(function, "__qualname__", None) or getattr(function, "__name__", repr(function))])


def as_copy(copy: Any) -> Copy:
    return {0: False, 1: True}.get(copy.value) if isinstance(copy, enum.Enum) else bool(copy)


def store(out: Array, value: Array, casting: str, stretch: bool = False) -> Array:
    """Write a result to `out=`, and return that. Only a ufunc may `stretch` its result to fit."""
    if out is Ellipsis:
        return as_array(value)
    target = writable(out)
    if value.ndim > target.ndim or not (
        stretch or value.ndim == target.ndim and all(map(sizes.agree, value.shape, target.shape))
    ):
        raise ShapeError(f"out= has shape {target.shape}, and the result has {value.shape}", "Give it that shape.")
    return assign(target, asarray(value), casting)


def _written_out(out: Array, result: Array, body: Callable[..., Array], call: inspect.BoundArguments) -> Array:
    """What `out=` means to a function that is not a ufunc: it widens a sum's dtype, and a reduction casts to it."""
    out = out[0] if isinstance(out, tuple) else out
    call.apply_defaults()
    wide = np.promote_types(result.dtype, getattr(out, "dtype", bool))
    if call.arguments.get("dtype", False) is None and wide != result.dtype:
        call.arguments["dtype"] = wide
        result = body(*call.args, **call.kwargs)
    return store(out, result, call.arguments.get("casting", "unsafe" if "axis" in call.arguments else "same_kind"))


_CONVERTERS: dict[str, Callable[[Any], Any]] = {
    "Array": asarray,
    "Operand": operand,
    "Order": layouts.as_order,
    "Copy": as_copy,
}


def implements(*functions: Any, view: bool = False) -> Callable[[F], F]:
    """Register the decorated function as the traced form of `functions`, and of ndarray's method of that name.

    It runs when any argument is traced. Parameters annotated `Array` or `Operand` arrive as traced arrays (or None),
    and an `Order` or a `Copy` in its plainest spelling. `out=` is handled here, so the parameters after it are declared
    as keywords. One that is not declared must have its default. Unless `view` is set, results are made to share
    memory with nothing. Calling the decorated function directly does all of this too.
    """

    def decorate(body: F) -> F:
        signature = inspect.signature(body)
        declared = signature.parameters
        by_name = {n: _CONVERTERS.get(str(p.annotation).removesuffix(" | None")) for n, p in declared.items()}
        by_position = [by_name[n] for n in signatures.positional(declared)]
        name = public_name(functions[0])

        @functools.wraps(body)
        def traced(*args: Any, **kwargs: Any) -> Any:
            if kwargs or len(args) > len(by_position):
                args, kwargs = signatures.fit(functions[0], body, args, kwargs)
            out = kwargs.pop("out", None) if "out" not in declared else None
            given = [a if f is None or a is None else f(a) for a, f in zip(args, by_position)]
            given += args[len(given) :]
            keywords = {key: v if v is None or not (f := by_name.get(key)) else f(v) for key, v in kwargs.items()}
            try:
                result = body(*given, **keywords)
            except TypeError:
                try:
                    signature.bind(*given, **keywords)
                except TypeError as error:
                    raise unhandled(name, f"these arguments: {error}") from None
                raise
            if out is not None:
                return _written_out(out, result, body, signature.bind(*given, **keywords))
            if name in layouts.WRAP_NUMBERS and not result.shape and args and getattr(args[0], "weak", False):
                return as_array(result)
            return result if view else fresh(result, (*given, *keywords.values()), name)

        for function in functions:
            table.register(function, traced)
            method = getattr(np.ndarray, getattr(function, "__name__", ""), None)
            if (
                callable(method)
                and getattr(np, function.__name__, None) is function
                and id(method) not in table.ENTRIES
            ):
                table.register(method, traced)
        return traced  # type: ignore[return-value]

    return decorate
