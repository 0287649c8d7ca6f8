"""Library functions that have no traced form of their own."""

from __future__ import annotations

import contextlib
import inspect
import sys
import types
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gradfuse.compiler import callee, origin
from gradfuse.compiler.errors import WAY_ON, GradfuseError
from gradfuse.compiler.ir import Array, Node, Op, Type, context, sizes
from gradfuse.compiler.ops.basic import SIZE
from gradfuse.compiler.ops.opaque import OPAQUE, Invocation, Slot, arrays_in, fields_of
from gradfuse.compiler.tracing import table, trees
from gradfuse.compiler.tracing.captured import randomness
from gradfuse.compiler.tracing.define import asarray, is_traced, public_name
from gradfuse.compiler.tracing.python import protocols, rewrite, routing
from gradfuse.compiler.tracing.recording import Recording
from gradfuse.compiler.tracing.trace import current
from gradfuse.compiler.tracing.tracer import Tracer

# The length of these functions' results depends on values. Any other result's shape is guarded.
_VARYING = frozenset(
    (
        "arange argwhere bincount intersect1d setdiff1d setxor1d trim_zeros union1d unique unique_all "
        "unique_counts unique_inverse unique_values find_peaks argrelextrema argrelmax argrelmin"
    ).split()
)
_FIELDS = np.ndarray, np.generic, float, int, str, type(None)  # what a result object may hold
_PRIMES = 7, 11, 13, 17, 19, 23, 29, 31, 37, 41, 43, 47


def import_path(function: Callable[..., Array]) -> tuple[str, str] | None:
    """The shortest public module of NumPy or SciPy that offers `function`, and its name there."""
    name = getattr(function, "__name__", "")
    parts = str(getattr(function, "__module__", "")).split(".")
    for module in ("numpy", *(".".join(parts[: i + 1]) for i in range(len(parts))), "scipy.special"):
        public = module.partition(".")[0] in ("numpy", "scipy") and "._" not in module
        if public and vars(sys.modules.get(module, sys)).get(name) is function:
            return module, name
    return None


def _unsupported(function: Callable[..., Array], why: str = "") -> GradfuseError:
    name = public_name(function)
    is_public = import_path(function) or (callee.now().endswith(name.rpartition(".")[2]) and "._" not in f".{name}")
    cause = f"{name} cannot be called on a traced value{why}" if is_public else "it runs code that cannot be traced"
    error = GradfuseError(cause, f"Use a function from docs/coverage.md, or {WAY_ON}")
    error.callee = error.callee or origin.called()
    return error


def _python_source(function: Callable[..., Array]) -> types.FunctionType | None:
    inner = getattr(function, "_implementation", function)
    return (
        inner if isinstance(inner, types.FunctionType) and rewrite.routed(inner.__code__, inner.__globals__) else None
    )


def as_written(*functions: Any) -> None:
    """Trace these through the library's own Python source, which does nothing that cannot be traced."""
    for function in functions:
        inner = getattr(function, "_implementation", function)
        table.register(function, lambda *args, _inner=inner, **kwargs: _run_source(_inner, args, kwargs))


def _run_source(inner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    trace = current()
    with trace.routing():
        return routing.routed_copy(inner)(*args, **kwargs)


def _is_sparse(value: object) -> bool:
    return isinstance(value, context.Composite) and not isinstance(value, context.Disguised)


def _constant(function: Callable[..., Array], value: Any) -> object:
    """A loop can leave a stand-in for a matrix that no argument changes. The library's own object then serves."""
    if not _is_sparse(value):
        return value
    if (found := value.constant()) is None:
        name = ".".join(import_path(function) or [public_name(function)])
        raise GradfuseError(
            f"{name} cannot be called on a sparse matrix of traced values",
            f"Use a function from docs/sparse.md, or {WAY_ON}",
        )
    return found


def _fallback(function: Callable[..., Array], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The library's own source if that traces, as it then has a derivative; else the call as it stands."""
    if any(_is_sparse(value) for value in (*args, *kwargs.values())):
        given = [_constant(function, x) for x in args]
        named = {key: _constant(function, x) for key, x in kwargs.items()}
        return routing.route(function)(*given, **named)
    if isinstance(function, type) and not issubclass(function, np.generic):
        with current().routing():
            return protocols.construct(function, *args, **kwargs)
    inner = _python_source(function)
    importable = import_path(function) is not None and not randomness.draws_in_graph(function, args, kwargs)
    if inner is not None and getattr(function, "__name__", "") not in _VARYING:
        attempt = Recording()
        with contextlib.suppress(Exception) if importable else contextlib.nullcontext():
            result = _run_source(inner, args, kwargs)
            integers = isinstance(result, Tracer) and not result.node.type.inexact
            if not (importable and integers and attempt.pinned):
                return result
        attempt.abandon()
    return as_it_stands(function, *args, **kwargs)


def _stand_ins(nodes: list[Node], shift: int) -> tuple[list[Any], dict[str, int]]:
    """Values of the nodes' types, for a call whose arguments have no examples."""
    trace, rng = current(), np.random.default_rng(0)
    names = sorted(sizes.names_in(tuple((node.shape, node.params.get("size")) for node in nodes)))
    known = {name: _PRIMES[(2 * i + shift) % len(_PRIMES)] for i, name in enumerate(names)}

    def stand_in(node: Node) -> Any:
        if trace.is_constant(node):
            return trace.example(node)
        if node.op is SIZE:
            return np.int64(node.params["size"].at(known))
        return rng.uniform(0.1, 0.9, sizes.substitute(node.shape, known)).astype(node.dtype)[()]

    return list(map(stand_in, nodes)), known


def as_it_stands(function: Callable[..., Any], /, *args: Any, **kwargs: object) -> Any:
    """Emit a call unchanged. It is an error only if a gradient turns out to flow through it."""
    if import_path(function) is None:
        raise _unsupported(function)
    randomness.check(function, args, kwargs)
    named = kwargs
    with contextlib.suppress(TypeError, ValueError):
        named = inspect.signature(function).bind(*args, **kwargs).arguments
    if any(
        (key.startswith("overwrite") and value) or (key in ("out", "output") and isinstance(value, np.ndarray | Tracer))
        for key, value in named.items()
    ):
        raise _unsupported(function, " and write to an argument")
    return _emit(function, args, kwargs, users=False)


def searched(kernel: Callable[..., Any], /, *args: Any, varying: bool = False) -> Any:
    """What one of our kernels finds, which is whole numbers. With `varying`, how many depends on values."""
    return _emit(kernel, args, {}, users=False, varying=varying)


def call_back(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Any = (), op: Op = OPAQUE, params: Any = ()
) -> Any:
    """Have the generated module call one of the user's functions, by an op that may take further parameters."""
    return _emit(function, tuple(args), dict(kwargs), users=True, op=op, params=params)


def _emit(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    users: bool,
    varying: bool = False,
    op: Op = OPAQUE,
    params: Any = (),
) -> Any:
    trace = current()
    nodes: list[Node] = []

    def slotted(value: object) -> Any:
        if isinstance(value, list | tuple) and not (users and hasattr(value, "_fields")):
            return (list if isinstance(value, list) else tuple)(map(slotted, value))
        if type(value) is dict:
            return {key: slotted(item) for key, item in value.items()}
        if table.is_subclassed(value):
            raise _unsupported(function, f" together with a {table.class_of(value).__name__}")
        if is_traced(value) or hasattr(value, "__array__") and not isinstance(value, type):
            nodes.append(asarray(value).node)
            return Slot(len(nodes) - 1)
        if isinstance(value, type) and issubclass(value, np.generic | int | float | complex):
            return np.dtype(value)
        if not users and value is not None and not isinstance(value, int | float | complex | str | np.dtype):
            raise _unsupported(function, f" together with a {type(value).__name__}")
        if trees.flatten(value)[0] and trees.entries(value):
            raise _unsupported(function, f" inside a {type(value).__name__}; use tuples, lists and dicts")
        return value

    given, keywords = slotted(args), {key: slotted(value) for key, value in kwargs.items()}
    call = Invocation(function, given, keywords, repr((given, keywords)), users=users)
    if all(trace.has_example(node) and sizes.is_static(node.shape) for node in nodes):
        trials: list[tuple[list[Any], dict[str, int]]] = [([trace.example(node) for node in nodes], {})]
    else:
        trials = [_stand_ins(nodes, 0), _stand_ins(nodes, 1)]
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        raw = [call(*values) for values, _ in trials]
    fields = list(getattr(raw[0], "__dict__", {}).values())
    is_record = not users and bool(fields) and all(isinstance(x, _FIELDS) for x in fields)
    if any(map(table.is_subclassed, arrays_in(raw[0]))):
        raise _unsupported(function, ", since it gives a subclass of ndarray")
    nests = users or (type(raw[0]) is tuple and any(type(part) is dict for part in raw[0]))
    results = list(map(arrays_in, raw)) if nests else list(map(fields_of, raw)) if is_record else raw
    several = isinstance(results[0], tuple | list)
    parts = [[np.asarray(part) for part in (result if several else [result])] for result in results]
    if not parts[0] or any(part.dtype.kind not in "biufc" for part in parts[0]):
        raise _unsupported(function)

    candidates = [size for node in nodes for size in node.shape if isinstance(size, sizes.Size)]
    grows = users or varying or function.__name__ in ("arange", "bincount")  # the others pick among their inputs
    varying = (varying or (not users and function.__name__ in _VARYING)) and not trace.eager

    def size_of(part: int, axis: int) -> Any:
        """A number or a size of the inputs that the trials bear out; None if the call decides."""
        seen = [arrays[part].shape[axis] for arrays in parts]
        if varying and axis == 0:
            return None
        if len(set(seen)) == 1:
            return seen[0]
        return next((s for s in candidates if [s.at(known) for _, known in trials] == seen), None)

    expected = tuple((tuple(size_of(i, a) for a in range(p.ndim)), p.dtype.name) for i, p in enumerate(parts[0]))
    bound = None if grows else sum(node.type.elements for node in nodes)
    types_ = [
        Type(tuple(sizes.Size(trace.new_size(bound)) if size is None else size for size in shape), np.dtype(dtype))
        for shape, dtype in expected
    ]
    message = f"{origin.caller().label}: {call} gave a result of another shape or dtype than when it was compiled"
    call = replace(call, record=is_record, nests=nests, results=Type.several(types_) if len(types_) > 1 else types_[0])
    result = trace.results(trace.add(op, tuple(nodes), dict(params, call=call, expected=expected, message=message)))
    if not several:
        return result
    items = result if len(types_) > 1 else (result,)
    if nests:
        return trees.flatten(raw[0])[1].build(iter(items))
    if is_record:
        return _record_like(raw[0], iter(items))
    return tuple.__new__(type(raw[0]), items) if isinstance(raw[0], tuple) else tuple(items)


def _record_like(example: Any, fields: Iterator[Array]) -> Any:
    """One of SciPy's result objects, with traced values in place of its numbers."""
    cls = type(example)
    made = tuple.__new__(cls, [next(fields) for _ in example]) if isinstance(example, tuple) else object.__new__(cls)
    vars(made).update({name: next(fields) if fields_of((x,)) else x for name, x in vars(example).items()})
    return made


table.register(table.FALLBACK, _fallback)
