"""Ordinary objects as parameters: the float arrays that one holds, and a copy of it that holds others.

All else that it holds is a setting. These are kernels, of which generated modules get copies.
"""

from __future__ import annotations

import collections
import copy
import enum
import functools
import sys
import types
from collections.abc import Callable
from typing import Any

import numpy as np


def _home_of(cls: type) -> str | None:
    """The installed package that an ordinary class is from, or "" for the user's. None for any other class."""
    package = cls.__module__.partition(".")[0]
    if cls is types.SimpleNamespace:
        return ""
    if package in sys.stdlib_module_names or package in "gradfuse numpy scipy pandas sympy torch jax jaxlib".split():
        return None
    if any(base.__module__ in ("builtins", "numpy") or base is enum.Enum for base in cls.__mro__[:-1]):
        return None
    return package if "-packages" in (getattr(sys.modules.get(cls.__module__), "__file__", None) or "") else ""


home_of: Callable[[type], str | None] = functools.lru_cache(maxsize=1024)(_home_of)


def parts_of(holder: Any) -> dict[Any, Any]:
    if isinstance(holder, dict):
        return holder
    if isinstance(holder, list | tuple):  # a history of losses may be long
        return {} if {*map(type, holder)} <= {int, float, str, np.float64, np.float32} else dict(enumerate(holder))
    slots = (item for cls in type(holder).__mro__ if "__slots__" in vars(cls) for item in vars(cls).items())
    names = (name for name, slot in slots if isinstance(slot, types.MemberDescriptorType) and hasattr(holder, name))
    return {name: getattr(holder, name) for name in names} | getattr(holder, "__dict__", {})


def holdings(root: Any) -> tuple[dict[str, Any], dict[int, tuple[str, Any]]]:
    """An object's parameters by their paths; and by id, the path of all that leads to one, and that thing."""
    homes, found, seen, stack, links = ("", home_of(type(root))), {}, {}, [("", root, 0)], []
    parents = collections.defaultdict(list)
    while stack:
        path, item, parent = stack.pop()
        kind = type(item)
        if (kind is np.ndarray and item.dtype.kind in "fc") or hasattr(kind, "_trace"):
            found[path[1:]] = item
        elif isinstance(item, types.MethodType | types.FunctionType):
            links.append((path, item))
        elif not isinstance(item, dict | list | tuple) and home_of(kind) not in homes:
            continue
        elif id(item) not in seen:
            seen[id(item)] = path, item
            form = "{}[{!r}]" if isinstance(item, dict | list | tuple) else "{}.{}"
            stack += [(form.format(path, key), part, id(item)) for key, part in reversed(parts_of(item).items())]
        parents[id(item)].append(parent)
    for path, link in links:  # a method or a closure must see the copy too
        seen[id(link)] = path, link
        for target in referents(link):
            parents[id(target)].append(id(link))
    leading, waiting = {}, [parent for item in found.values() for parent in parents[id(item)]]
    while waiting:
        if (key := waiting.pop()) in seen and key not in leading:
            leading[key] = seen[key]
            waiting += parents[key]
    return found, leading


def referents(link: Any) -> list[Any]:
    if isinstance(link, types.MethodType):
        return [link.__self__]
    return [cell.cell_contents if cell != types.CellType() else None for cell in link.__closure__ or ()]


def with_parameters(root: Any, arrays: dict[str, Any], as_gradient: bool = False) -> Any:
    """A gradient has None for each float that is a setting, so that none is taken for a slope."""
    found, leading = holdings(root)
    # A scalar would be a setting from now on.
    made = {id(old): np.asarray(x) if isinstance(x := arrays[path], np.generic) else x for path, old in found.items()}

    def new(item: Any) -> Any:
        if id(item) in made:
            return made[id(item)]
        if id(item) not in leading:
            return None if as_gradient and isinstance(item, float | np.floating) else item
        if isinstance(item, types.MethodType):
            return types.MethodType(item.__func__, new(item.__self__))
        if isinstance(item, types.FunctionType):
            cells = [types.CellType() for _ in item.__closure__ or ()]
            function = types.FunctionType(item.__code__, item.__globals__, None, item.__defaults__, tuple(cells))
            made[id(item)], function.__kwdefaults__ = function, item.__kwdefaults__
            for cell, target in zip(cells, referents(item)):
                cell.cell_contents = new(target)
            return made[id(item)]
        if isinstance(item, tuple):
            return tuple.__new__(type(item), map(new, item))
        is_copied = isinstance(item, dict | list | types.SimpleNamespace)
        holder = made[id(item)] = copy.copy(item) if is_copied else object.__new__(type(item))
        for key, part in parts_of(item).items():
            if isinstance(holder, dict | list):
                holder[key] = new(part)
            elif key in getattr(item, "__dict__", ()):
                vars(holder)[key] = new(part)
            else:
                object.__setattr__(holder, key, new(part))
        return holder

    return new(root)


def parameters(value: Any) -> dict[str, Any]:
    return {} if home_of(type(value)) is None else holdings(value)[0]


def settings(value: Any) -> dict[tuple[str, Any], Any]:
    """What an object holds beside its parameters, and beside what leads to them."""
    found, leading = holdings(value)
    taken = {*leading, *map(id, found.values())}
    holders = ((path, holder) for path, holder in leading.values() if not isinstance(holder, types.FunctionType))
    return {(path, key): x for path, holder in holders for key, x in parts_of(holder).items() if id(x) not in taken}
