"""Table-like arguments: data that is frozen into the signature, and what a result owes to a column's index.

pandas is never imported: its objects are known by their attributes. The kernels here are copied into modules.
"""

from __future__ import annotations

import hashlib
from typing import Any, NamedTuple

import numpy as np

from gradfuse.compiler.errors import GradfuseError
from gradfuse.compiler.ir import context
from gradfuse.compiler.ops.basic import PathError

_UNLABELLED = frozenset({np.ndarray, np.ufunc, np.float64, float, int, str, tuple, type(None)})  # quicker to tell


def is_labelled(value: Any) -> bool:
    """Whether this is a Series, a DataFrame or a traced column."""
    return type(value) not in _UNLABELLED and hasattr(type(value), "iloc")


def is_frame(value: Any) -> bool:
    return is_labelled(value) and hasattr(type(value), "columns")


def is_frozen(value: Any) -> bool:
    """Whether this is a table, or an array or column of something other than numbers."""
    if is_frame(value):
        return not isinstance(value, context.Symbolic)
    if not isinstance(value, np.ndarray) and not type(value).__module__.startswith("pandas"):
        return False
    dtype = getattr(value, "dtype", None) if hasattr(type(value), "__array__") else None
    return dtype is not None and not (isinstance(dtype, np.dtype) and dtype.kind in "biufc")


def digest(value: Any, strict: bool = True) -> str:
    """Unless `strict`, an object of an unknown class is known by its repr."""
    found, stack = hashlib.sha256(), [value]
    while stack:
        item = stack.pop()
        kind = type(item)
        found.update(f"<{kind.__name__}>".encode())
        if isinstance(item, list | tuple):
            found.update(str(len(item)).encode())
            stack += item
        elif isinstance(item, np.ndarray):
            found.update(f"{item.dtype}{item.shape}".encode())
            if item.dtype.names:
                stack += [item[name] for name in item.dtype.names]
            elif item.dtype.hasobject:
                stack += item.ravel().tolist()
            else:
                found.update(item.tobytes())
            stack += [np.ma.getmaskarray(item)] if isinstance(item, np.ma.MaskedArray) else []
        elif hasattr(kind, "iloc") and hasattr(kind, "columns"):
            stack += [item.index, item.columns, repr(item.attrs), *[part.array for _, part in item.items()]]
        elif hasattr(kind, "to_numpy") and hasattr(kind, "__len__"):
            plain = isinstance(item.dtype, np.dtype) or kind.__name__ == "NumpyExtensionArray"
            stack += [str(item.dtype), np.asarray(item, None if plain else object), str(getattr(item, "freq", ""))]
            if hasattr(kind, "iloc"):
                stack += [item.index, item.name]
            elif hasattr(kind, "names"):
                stack += list(item.names)
            stack += [getattr(item.dtype, "categories", None), getattr(item.dtype, "ordered", None)]
        elif (
            not strict
            or isinstance(item, str | bytes | int | float | complex | np.generic | None)
            or (kind.__module__.partition(".")[0] in ("pandas", "datetime", "decimal", "fractions"))
        ):
            found.update(repr(item).encode())
        else:
            raise PathError(f"a table or array holds a {kind.__name__}, whose contents cannot be compared")
    return found.hexdigest()[:32]


def outline(value: Any) -> tuple[list[Any], list[Any]]:
    """A table as things that never change and arrays, which can all be compared without a look at any string."""
    parts = [part.array for _, part in value.items()] if hasattr(type(value), "columns") else [value.array]
    names = value.attrs, value.ndim > 1 or value.name, [list(axis.names) for axis in value.axes]
    fixed, arrays = [type(value), *value.axes, repr(names)], []
    for part in parts:
        fixed.append(part.dtype)
        if hasattr(part, "codes") or getattr(part.dtype, "storage", "") == "pyarrow":
            fixed.append(part.categories if hasattr(part, "codes") else part.__arrow_array__())
            arrays += [part.codes] if hasattr(part, "codes") else []
        else:
            arrays.append(np.asarray(getattr(part, "asi8", part)))
    return fixed, arrays


def unchanged(now: tuple[list[Any], list[Any]], then: tuple[list[Any], list[Any]]) -> bool:
    """An array of objects is compared by their addresses."""

    def same(a: Any, b: Any) -> bool:
        if a is b or type(a) is not type(b):
            return a is b
        return a.is_(b) if hasattr(a, "is_") else not hasattr(a, "chunks") and bool(a == b)

    def alike(a: Any, b: Any) -> bool:
        if a.dtype.hasobject or a.itemsize != 8:
            return a.dtype == b.dtype and a.tobytes() == b.tobytes()  # type: ignore[no-any-return]
        return a.dtype == b.dtype and np.array_equal(a.view(np.int64), b.view(np.int64))

    (fixed, arrays), (fixed_then, arrays_then) = now, then
    return len(fixed) == len(fixed_then) and all(map(same, fixed, fixed_then)) and all(map(alike, arrays, arrays_then))


def kept_outline(value: Any) -> tuple[list[Any], list[Any]]:
    """One that no table matches, if a cell could change without being replaced."""
    fixed, arrays = outline(value)
    kinds = {kind for array in arrays if array.dtype.hasobject for kind in set(map(type, array))}
    return [] if any(kind.__hash__ is None for kind in kinds) else fixed, [array.copy() for array in arrays]


def frozen(value: Any, name: str, expected: str, passed: dict[str, Any]) -> None:
    """`passed` has the outline of the last table that did."""
    is_table = hasattr(type(value), "iloc")
    if is_table and passed and unchanged(outline(value), passed[name]):
        return
    if digest(value) != expected:
        raise PathError(
            f"the contents of {name} are compiled in, and this call's are different; "
            "compile for them, or pass the numeric columns as arguments of their own"
        )
    passed.update({name: kept_outline(value)} if is_table else {})


class Sighting:
    """A captured table as it was."""

    def __init__(self, value: Any) -> None:
        self._outline, self._digest = kept_outline(value), digest(value, strict=False)

    def matches(self, value: Any) -> bool:
        if not unchanged(outline(value), self._outline):
            if digest(value, strict=False) != self._digest:
                return False
            self._outline = kept_outline(value)
        return True


def column(value: Any, name: str, needed: bool, index: str | None, group: str, seen: Any) -> Any:
    if not hasattr(value, "iloc"):
        if needed or (isinstance(value, np.ndarray) and (value != value).any()):
            raise PathError(f"{name} must be a pandas Series, since the result could differ for an array")
    elif index is not None and digest(value.index) != index:
        raise PathError(f"the result depends on the index of {name}, which is not the one that was compiled for")
    elif not seen.setdefault(group, value.index).equals(value.index):
        raise PathError(f"{name} must have the same index as the columns that it is combined with")
    return np.asarray(value) if hasattr(value, "iloc") else value


class Frozen:
    """A table in the signature, known by its contents when it was passed."""

    def __init__(self, value: Any) -> None:
        self.value = value
        try:
            self.digest = digest(value)
        except PathError as error:
            raise GradfuseError(str(error), "Keep numbers, strings and dates in it, or use a list.") from None

    def __hash__(self) -> int:
        return hash(self.digest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Frozen) and self.digest == other.digest


class Reliance(NamedTuple):
    """What a call must check about a Series argument: the parameters of `column`."""

    needed: bool
    labels: str | None
    group: str


class Labels:
    """A traced column's index: an argument's, a fixed one, or the rows `key` of another. It notes what it is asked."""

    def __init__(self, index: Any = None, path: str = "", parent: Labels | None = None, key: object = None) -> None:
        self._index, self._path, self._parent, self._key = index, path, parent, key
        self._peers, self._needed, self._read = [self], False, not path

    def need_series(self) -> None:
        """The result would differ if an array were passed."""
        for peer in self._peers:
            peer._needed = True
        if self._parent is not None:
            self._parent.need_series()

    def read(self) -> Any:
        if self._parent is not None:
            return self._parent.read()[self._key if isinstance(self._key, slice) else np.asarray(self._key)]
        self._needed = self._read = True
        return self._index

    def _same_rows(self, other: Labels) -> bool:
        a, b = self._key, other._key
        if isinstance(a, slice) or isinstance(b, slice):
            return type(a) is type(b) and bool(a == b)
        return hasattr(a, "node") and a.node is getattr(b, "node", None)

    def matches(self, other: Labels) -> bool:
        if self._peers is other._peers:
            return True
        if self._parent is not None and other._parent is not None and self._same_rows(other):
            return self._parent.matches(other._parent) or bool(self.read().equals(other.read()))
        if self._parent is not None or other._parent is not None:
            return bool(self.read().equals(other.read()))
        if not self._index.equals(other._index):
            return False
        if self._path and other._path:
            peers = self._peers + other._peers
            for peer in peers:
                peer._peers = peers
        else:
            self._read = other._read = True
        return True

    def reliance(self) -> Reliance:
        fixed = any(peer._read for peer in self._peers)
        return Reliance(self._needed, digest(self._index) if fixed else None, self._peers[0]._path)
