"""`sorted` and the `statistics` module, which would otherwise compare traced numbers in Python or turn them exact."""

from __future__ import annotations

import statistics
from collections.abc import Callable
from typing import Any

import numpy as np

from gradfuse.compiler.errors import unhandled
from gradfuse.compiler.ir import Array
from gradfuse.compiler.library.python import python_number
from gradfuse.compiler.ops.order import ARGSORT
from gradfuse.compiler.tracing import kinds, table
from gradfuse.compiler.tracing.define import asarray, inexact, is_traced, operand
from gradfuse.compiler.tracing.python import hooks
from gradfuse.compiler.tracing.trace import current
from gradfuse.compiler.tracing.tracer import Tracer


def _items(data: Any) -> Any:
    """A traced vector as it is; anything else run through."""
    return data if isinstance(data, Tracer) and data.ndim == 1 else [hooks.latest(item) for item in data]


def _are_numbers(items: Any) -> bool:
    """Whether the items are real scalars, some traced, that one array can hold without changing a dtype."""
    if isinstance(items, Tracer):
        return items.dtype.kind != "c"
    if not is_traced(items) or not all(isinstance(item, Tracer | int | float | np.number) for item in items):
        return False
    arrays = [operand(item) for item in items]
    if any(a.ndim or a.dtype.kind == "c" for a in arrays):
        return False
    return len({a.dtype for a in arrays}) < 2 or len({a.dtype for a in arrays if not a.weak}) < 2


def _vector(items: Any) -> tuple[Array, kinds.Flag]:
    """The items as one array, and whether they were all Python numbers."""
    if isinstance(items, Tracer):
        return items, False
    arrays = [operand(item) for item in items]
    return asarray(arrays, np.result_type(*arrays)), kinds.every([a.weak for a in arrays])


def _sorted(iterable: Any, /, *, key: object = None, reverse: bool = False) -> list[Any]:
    items = _items(iterable)
    keys = items if key is None else list(map(table.call(table.ROUTE, key), items))
    if not (_are_numbers(items) and _are_numbers(keys)):
        return [items[i] for i in sorted(range(len(items)), key=keys.__getitem__, reverse=reverse)]
    (values, weak), step = _vector(items), -1 if reverse else 1
    # Reversed before and after, so that ties keep their order.
    ordered = values[::step][ARGSORT(_vector(keys)[0][::step], kind="stable")][::step]
    return [current().wrap(value.node, weak) for value in ordered]


table.register(sorted, _sorted)
table.EAGER.add(id(sorted))


def _statistic(
    function: Callable[..., Array], form: Callable[..., Array], least: int = 1, python: bool = False
) -> None:
    """`python` marks a function that gives a Python float whatever it is given."""

    def handler(data: Any, *args: Any, **kwargs: object) -> Any:
        items = _items(data)
        if not is_traced((items, args, tuple(kwargs.values()))) or (isinstance(items, list) and not items):
            return function(items, *args, **kwargs)
        values, weak = _vector(items)
        if values.ndim != 1 or values.dtype.kind == "c":
            raise unhandled(f"statistics.{function.__name__}", "anything but real scalars")
        if values.dtype.kind != "f" and not (weak or python or function.__name__.startswith("median")):
            raise unhandled(f"statistics.{function.__name__}", "NumPy integers, whose result it would round")
        if isinstance(values.size, int) and values.size < least:
            raise statistics.StatisticsError(f"{function.__name__} needs {least} or more values")
        result = form(values, *args, **kwargs)
        return python_number(result) if python or weak is True else current().wrap(result.node, weak)

    table.register(function, handler)
    table.EAGER.add(id(function))


def _variance(values: Array, centre: Any, ddof: int, spread: Any = np.var) -> Array:
    return spread(inexact(values), ddof=ddof, mean=centre)


def _fmean(values: Array, weights: Any = None) -> Array:
    return np.average(asarray(values, float), weights=None if weights is None else asarray(_items(weights)))


_statistic(statistics.mean, np.mean)
_statistic(statistics.fmean, _fmean, python=True)
_statistic(statistics.geometric_mean, lambda values: np.exp(np.log(asarray(values, float)).mean()), python=True)
_statistic(statistics.median, np.median)
_statistic(statistics.median_low, lambda values: np.quantile(values, 0.5, method="lower"))
_statistic(statistics.median_high, lambda values: np.quantile(values, 0.5, method="higher"))
_statistic(statistics.variance, lambda values, xbar=None: _variance(values, xbar, 1), least=2)
_statistic(statistics.pvariance, lambda values, mu=None: _variance(values, mu, 0))
_statistic(statistics.stdev, lambda values, xbar=None: _variance(values, xbar, 1, np.std), least=2, python=True)
_statistic(statistics.pstdev, lambda values, mu=None: _variance(values, mu, 0, np.std), python=True)
