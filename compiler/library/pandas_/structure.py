"""What a traced Series and a traced DataFrame hold. Their methods are in a table, which the other modules fill."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self, TypeVar

import numpy as np
import numpy.typing as npt
import pandas as pd

from gradfuse.compiler.errors import BadTypeError, GradfuseError, ShapeError, unhandled
from gradfuse.compiler.ir import Array, context, now
from gradfuse.compiler.tracing import table
from gradfuse.compiler.tracing.define import asarray, fresh, is_traced
from gradfuse.compiler.tracing.flow.staging import Unstageable
from gradfuse.compiler.tracing.python import exposing
from gradfuse.compiler.tracing.tables import Labels
from gradfuse.compiler.tracing.trace import current
from gradfuse.compiler.tracing.tracer import Tracer

F = TypeVar("F", bound=Callable[..., Any])

REMEDY = "Take the values with .to_numpy(), and go on in NumPy."
METHODS: dict[str, Callable[..., Any]] = {}
PROPERTIES: dict[str, Callable[[Any], Any]] = {}
_IDLE = {("axis", 0), ("axis", "index"), ("copy", True), ("copy", False), ("keepdims", False)}


def refusal(what: str) -> GradfuseError:
    return GradfuseError(f"{what} cannot be traced", REMEDY)


class NoAttributeError(GradfuseError, AttributeError):
    """Lets `hasattr` answer."""


def method(*names: str) -> Callable[[F], F]:
    """Register a function as a method of both kinds of table. An option that it does not declare is refused."""

    def register(body: F) -> F:
        declared = inspect.signature(body).parameters
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in declared.values())

        def call(name: str, self: Table, /, *args: Any, inplace: bool = False, **kwargs: Any) -> Any:
            for key in () if takes_all else kwargs.keys() - declared.keys():
                if (value := kwargs.pop(key)) is not None and not (np.isscalar(value) and (key, value) in _IDLE):
                    raise unhandled(f"{self.kind.__name__}.{name}", f"{key}={value!r}")
            result = body(self, *args, **kwargs)
            return self.become(result) if inplace else result

        METHODS.update({name: functools.partial(call, name) for name in names or [body.__name__.strip("_")]})
        return body

    return register


def _operators(ufunc: np.ufunc) -> tuple[Any, Any, Any]:
    def forward(self: Table, other: object) -> Any:
        return table.call(table.OPERATOR, ufunc, self, other)

    def in_place(self: Table, other: object) -> Any:
        result = forward(self, other)
        self.become(result if self.labels.matches(result.labels) else result.reindex(self.index))
        return self

    return forward, lambda self, other: table.call(table.OPERATOR, ufunc, other, self), in_place


def _unary(ufunc: np.ufunc) -> Any:
    return lambda self: table.call(table.OPERATOR, ufunc, self)


class Table(context.Symbolic):
    """No array in one is ever written to, so tables may share them."""

    __array_priority__ = 1000
    __pandas_priority__ = 5000
    kind: Any  # pandas' own class
    ndim: int
    labels: Labels

    def __init__(self, **fields: object) -> None:
        vars(self).update(fields, _since=now())

    @property
    def array(self) -> Array:
        raise NotImplementedError

    def like(self, array: Array) -> Self:
        """Other values under the same labels."""
        raise NotImplementedError

    def rows(self, key: Any, labels: Labels | None = None) -> Self:
        """Some rows, by a slice, positions or a mask."""
        raise NotImplementedError

    def changing(self) -> None:
        if (journal := current().journal) is not None and vars(self)["_since"] < journal.start:
            raise Unstageable(f"it changes a {self.kind.__name__}")

    def become(self, other: Any) -> None:
        self.changing()
        vars(self).update(vars(as_table(other)), _since=vars(self)["_since"])

    def _trace(self) -> Any:
        return current()

    node = property(lambda self: self.array.node)
    values = property(lambda self: fresh(self.array))
    index = property(lambda self: self.labels.read())
    size = property(lambda self: self.shape[0] * (self.shape[1] if self.ndim > 1 else 1))
    empty = property(lambda self: self.size == 0)
    iloc = property(lambda self: PROPERTIES["iloc"](self))

    def __getattr__(self, name: str) -> Any:
        if name in METHODS and hasattr(self.kind, name):
            return functools.partial(METHODS[name], self)
        if name in PROPERTIES:
            return PROPERTIES[name](self)
        if not name.startswith("_") and not hasattr(self.kind, name) and name in self:  # type: ignore[attr-defined]
            return self[name]
        raise NoAttributeError(f"a {self.kind.__name__} of traced values has no .{name}", REMEDY)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("index", "columns"):
            self.become(self.set_axis(value, axis=name))
        elif name == "name" and self.ndim == 1:
            self.become(self.rename(value))
        elif isinstance(self, Frame) and name in self.columns:
            self[name] = value
        else:
            if hasattr(self.kind, name) or name in vars(self):
                raise refusal(f"setting .{name} of a {self.kind.__name__}")
            vars(self)[name] = value

    def __getitem__(self, key: object) -> Any:
        return METHODS["__getitem__"](self, key)

    def __setitem__(self, key: object, value: object) -> None:
        METHODS["__setitem__"](self, key, value)

    def __len__(self) -> int:
        return self.shape[0].__index__()  # type: ignore[no-any-return]

    def __bool__(self) -> bool:
        raise BadTypeError(f"the truth of a {self.kind.__name__} is ambiguous", "Use .any() or .all().")

    def __array__(self, dtype: npt.DTypeLike | None = None, copy: bool | None = None) -> Any:
        return self.array.__array__(dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: object) -> Any:
        return table.call(np.ufunc, ufunc, method, *inputs, **kwargs)

    def __array_function__(self, func: Callable[..., Array], types: Any, args: Any, kwargs: Any) -> Any:
        return table.call(func, *args, **kwargs)

    def __repr__(self) -> str:
        return f"<traced {self.kind.__name__} of shape {self.shape}>"

    def __format__(self, spec: str) -> str:
        return repr(self)

    def copy(self, deep: object = True) -> Self:
        made = object.__new__(type(self))
        vars(made).update(vars(self), _since=now())
        return made

    __copy__ = __deepcopy__ = copy
    __add__, __radd__, __iadd__ = _operators(np.add)
    __sub__, __rsub__, __isub__ = _operators(np.subtract)
    __mul__, __rmul__, __imul__ = _operators(np.multiply)
    __truediv__, __rtruediv__, __itruediv__ = _operators(np.divide)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators(np.floor_divide)
    __mod__, __rmod__, __imod__ = _operators(np.remainder)
    __pow__, __rpow__, __ipow__ = _operators(np.power)
    __and__, __rand__, __iand__ = _operators(np.bitwise_and)
    __or__, __ror__, __ior__ = _operators(np.bitwise_or)
    __xor__, __rxor__, __ixor__ = _operators(np.bitwise_xor)
    __matmul__, __rmatmul__ = _operators(np.matmul)[:2]
    __lt__, __le__ = _operators(np.less)[0], _operators(np.less_equal)[0]
    __gt__, __ge__ = _operators(np.greater)[0], _operators(np.greater_equal)[0]
    __eq__, __ne__ = _operators(np.equal)[0], _operators(np.not_equal)[0]
    __neg__, __pos__ = _unary(np.negative), _unary(np.positive)
    __abs__, __invert__ = _unary(np.absolute), _unary(np.invert)


def _require_shape(array: Array, shape: Sequence[object]) -> None:
    known = (isinstance(a, int) and isinstance(b, int) and a != b for a, b in zip(array.shape, shape))
    if array.ndim != len(shape) or any(known):
        raise ShapeError(f"values of shape {array.shape} do not fit labels of shape {tuple(shape)}", REMEDY)


class Column(Table):
    kind, ndim = pd.Series, 1
    array = property(lambda self: self._array)
    shape = property(lambda self: self._array.shape)
    dtype = dtypes = property(lambda self: self._array.dtype)
    axes = property(lambda self: [self.index])

    def __init__(self, array: Array, labels: Labels, name: object = None) -> None:
        super().__init__(_array=array, labels=labels, name=name)

    def like(self, array: Array) -> Column:
        _require_shape(array, self.shape)
        return Column(fresh(asarray(array)), self.labels, self.name)

    def rows(self, key: Any, labels: Labels | None = None) -> Column:
        return Column(fresh(self.array[key]), labels or Labels(parent=self.labels, key=key), self.name)

    def __iter__(self) -> Iterator[Any]:
        yield from self.array.tolist()

    def __contains__(self, label: Any) -> bool:
        return label in self.index


class Frame(Table):
    """Each part is a traced vector, one of pandas' own arrays, or a function that gives either when it is needed."""

    kind, ndim = pd.DataFrame, 2
    columns = property(lambda self: self._columns)
    shape = property(lambda self: (self._length, len(self.columns)))
    dtypes = property(lambda self: pd.Series([_dtype(part) for part in self.parts], self.columns, object))
    parts = property(lambda self: list(map(self.part, range(len(self.columns)))))
    axes = property(lambda self: [self.index, self.columns])

    def __init__(self, parts: Sequence[Any] | Array, labels: Labels, columns: Any, length: Any = None) -> None:
        block = parts if isinstance(parts, Tracer) else None
        if block is not None:
            parts, length = [functools.partial(_column_of, block, j) for j in range(len(columns))], block.shape[0]
        length = len(labels.read()) if length is None else length
        super().__init__(_parts=list(parts), _block=block, labels=labels, _columns=columns, _length=length)

    def part(self, position: int) -> Any:
        part = self._parts[position]
        return part() if callable(part) else part

    def series(self, position: int) -> Any:
        part, name = self.part(position), self.columns[position]
        return Column(part, self.labels, name) if isinstance(part, Tracer) else pd.Series(part, self.index, name=name)

    @property
    def is_numeric(self) -> bool:
        return self._block is not None or all(map(is_numeric, self.parts))

    @property
    def array(self) -> Array:
        if self._block is not None:
            return self._block
        parts = [numbers(part, name) for part, name in zip(self.parts, self.columns)]
        return asarray(np.stack(parts, axis=1) if parts else np.zeros(self.shape))

    def like(self, array: Array) -> Frame:
        _require_shape(array, self.shape)
        return Frame(fresh(asarray(array)), self.labels, self.columns)

    def chosen(self, positions: Sequence[int], columns: Any = None) -> Frame:
        """Some columns."""
        columns = self.columns[list(positions)] if columns is None else columns
        if self._block is not None:
            whole = list(positions) == list(range(len(self.columns)))
            return Frame(self._block if whole else self._block[:, np.array(positions, int)], self.labels, columns)
        return Frame([self._parts[j] for j in positions], self.labels, columns, self._length)

    def with_part(self, name: object, part: Any) -> Frame:
        """With a column replaced, or added at the end."""
        places = pd.DataFrame([range(len(self.columns))], columns=self.columns)
        places[name] = -1
        parts = [part if j < 0 else self._parts[j] for j in places.iloc[0]]
        return Frame(parts, self.labels, places.columns, self._length)

    def rows(self, key: Any, labels: Labels | None = None) -> Frame:
        labels = labels or Labels(parent=self.labels, key=key)
        if self._block is not None:
            return Frame(fresh(self._block[key]), labels, self.columns)

        def taken(position: int) -> Any:
            part = self.part(position)
            if isinstance(part, Tracer) or (is_traced(key) and is_numeric(part)):
                return asarray(numbers(part))[key]
            return part[np.asarray(key) if is_traced(key) else key]

        length = (asarray(np.empty(len(self))) if is_traced(key) else np.empty(len(self)))[key].shape[0]
        return Frame([functools.partial(taken, j) for j in range(len(self.columns))], labels, self.columns, length)

    def __iter__(self) -> Iterator[Any]:
        yield from self.columns

    def __contains__(self, label: Any) -> bool:
        return label in self.columns

    def __delitem__(self, name: object) -> None:
        self.become(self.drop(columns=name))


def _column_of(block: Array, position: int) -> Array:
    return fresh(block[:, position])


def _dtype(part: Any) -> Any:
    return (
        part.dtype.numpy_dtype
        if isinstance(part, pd.arrays.NumpyExtensionArray) and part.dtype != "str"
        else part.dtype
    )


def is_numeric(part: Any) -> bool:
    return part.dtype.kind in "biufc" or (part.dtype.kind == "O" and len(part) > 0 and is_traced(part[0]))


def numbers(part: Any, name: object = None) -> Array:
    """A column's values as an array, plain or traced."""
    if isinstance(part, Tracer):
        return part
    if not is_numeric(part):
        what = "a column" if name is None else f"the column {name!r}"
        raise GradfuseError(f"{what} holds {part.dtype}, and not numbers", "Select the numeric columns first.")
    if part.dtype.kind == "O":
        return asarray(list(part))
    return part.to_numpy(float, na_value=np.nan) if part.dtype.kind != "c" and part.isna().any() else np.asarray(part)


def as_table(value: Any) -> Any:
    """A Series or a DataFrame as a traced one."""
    if isinstance(value := exposing.replacement(value), Table):
        return value
    if isinstance(value, pd.Series):
        return Column(asarray(numbers(value.array, value.name)), Labels(value.index), value.name)
    return Frame([part.array for _, part in value.copy().items()], Labels(value.index), value.columns)


def decided(array: Array) -> Any:
    """The value of a traced array that holds no floats. Each call then checks that it is the same."""
    return np.array(current().decide(asarray(array).node))


def gaps_of(x: Array, gaps: Array = None) -> Array | None:
    """Where the missing values are. None if the example has none, which each call then checks."""
    if x.dtype.kind not in "fc":
        return None
    gaps = np.isnan(x) if gaps is None else gaps
    anywhere = gaps.any()
    return None if current().has_example(anywhere.node) and not decided(anywhere) else gaps


def as_axis(self: Table, axis: object) -> int:
    found = {None: 0, 0: 0, "index": 0, "rows": 0, 1: 1, "columns": 1}.get(axis, 2)  # type: ignore[call-overload]
    if found >= self.ndim:
        raise ShapeError(f"a {self.kind.__name__} has no axis {axis!r}", "Check the axis.")
    return found  # type: ignore[no-any-return]
