"""Nested arguments and results: tuples, lists, dicts, namedtuples, dataclasses and other objects around arrays."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gradfuse.compiler.errors import BadTypeError, GradfuseError
from gradfuse.compiler.ir import Type, context
from gradfuse.compiler.ir.sizes import Shape, Size
from gradfuse.compiler.ops import draws, syntax
from gradfuse.compiler.tracing import objects, tables
from gradfuse.compiler.tracing.captured.generators import is_followed
from gradfuse.compiler.tracing.patterns import Entries

Nested: TypeAlias = Any  # an argument or a result: leaves and other objects, in containers

Opens: TypeAlias = type | None  # an ordinary object is a container if one of its parameters is of this class
Route: TypeAlias = tuple[tuple[str, Any], ...]  # the kind of each container on the way to an item, and the key in it

ALL: Opens = object
TRACED: Opens = context.Symbolic
MAX_DEPTH = 64


@dataclasses.dataclass(frozen=True)
class Spec:
    """The shape and dtype of an argument, standing in for an example."""

    shape: Shape
    dtype: np.dtype[Any]
    kind: type = dataclasses.field(default=np.generic, repr=False)  # of a scalar, as `kinds.kind_of` gives it


def spec(shape: int | str | Iterable[int | str], dtype: Any = "float64") -> Spec:
    """Stand in for an example argument. A size that is a name, as in `("n", 784)`, can be anything in a call."""
    remedy = 'Write, for example, gf.spec(("n", 784), "float32").'
    sizes = tuple(shape) if isinstance(shape, Iterable) and not isinstance(shape, str) else (shape,)
    for size in sizes:
        named = isinstance(size, str) and size.isprintable() and size != ""
        if not named and (isinstance(size, bool) or not isinstance(size, int | np.integer) or size < 0):
            raise BadTypeError(f"a size must be a name or a whole number that is not negative, not {size!r}", remedy)
    try:
        resolved = np.dtype(dtype)
    except TypeError:
        raise BadTypeError(f"{dtype!r} is not a dtype", remedy) from None
    return Spec(tuple(Size(size) if isinstance(size, str) else int(size) for size in sizes), resolved)


def is_leaf(value: Any) -> bool:
    """Whether a value is a run-time input, rather than a container or a part of the signature."""
    if tables.is_frozen(value):
        return False
    if isinstance(value, np.ndarray | float | complex | np.number | np.bool_ | Spec | context.Symbolic):
        return True
    return hasattr(type(value), "to_numpy") and hasattr(type(value), "__array__")  # a pandas column, say


class Static:
    """A value that is part of the signature. Equal only to one of the same type, so 1 is not True."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return hash(type(self.value))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Static) or type(self.value) is not type(other.value):
            return False
        return self.value is other.value or (type(self.value).__hash__ is not None and bool(self.value == other.value))


def _copied(value: object, arrays: dict[str, Any], as_gradient: bool = False) -> Any:
    made = objects.with_parameters(value, arrays, as_gradient)
    if (trace := context.ACTIVE.get()) is not None and not as_gradient:
        trace.note_copy(made, value)
    return made


class Template:
    """An object whose parameters are leaves, kept for its settings. Equal to that of any object of its class."""

    def __init__(self, value: Any, arrays: dict[str, Any]) -> None:
        blanks = {id(array): np.empty(0) for array in arrays.values()}
        self.value = _copied(value, {path: blanks[id(array)] for path, array in arrays.items()})
        self.__name__ = type(value).__name__
        self.origin: tuple[Route, bool] | None = None  # of a result: an argument that it is like, and if as a gradient

    def __hash__(self) -> int:
        return hash(type(self.value))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Template) and type(self.value) is type(other.value)


def interchangeable(value: object) -> object:
    """For a static value that another of its kind can replace in a call, that kind. What is read of it is watched."""
    if is_followed(value):
        return type(value), draws.state_dict(value)["bit_generator"]
    return type(value) if type(value).__eq__ is object.__eq__ and objects.parameters(value) else None  # type: ignore[comparison-overlap]


def entries(value: Any, opens: Opens = None) -> tuple[str, tuple[Any, ...], list[Any]] | None:
    """A container's kind, keys and items; None for anything else."""
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return "namedtuple", tuple(value._fields), list(value)
    if isinstance(value, tuple | list):
        return "tuple" if isinstance(value, tuple) else "list", tuple(range(len(value))), list(value)
    if isinstance(value, Entries):
        return "sparse", ("data",), [value.data]
    if isinstance(value, dict):
        return "dict", tuple(dict.keys(value)), list(dict.values(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type | Spec):
        names = tuple(field.name for field in dataclasses.fields(value) if hasattr(value, field.name))
        # What `__post_init__` derives from the fields differs from call to call just as they do.
        names += tuple(name for name in getattr(value, "__dict__", ()) if name not in names and name[:2] != "__")
        return "dataclass", names, [getattr(value, name) for name in names]
    if opens and (found := objects.parameters(value)) and any(isinstance(x, opens) for x in found.values()):
        return "object", tuple(found), list(found.values())
    return None


def step_to(kind: str, key: Any) -> str:
    """How an item is reached from its container, as the user would write it."""
    if kind in ("namedtuple", "dataclass", "sparse", "object"):
        return f".{key}"
    return f"[{syntax.string(key) if isinstance(key, str) else repr(key)}]"


def like(example: Any, items: dict[Any, Any]) -> Any:
    """A dict or dataclass of the example's class with other items, made without running its checks."""
    result = copy.copy(example)
    if getattr(example, "__dict__", None) is example:  # a dict whose keys are its attributes
        result.__dict__ = result
    for key, item in items.items():
        if isinstance(result, dict):
            result[key] = item
        else:
            object.__setattr__(result, key, item)
    return result


class Tree(NamedTuple):
    """A nesting with its leaves taken out. `kind` is "leaf", "static" or a kind of container.

    Or it is "shared", for a parameter of an object that has been met before: `cls` says how many leaves back.
    """

    kind: str
    cls: Any = None  # a container's class, or the Static value
    keys: tuple[Any, ...] = ()
    children: tuple[Tree, ...] = ()

    def build(self, leaves: Iterator[Any], statics: bool = True, example: Any = None) -> Any:
        """The nesting around new leaves. Without `statics`, as in a gradient, static values become None."""
        return self._build(leaves, [], statics, example)

    def _build(self, leaves: Iterator[Any], past: list[Any], statics: bool, example: Any) -> Any:
        if self.kind == "leaf":
            past.append(next(leaves))
            return past[-1]
        if self.kind == "shared":
            return past[-self.cls]
        if self.kind == "static":
            if statics and isinstance(self.cls, tables.Frozen):
                return self.cls.value.copy()  # the function may write to it
            return self.cls.value if statics else None
        found = entries(example)
        examples = dict(zip(found[1], found[2])) if found else {}
        items = [child._build(leaves, past, statics, examples.get(key)) for key, child in zip(self.keys, self.children)]
        if self.kind == "object":
            is_whole = example is not None and tuple(objects.parameters(example)) == self.keys
            return _copied(example if is_whole else self.cls.value, dict(zip(self.keys, items)), not statics)
        if self.kind in ("tuple", "list"):
            return tuple(items) if self.kind == "tuple" else items
        if self.kind == "namedtuple":
            return self.cls._make(items)
        if self.kind == "sparse":
            return self.cls.holding(*items)
        return like(example if found else self.cls.__new__(self.cls), dict(zip(self.keys, items)))

    def walk(self, path: str = "") -> Iterator[tuple[str, Tree]]:
        """This tree and all below it, with their paths."""
        yield path, self
        for key, child in zip(self.keys, self.children):
            yield from child.walk(path + step_to(self.kind, key))

    def routes(self, route: Route = ()) -> Iterator[tuple[Route, Tree]]:
        yield route, self
        for key, child in zip(self.keys, self.children):
            yield from child.routes((*route, (self.kind, key)))

    def with_dicts(self) -> Tree:
        """The same leaves, with a dict by path for each object."""
        if self.kind != "object":
            return self._replace(children=tuple(child.with_dicts() for child in self.children))
        keys = tuple(key for key, child in zip(self.keys, self.children) if child.kind == "leaf")
        return Tree("dict", dict, keys, (LEAF,) * len(keys))

    def paths(self, root: str = "") -> list[str]:
        return [path for path, tree in self.walk(root) if tree.kind == "leaf"]


LEAF = Tree("leaf")


def reached(value: Any, route: Route) -> Any:
    for kind, key in route:
        value = getattr(value, key) if kind in ("namedtuple", "dataclass") else value[key]
    return value


def flatten(
    value: Any, numbers: bool = False, arrays: type | None = None, opens: Opens = None
) -> tuple[list[Any], Tree]:
    """With `numbers`, Python ints and bools are leaves too. `arrays` is a framework's class of them."""
    leaves: list[Any] = []

    places: dict[int, int] = {}

    def parameter(array: Any) -> Tree:
        if id(array) in places:
            return Tree("shared", len(leaves) - places[id(array)])
        places[id(array)] = len(leaves)
        leaves.append(array)
        return LEAF

    def visit(item: Any, depth: int) -> Tree:
        if (arrays and isinstance(item, arrays)) or is_leaf(item) or (numbers and isinstance(item, int)):
            leaves.append(item)
            return LEAF
        found = entries(item, opens)
        if found is None:
            return Tree("static", tables.Frozen(item) if tables.is_frozen(item) else Static(item))
        if depth > MAX_DEPTH:
            raise GradfuseError(
                f"a value nests more than {MAX_DEPTH} containers deep, or contains itself",
                "Hold the arrays in a flatter list or dict.",
            )
        kind, keys, items = found
        if kind == "object":
            return Tree(kind, Template(item, dict(zip(keys, items))), keys, tuple(map(parameter, items)))
        cls = item.pattern if kind == "sparse" else type(item)
        return Tree(kind, cls, keys, tuple([visit(child, depth + 1) for child in items]))

    return leaves, visit(value, 0)


def map_leaves(function: Callable[[Any], Any], value: Any, opens: Opens = None) -> Any:
    def mapped(leaf: Any) -> Any:
        result: Any = function(leaf)
        column = tables.is_labelled(leaf) and hasattr(type(leaf), "like")  # a traced column stays one
        return leaf.like(result) if column and hasattr(type(result), "scalar") else result

    leaves, tree = flatten(value, opens=opens)
    return tree.build(map(mapped, leaves), example=value)


def returned(value: Any) -> Any:
    """A traced function's result, with each sparse matrix in the form in which it leaves."""
    leaves, tree = flatten(value, opens=TRACED)
    if not any(isinstance(leaf, context.Composite) for leaf in leaves):
        return value
    return tree.build((x.returned() if isinstance(x, context.Composite) else x for x in leaves), example=value)


def is_literal(value: object) -> bool:
    if type(value) is tuple:
        return all(map(is_literal, value))
    return value is None or type(value) in (bool, int, float, str, bytes)


def describe(tree: Tree, types: Iterator[Type]) -> str:
    """A nesting of types, for a docstring."""
    if tree.kind == "leaf":
        return str(next(types))
    if tree.kind == "shared":
        return "shared"
    if tree.kind == "static":
        value = tree.cls.value
        return repr(value) if is_literal(value) else str(getattr(value, "__name__", type(value).__name__))
    items = [describe(child, types) for child in tree.children]
    if tree.kind in ("tuple", "list"):
        return syntax.tuple_of(items) if tree.kind == "tuple" else f"[{', '.join(items)}]"
    if tree.kind == "sparse":
        return str(tree.cls)
    if tree.kind == "dict":
        keys = (repr(key) if is_literal(key) else type(key).__name__ for key in tree.keys)
        return "{" + ", ".join(f"{key}: {item}" for key, item in zip(keys, items)) + "}"
    return f"{tree.cls.__name__}({', '.join(f'{key}={item}' for key, item in zip(tree.keys, items))})"
