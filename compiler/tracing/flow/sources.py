"""What a `for` loop runs over, as a length and a way to get the item at any step."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gradfuse.compiler import tuning
from gradfuse.compiler.ir import Array, context, sizes
from gradfuse.compiler.ir.sizes import Dim
from gradfuse.compiler.ops.elementwise import MINIMUM
from gradfuse.compiler.tracing import table
from gradfuse.compiler.tracing.define import cast, is_traced
from gradfuse.compiler.tracing.flow import lists, tabular
from gradfuse.compiler.tracing.flow.holes import Hole
from gradfuse.compiler.tracing.python import hooks
from gradfuse.compiler.tracing.tables import is_frame, is_labelled
from gradfuse.compiler.tracing.trace import current
from gradfuse.compiler.tracing.tracer import Tracer

_ENDLESS = 1 << 48


class Header(NamedTuple):
    """A call such as `zip(a, b)` in a `for` line, which has not been made yet."""

    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def plain(value: Any) -> Iterable[object]:
    """What Python would run over."""
    if isinstance(value, Source):
        return map(value.item, range(value.first, value.stop, value.step))
    if isinstance(value, Header):
        value = hooks.route(value.function)(
            *(plain(x) if isinstance(x, Header) else x for x in value.args), **value.kwargs
        )
    return hooks.iterable(value)  # type: ignore[no-any-return]


class Source(NamedTuple):
    """The loop's index runs from `first`, by `step`, to before `stop`. `item` takes that index."""

    first: Array
    stop: Array
    step: int
    item: Callable[[Array], object] = lambda index: index

    def length(self) -> Dim:
        if not is_traced((self.first, self.stop)):
            return len(range(self.first, self.stop, self.step))
        span = _minus(self.stop, self.first) if self.step > 0 else _minus(self.first, self.stop)
        steps = span if abs(self.step) == 1 else (span + (abs(self.step) - 1)) // abs(self.step)
        return current().measure(current().lift(steps).node)

    def counted(self) -> tuple[Array, Callable[[Array], object]]:
        """The length, which may be negative, and the item at each step from 0."""
        if type(self.first) is int and (self.first, self.step) == (0, 1):
            return self.stop, self.item
        length = _minus(self.stop, self.first) if self.step == 1 else self.length()
        return length, lambda k: self.item(self.first + (k if self.step == 1 else self.step * k))


def _minus(a: Array, b: Array) -> Array:
    return a if type(b) is int and not b else _traced(a) - b


def _traced(value: Array) -> Array:
    """Sums of sizes would need SymPy, which takes long to load."""
    return value.traced() if isinstance(value, sizes.Size) else value


def _whole(value: Array) -> Array:
    """A bound of a range, as a Python int or a traced one."""
    if not isinstance(value, Tracer) or value.shape or value.dtype.kind not in "iu":
        return value if isinstance(value, sizes.Size) else operator.index(value)
    node = cast(value, np.int64).node
    known = current().indices.of(node)
    return known.constant if not known.terms else current().wrap(node, weak=True)


def _range(*bounds: Array) -> Source | None:
    first, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    first, stop, step = map(_whole, (first, stop, step))
    if type(step) is int:
        return Source(first, stop, step) if step else None
    trace, step = current(), _traced(step)
    if trace.indices.of(step.node).least() < 1:
        trace.guard((step != 0).node, True, "the step of a range must not be zero")
    return Source(0, -((_traced(first) - stop) // step), 1, lambda k: first + k * step)


def stored_range(*bounds: Array) -> object:
    """A range outside a `for` line. If only a call knows its bounds, it is a list."""
    trace = current()
    unknown = any(lists.is_count(x) and not trace.has_example(trace.lift(x).node) for x in bounds)
    if not unknown or not trace.staging.enabled or (source := _range(*bounds)) is None:
        return range(*bounds)
    steps = table.call(np.arange, source.length())
    return lists.of_numbers(trace.lift(source.counted()[1](steps)), Hole((), steps.dtype, True, True))


def _shortest(a: Array, b: Array) -> Array:
    if not is_traced((a, b)):
        return min(a, b)
    trace = current()
    forms = [trace.indices.of(trace.lift(x).node) for x in (a, b)]
    if forms[0].at_most(forms[1]) or forms[1].at_most(forms[0]):
        return a if forms[0].at_most(forms[1]) else b
    return trace.wrap(MINIMUM(trace.lift(a), trace.lift(b)).node, weak=True)


def _zip(*sources: Source, strict: bool = False) -> Source | None:
    if not sources or (strict and not all(sizes.agree(sources[0].length(), x.length()) for x in sources[1:])):
        return None
    (length, *others), items = zip(*(source.counted() for source in sources))
    for other in others:
        length = _shortest(length, other)
    return Source(0, length, 1, lambda k: tuple(item(k) for item in items))


def _enumerate(source: Source, start: Array = 0) -> Source:
    length, item = source.counted()
    return Source(0, length, 1, lambda k: (k if type(start) is int and not start else k + _whole(start), item(k)))


def _reversed(source: Source) -> Source:
    sign = 1 if source.step > 0 else -1
    first, length = _traced(source.first), _traced(source.length())
    last = _traced(source.stop) - sign if abs(source.step) == 1 else first + source.step * (length - 1)
    return Source(last, first - sign, -source.step, source.item)


def _product(*sources: Source) -> Source | None:
    lengths = [source.length() for source in sources]
    if not sources or not sizes.is_static(lengths[1:]) or 0 in lengths:
        return None

    def item(k: Array) -> object:
        strides = (math.prod(lengths[axis + 1 :]) for axis in range(len(lengths)))
        steps = (k // stride % size if i else k // stride for i, (stride, size) in enumerate(zip(strides, lengths)))
        return tuple(source.counted()[1](step) for source, step in zip(sources, steps))

    return Source(0, _traced(lengths[0]) * math.prod(lengths[1:]), 1, item)


def _pairwise(source: Source) -> Source:
    length, item = source.counted()
    return Source(0, _traced(length) - 1, 1, lambda k: (item(k), item(k + 1)))


def _pairs(source: Source, count: int) -> Source | None:
    if count != 2 or not isinstance(length := source.length(), int):
        return None
    places, item = np.triu_indices(length, 1), source.counted()[1]
    return Source(0, len(places[0]), 1, lambda k: tuple(item(hooks.Items(at)[k].item()) for at in places))


def _sliced(source: Source, *bounds: int | None) -> Source | None:
    if not all(x is None or (type(x) is int and x >= 0) for x in bounds):
        return None
    (length, item), part = source.counted(), slice(*bounds)
    return Source(part.start or 0, length if part.stop is None else _shortest(length, part.stop), part.step or 1, item)


def _copied(value: Any) -> object:
    """What `list` runs through, safe from what the loop then writes. None if that is not a source."""
    if isinstance(value, Header):
        if value.function not in (range, zip, enumerate, reversed):
            return None
        return value._replace(args=tuple(map(_copied, value.args)))
    value = hooks.latest(value)
    vector = type(value) in (Tracer, np.ndarray) and value.ndim == 1
    return value.copy() if vector or type(value) in (list, lists.TracedList) else value


def _is_progress(value: object) -> bool:
    """A progress bar. It would show how tracing goes, and never a call."""
    return str(getattr(value, "__module__", "")).partition(".")[0] == "tqdm"


def _method(holder: Any, name: str, kwargs: dict[str, Any]) -> Source | None:
    if name == "tolist" and type(holder) in (Tracer, np.ndarray) and holder.ndim == 1:
        source = source_of(holder.copy())
        return source and source._replace(item=lambda k: source.item(k).item())  # type: ignore[attr-defined]
    if not tabular.is_pandas(holder):
        return None
    if name == "itertuples":
        return _of_rows(holder, lambda k: tabular.as_tuple(holder, k, **kwargs), lambda rows: rows.itertuples(**kwargs))
    if name == "iterrows":
        return _of_rows(
            holder, lambda k: (tabular.item(holder.index, k), tabular.Row(holder, k)), type(holder).iterrows
        )
    return source_of(holder) if name == "tolist" else None


def _of_rows(table: Any, item: Callable[[Array], object], items: Callable[[Any], Iterator[object]] = iter) -> Source:
    """A step that runs on its own gets what pandas gives."""
    return Source(0, len(table), 1, lambda k: item(k) if is_traced(k) else next(items(table.take([k]))))


_OF_SOURCES: dict[object, Callable[..., Source | None]] = {
    zip: _zip, enumerate: _enumerate, reversed: _reversed, itertools.product: _product, itertools.pairwise: _pairwise,
    itertools.islice: _sliced, itertools.combinations: _pairs,
}  # fmt: skip


def _called(header: Header) -> Source | None:
    function, args, kwargs = header
    name = getattr(function, "__name__", "")
    if _is_progress(function):
        return _range(*args) if name == "trange" else source_of(args[0]) if args else None
    if (function is list or function is tuple) and len(args) == 1:
        return source_of(_copied(args[0]))
    if hasattr(function, "__self__") and not args:
        return _method(hooks.latest(function.__self__), name, kwargs)
    if function is itertools.repeat and args and not kwargs and not isinstance(args[0], Header):
        return Source(0, _whole(args[1]) if args[1:] else _ENDLESS, 1, lambda _: args[0])
    if function is np.ndenumerate and args and type(array := hooks.latest(args[0])) in (Tracer, np.ndarray):
        places = _called(Header(np.ndindex, (array.shape,), {}))
        return places and places._replace(item=lambda k: (at := places.item(k), hooks.Items(array)[at]))
    if function is range or (name == "prange" and function.__module__.startswith("numba.")):
        return _range(*args) if 0 < len(args) <= 3 and not kwargs else None
    if function is itertools.count and not kwargs and all(type(x) is int for x in args) and args[1:] != (0,):
        first, step = args[0] if args else 0, args[1] if args[1:] else 1
        return Source(first, first + step * _ENDLESS, step)
    if function is np.ndindex:
        shape = args[0] if len(args) == 1 and isinstance(args[0], tuple) else args
        return _product(*(Source(0, _whole(size), 1) for size in shape))
    if not isinstance(function, type) or function not in _OF_SOURCES or not kwargs.keys() <= {"start", "strict"}:
        return None
    count = 1 if function in (enumerate, itertools.islice, itertools.combinations) else len(args)
    if function in (itertools.product, itertools.combinations):  # they take all the items first
        args = (*(x if (copy := _copied(x)) is None else copy for x in args[:count]), *args[count:])
    sources = [found for value in args[:count] if (found := source_of(value))]
    return _OF_SOURCES[function](*sources, *args[count:], **kwargs) if len(sources) == count else None


def source_of(value: Any) -> Source | None:
    """None for what only Python can run over."""
    if isinstance(value, Header | Source):
        return _called(value) if isinstance(value, Header) else value
    if type(value) is range:
        return Source(value.start, value.stop, value.step)
    value = hooks.latest(value)
    if _is_progress(value):
        return source_of(getattr(value, "iterable", None))
    if tabular.is_pandas(value) and tabular.is_column(value):
        counts = type(value).__name__ == "RangeIndex"
        return Source(value.start, value.stop, value.step) if counts else _of_rows(value, partial(tabular.item, value))
    if is_labelled(value) and isinstance(value, context.Symbolic) and not is_frame(value):
        return _method(current().lift(value), "tolist", {})
    if type(value) in (Tracer, np.ndarray) and value.ndim and value.dtype.kind in "biufc":
        return Source(0, value.shape[0], 1, lambda k: hooks.Items(value)[k])
    if isinstance(value, lists.TracedList) and not any(isinstance(piece, lists.Earlier) for piece in value.items):
        return Source(0, value.length, 1, value.__getitem__)
    if type(value) in (list, tuple) and len(value) >= tuning.FEWEST_STEPS and lists.is_plain(value):
        return Source(0, len(value), 1, lambda k: hooks.Items(value)[k])
    return None
