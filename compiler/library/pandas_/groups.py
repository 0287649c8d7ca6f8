"""`groupby`, `resample` and `pivot_table`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd

from gradfuse.compiler.errors import unhandled
from gradfuse.compiler.ir import Array, context
from gradfuse.compiler.library.pandas_.elements import RUNNING
from gradfuse.compiler.library.pandas_.moving import Codes, as_key, moved, with_keys
from gradfuse.compiler.library.pandas_.ranges import Groups
from gradfuse.compiler.library.pandas_.statistics import REDUCTIONS
from gradfuse.compiler.library.pandas_.structure import (
    REMEDY,
    Column,
    Frame,
    NoAttributeError,
    Table,
    as_table,
    gaps_of,
    is_numeric,
    method,
    refusal,
)
from gradfuse.compiler.tracing import signatures
from gradfuse.compiler.tracing.define import asarray, inexact
from gradfuse.compiler.tracing.python import hooks
from gradfuse.compiler.tracing.tables import Labels
from gradfuse.compiler.tracing.trace import current
from gradfuse.compiler.tracing.tracer import Tracer

_PLACE = "gradfuse place"
_MOVERS = frozenset("asfreq cumcount get_group head nearest ngroup nth shift size tail".split())
_OVER_GAPS = frozenset("bfill count ffill first last".split())
_IDLE = frozenset({"numeric_only", "engine", "engine_kwargs"})
WINDOWS: dict[str, Callable[..., Any]] = {}


class Deferring(context.Symbolic):
    """What `groupby` or `rolling` gives. `make` makes pandas' own from a plain table, and `chosen` is a subscript."""

    _is_traced = False  # an option is, so pandas can compute no column

    def __init__(self, table: Table, make: Callable[[Any], Any], chosen: Any = None) -> None:
        self._table, self._make, self._chosen = table, make, chosen

    def _trace(self) -> Any:
        return current()

    def __getitem__(self, key: Any) -> Any:
        made = object.__new__(type(self))
        vars(made).update(vars(self), _chosen=key)
        return made

    def __getattr__(self, name: str) -> Any:
        if isinstance(self._table, Frame) and name in self._table.columns:
            return self[name]
        raise NoAttributeError(f"{type(self).__name__.lower()} traced values have no .{name}", REMEDY)

    def real(self, plain: Any) -> Any:
        return self._make(plain) if self._chosen is None else self._make(plain)[self._chosen]

    def over(self, places: Any, make: Callable[[Any], Any] | None = None) -> Any:
        """pandas' own object, with these numbers for its only column."""
        plain, make = Codes().encoded(self._table), make or self._make
        if plain.ndim == 1:
            return make(pd.Series(places, plain.index))
        return make(plain.assign(**{_PLACE: places}))[_PLACE]

    def moved(self, name: str, /, *args: Any, gaps: bool = False, **kwargs: Any) -> Any:
        """A method that computes nothing itself, though it may call a function of the user's."""
        codes = Codes(gaps)
        given = [codes.calling(x) if callable(x) else codes.encoded(x) for x in args]
        return codes.decoded(getattr(self.real(codes.encoded(self._table)), name)(*given, **codes.encoded(kwargs)))

    def options(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """A method's arguments by name, less those that concern only the plain columns."""
        declared = signatures.parameters(getattr(self.real(Codes().encoded(self._table)), name))
        named = dict(zip(declared, args)) | kwargs
        return {key: value for key, value in named.items() if key not in _IDLE and (key, value) != ("skipna", True)}

    def computed(self, compute: Callable[[Array], Array], name: str, /, *args: Any, **kwargs: Any) -> Any:
        """A method's result. pandas gives its labels and its plain columns, and `compute` the others, from a matrix."""
        codes = Codes()
        result = getattr(self.real(codes.encoded(self._table)), name)(*args, **kwargs)
        source = self._table if self._chosen is None else self._table[self._chosen]
        if not isinstance(source, Table) and not self._is_traced:
            return result
        source = as_table(source)
        if result.ndim == 1:
            return Column(compute(inexact(source.array)[:, None])[:, 0], Labels(result.index), result.name)
        source = as_table(source.to_frame()) if source.ndim == 1 else source
        traced = [j for j, part in enumerate(source.parts) if self._computes(part) and source.columns[j] in result]
        found, names = (
            asarray(compute(inexact(source.chosen(traced).array))) if traced else None,
            source.columns[traced],
        )
        if names.equals(result.columns):
            return Frame(found, Labels(result.index), result.columns)
        frame = as_table(result)
        for position, label in enumerate(names):
            frame = frame.with_part(label, found[:, position])  # type: ignore[index]
        return frame

    def _computes(self, part: Any) -> bool:
        return isinstance(part, Tracer) or (self._is_traced and is_numeric(part))

    def aggregate(self, func: Any = None, /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(func, str):
            return getattr(self, func)(*args, **kwargs)
        if callable(func):
            return self.moved("aggregate", func, *args, **kwargs)
        return self._several(func, kwargs)

    agg = aggregate

    def _several(self, func: Any, named: dict[str, Any]) -> Any:
        """Functions in a list, in a dict by column, or by the names of their results."""
        is_series = self._table.ndim == 1 or not (self._chosen is None or isinstance(self._chosen, list))
        if func is None:
            pairs = [(None, how) if is_series else tuple(how) for how in named.values()]
            labels = pd.Index(list(named))
        else:
            columns = [None] if is_series else self._chosen or self._table.columns.difference(self._keys(), sort=False)
            wanted = func if isinstance(func, dict) else dict.fromkeys(columns, func)
            pairs = [(c, how) for c, hows in wanted.items() for how in (hows if isinstance(hows, list) else [hows])]
            names = [(column, getattr(how, "__name__", how)) for column, how in pairs]
            is_nested = not is_series and any(isinstance(hows, list) for hows in wanted.values())
            labels = pd.Index(names if is_nested else [name[is_series] for name in names])
        indexed = self._indexed()
        parts = [(indexed if column is None else indexed[column]).aggregate(how) for column, how in pairs]
        joined = moved(lambda parts: pd.concat(parts, axis=1).set_axis(labels, axis=1), parts)
        return joined if indexed is self else joined.reset_index()

    def _keys(self) -> list[Any]:
        return []

    def _indexed(self) -> Any:
        return self


class Grouped(Deferring):
    def __init__(self, table: Table, name: str, by: Any, options: dict[str, Any], chosen: Any = None) -> None:
        self._name, self._by, self._options = name, as_key(by), options
        super().__init__(
            with_keys(table, by, options.get("on")), lambda plain: getattr(plain, name)(self._by, **options), chosen
        )

    def _keys(self) -> list[Any]:
        return [key for key in (self._by if isinstance(self._by, list) else [self._by]) if isinstance(key, str)]

    def _indexed(self) -> Grouped:
        if self._options.get("as_index", True):
            return self
        return Grouped(self._table, self._name, self._by, self._options | {"as_index": True}, self._chosen)

    @functools.cached_property
    def members(self) -> Groups:
        """A group is known by its first row."""
        length = len(self._table)
        places = self._indexed().over(np.arange(length))
        firsts, mine = (np.nan_to_num(x.to_numpy(float), nan=length) for x in (places.min(), places.transform("min")))
        codes = np.full(length + 1, -1)
        codes[firsts.astype(int)], codes[length] = np.arange(len(firsts)), -1
        return Groups(codes[mine.astype(int)], len(firsts))

    def __iter__(self) -> Iterator[Any]:
        return self.moved("__iter__")  # type: ignore[no-any-return]

    def __len__(self) -> int:
        return len(self.members.start)

    def __getattr__(self, name: str) -> Any:
        if name in _MOVERS or name in _OVER_GAPS or name == "apply":
            return functools.partial(self.moved, name, gaps=name in _OVER_GAPS)
        if name in ("groups", "indices", "ngroups"):
            return getattr(self.real(Codes().encoded(self._table)), name)
        if name in REDUCTIONS and name not in ("any", "all"):
            return lambda *args, **kwargs: self.computed(self._reducing(name, args, kwargs), name, *args, **kwargs)
        if name in RUNNING:
            return lambda: self.computed(functools.partial(self._running, *RUNNING[name]), name)
        return functools.partial(WINDOWS[name], self) if name in WINDOWS else super().__getattr__(name)

    def _reducing(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[Array], Array]:
        options = self.options(name, args, kwargs)
        if "skipna" in options or np.ndim(options.get("q", 0.5)):
            raise unhandled(f"groupby.{name}", "skipna=False, or several quantiles")
        return lambda x: self.members.reduced(name, x, gaps_of(x), **options)

    def _running(self, ufunc: np.ufunc, neutral: float, x: Array) -> Array:
        gaps = np.isnan(x)
        found = self.members.so_far().joined(np.where(gaps, neutral, x), ufunc, neutral)
        return self.members.blanked(np.where(gaps, np.nan, found))

    def transform(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        if callable(func) or func in ("first", "last", "count", "size"):
            return self.moved("transform", func, *args, gaps=not callable(func), **kwargs)
        if func not in REDUCTIONS:
            return getattr(self, func)(*args, **kwargs)
        reduce = self._reducing(func, args, kwargs)
        return self.computed(lambda x: self.members.spread(reduce(x)), "transform", func, *args, **kwargs)

    def _against_earlier(self, combine: Callable[[Array, Array], Array], name: str, periods: int) -> Any:
        earlier = self.over(np.arange(len(self._table))).shift(periods).to_numpy()
        places, lacking = np.nan_to_num(earlier).astype(int), np.isnan(earlier)[:, None]
        return self.computed(lambda x: np.where(lacking, np.nan, combine(x, x[places])), name, periods)

    def diff(self, periods: int = 1) -> Any:
        return self._against_earlier(np.subtract, "diff", periods)

    def pct_change(self, periods: int = 1) -> Any:
        return self._against_earlier(lambda now, then: now / then - 1, "pct_change", periods)

    def interpolate(self, *args: Any, **kwargs: Any) -> Any:
        wanted = self.moved("asfreq").index
        return self._table.reindex(self._table.index.union(wanted)).interpolate(*args, **kwargs).reindex(wanted)

    def pipe(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return hooks.route(function)(self, *args, **kwargs)


method("groupby")(lambda self, by=None, **options: Grouped(self, "groupby", by, options))
method("resample")(lambda self, rule, **options: Grouped(self, "resample", rule, options))


@method()
def pivot_table(
    self: Frame, values: Any = None, index: Any = None, columns: Any = None, aggfunc: Any = "mean", **options: Any
) -> Any:
    if options.get("margins") or isinstance(aggfunc, list):
        raise refusal("a pivot table with margins, or with a list of functions,")
    keys = [
        key for side in (index, columns) if side is not None for key in (side if isinstance(side, list) else [side])
    ]
    grouped = Grouped(self, "groupby", keys, {})
    cells = (grouped if values is None else grouped[values]).aggregate(aggfunc).reset_index()
    return moved(pd.pivot_table, cells, values, index, columns, "first", gaps=True, **options)
