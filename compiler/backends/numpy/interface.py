"""Code that takes nested arguments apart, with checks, and puts nested results together."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from gradfuse.compiler.backends.numpy import checks
from gradfuse.compiler.backends.numpy.expressions import Scope
from gradfuse.compiler.backends.text import filled, fits, indented
from gradfuse.compiler.ir import Node, sizes
from gradfuse.compiler.ops import syntax
from gradfuse.compiler.tracing import tables, trees
from gradfuse.compiler.tracing.objects import parameters, with_parameters
from gradfuse.compiler.tracing.patterns import sparse_result
from gradfuse.compiler.tracing.program import Program
from gradfuse.compiler.tracing.trees import Route, Tree, is_literal, like


def static_source(scope: Scope, value: object) -> str:
    """A key or a static value. What has no literal is known to a saved module by its name alone."""
    if isinstance(value, np.integer | np.str_):
        value = value.item()
    if type(value) is tuple and is_literal(value):
        return syntax.tuple_of([static_source(scope, item) for item in value])
    if is_literal(value):
        return (
            syntax.string(value)
            if type(value) is str
            else syntax.number(value)
            if type(value) is float
            else repr(value)
        )
    name = getattr(value, "__qualname__", type(value).__qualname__)
    return scope.prelude.stand_in("OBJECT", value, f"[{syntax.string(name)}]")


def _key_source(scope: Scope, key: object) -> str:
    if not is_literal(key) and not isinstance(key, np.integer | np.str_):
        scope.prelude.unsavable.append(f"a dict has a key of type {type(key).__name__}, which has no literal")
    return static_source(scope, key)


def wrapped(prefix: str, items: list[str], suffix: str = "") -> list[str]:
    """`prefix a, b, c suffix`, over several lines if it is long."""
    text = ", ".join(items) + "," * (len(items) == 1)
    if fits(prefix + text + suffix) and items:
        return [prefix + text + suffix]
    return [f"{prefix}(", *indented(filled([*items[:-1], *(f"{last}," for last in items[-1:])])), f"){suffix}"]


class Unpacker:
    """Statements that check one nested value after another, and leave each leaf in a variable."""

    def __init__(self, scope: Scope, check_leaf: Callable[[str, str, Node], str | None], ordered: set[str]) -> None:
        self.scope, self.check_leaf, self.ordered = scope, check_leaf, ordered
        self.lines: list[str] = []
        self._held: list[str] = []  # the variables that hold the parameters of an argument's objects

    def argument(self, variable: str, name: str, tree: Tree, leaves: Iterator[tuple[Node, str]]) -> None:
        self._held = []
        self.unpack(variable, name, tree, leaves)
        firsts: list[int] = []
        places: list[int] = []  # of each leaf, among the objects' parameters
        for route, part in tree.routes():
            places += [len(firsts)] * (part.kind == "leaf")
            if route and route[-1][0] == "object":
                firsts.append(places[-(part.cls or 1)])
        if self._held:
            given = syntax.string(name), " + ".join(self._held), self.scope.literal(tuple(firsts))
            self.lines.append(syntax.call(self.scope.function(checks.tied), *given))

    def unpack(
        self, variable: str, path: str, tree: Tree, leaves: Iterator[tuple[Node, str]], statics: bool = True
    ) -> None:
        scope, label = self.scope, syntax.string(path)
        if tree.kind == "leaf":
            node, name = next(leaves)
            if checked := self.check_leaf(variable, path, node):
                self.lines.append(f"{name} = {checked}")
            return
        if tree.kind == "shared":
            return
        if tree.kind == "static":
            if statics and trees.interchangeable(tree.cls.value):
                kind = syntax.string(type(tree.cls.value).__qualname__)
                self.lines.append(syntax.call(scope.function(checks.instance), variable, label, kind))
            elif statics and isinstance(tree.cls, tables.Frozen):
                given = variable, label, f'"{tree.cls.digest}"', scope.prelude.define("PASSED", path, lambda: "{}")
                self.lines.append(syntax.call(scope.function(tables.frozen), *given))
            elif statics:
                expected = static_source(scope, tree.cls.value)
                self.lines.append(syntax.call(scope.function(checks.static), variable, label, expected))
            return
        if tree.kind in ("tuple", "list"):
            text = syntax.call(scope.function(checks.sequence), variable, label, tree.kind, str(len(tree.keys)))
        else:
            keys = syntax.tuple_of([_key_source(scope, key) for key in tree.keys])
            options = {"ordered": "True"} if path in self.ordered else {}
            check = {"dict": checks.mapping, "object": checks.holder}.get(tree.kind, checks.record)
            named = [] if tree.kind == "dict" else [syntax.string(tree.cls.__name__)]
            text = syntax.call(scope.function(check), variable, label, *named, keys, **options)  # type: ignore[arg-type]
        items = scope.names.take(f"{path} items")
        self._held += [items] * (tree.kind == "object")
        self.lines.append(f"{items} = {text}")
        for i, (key, child) in enumerate(zip(tree.keys, tree.children)):
            self.unpack(f"{items}[{i}]", path + trees.step_to(tree.kind, key), child, leaves, statics)


def kinds_source(kinds: tuple[type, ...]) -> list[str]:
    return [kind.__name__ if kind in (float, complex) else f"np.{kind.__name__}" for kind in kinds]


def shape_source(node: Node) -> str:
    return syntax.tuple_of([syntax.string(n.name or "") if isinstance(n, sizes.Size) else str(n) for n in node.shape])


def check_array(scope: Scope, program: Program, variable: str, path: str, node: Node) -> str:
    if path in program.quantities:
        scope.prelude.unsavable.append(
            f"it could not check the attributes of {path}, such as its units; pass plain numbers"
        )
        variable = syntax.call("np.asarray", variable)
    if path in program.scalars:
        dtype, kinds = scope.prelude.dtype(node.dtype), syntax.tuple_of(kinds_source(program.scalars[path]))
        return syntax.call(scope.function(checks.scalar), variable, syntax.string(path), dtype, kinds)
    if path in program.columns:
        wanted = [static_source(scope, item) for item in (path, *program.columns[path])]
        variable = syntax.call(scope.function(tables.column), variable, *wanted, "_indexes")
    shape, dtype = shape_source(node), scope.prelude.dtype(node.dtype)
    named = [] if sizes.is_static(node.shape) else ["_sizes"]
    return syntax.call(scope.function(checks.array), variable, syntax.string(path), shape, dtype, *named)


def reach(scope: Scope, arguments: Sequence[str], route: Route) -> str:
    """An expression for something among the arguments."""
    (_, position), *rest = route
    steps = (f".{key}" if kind in ("namedtuple", "dataclass") else f"[{_key_source(scope, key)}]" for kind, key in rest)
    return arguments[position] + "".join(steps)


def pack(scope: Scope, tree: Tree, leaves: Iterator[str], example: str = "", arguments: Sequence[str] = ()) -> str:
    """An expression for a nesting. With `example`, an argument's source, this is a gradient of that argument."""
    return _packed(scope, tree, leaves, example, arguments, [])


def _object(scope: Scope, tree: Tree, items: list[str], example: str, arguments: Sequence[str]) -> str:
    """A shared parameter's expression is there twice, and the kernel keeps one of its values."""
    as_gradient = bool(example)
    if not example and tree.cls.origin is not None:
        example, as_gradient = reach(scope, arguments, tree.cls.origin[0]), tree.cls.origin[1]
    elif not example:
        scope.prelude.unsavable.append(f"the function returns a {tree.cls.__name__} that is like none of its arguments")
        example = scope.prelude.stand_in("OBJECT", tree.cls.value, "None")
    pairs = ", ".join(f"{syntax.string(key)}: {item}" for key, item in zip(tree.keys, items))
    return syntax.call(scope.function(with_parameters), example, f"{{{pairs}}}", *["True"] * as_gradient)


def _packed(
    scope: Scope, tree: Tree, leaves: Iterator[str], example: str, arguments: Sequence[str], past: list[str]
) -> str:
    if tree.kind in ("leaf", "shared"):
        past += [next(leaves)] if tree.kind == "leaf" else []
        return past[-(tree.cls or 1)]
    if tree.kind == "static":
        value = tree.cls.value
        if not example and not is_literal(value):
            scope.prelude.unsavable.append(f"the function returns a {type(value).__name__}, which has no literal")
        return "None" if example else static_source(scope, value)
    if tree.kind == "sparse":
        places = map(scope.prelude.constant, (tree.cls.indices, tree.cls.starts))
        form = scope.literal(tree.cls.shape), scope.literal(tree.cls.kind)
        return syntax.call(scope.function(sparse_result), scope.to_host(next(leaves)), *places, *form)
    keys = [str(key) if tree.kind in ("tuple", "list") else _key_source(scope, key) for key in tree.keys]
    steps = [
        f".{key}" if tree.kind in ("namedtuple", "dataclass") else f"[{text}]" for key, text in zip(tree.keys, keys)
    ]
    below = zip(tree.children, (example and example + step for step in steps))
    items = [_packed(scope, child, leaves, inner, arguments, past) for child, inner in below]
    if tree.kind == "object":
        return _object(scope, tree, items, example, arguments)
    if tree.kind in ("tuple", "list"):
        return syntax.tuple_of(items) if tree.kind == "tuple" else f"[{', '.join(items)}]"
    pairs = "{" + ", ".join(f"{key}: {item}" for key, item in zip(keys, items)) + "}"
    if tree.cls is dict:
        return pairs
    if tree.kind == "namedtuple":
        return f"{example or _class_source(scope, tree)}._make([{', '.join(items)}])"
    cls = "" if example else _class_source(scope, tree)
    return syntax.call(scope.function(like), example or f"{cls}.__new__({cls})", pairs)


def _class_source(scope: Scope, tree: Tree) -> str:
    """The class of a result. A saved module makes one of the same name and fields."""
    if tree.kind == "dict":
        return scope.prelude.stand_in("Class", tree.cls, "dict")
    maker = "collections.namedtuple" if tree.kind == "namedtuple" else "dataclasses.make_dataclass"
    scope.prelude.imports.add(maker.partition(".")[0])
    fields = syntax.tuple_of(list(map(syntax.string, tree.keys)))
    return scope.prelude.stand_in("Class", tree.cls, syntax.call(maker, syntax.string(tree.cls.__name__), fields))


def needs_example(tree: Tree) -> bool:
    """Whether a gradient of this nesting takes a container's class from the argument."""
    return any(part.children and part.cls not in (tuple, list, dict) for _, part in tree.walk())


def skeleton(value: object) -> Any:
    """A nested argument without its leaves, from which a gradient takes its containers' classes."""
    if isinstance(value, tuple | list):
        items = [skeleton(item) for item in value]
        return value._make(items) if hasattr(value, "_make") else items
    if isinstance(value, dict):
        return like(value, {key: skeleton(item) for key, item in value.items()})
    fields = [name for name in getattr(value, "__dataclass_fields__", ()) if hasattr(value, name)]
    if fields:
        return like(value, {name: skeleton(getattr(value, name)) for name in fields})
    found = parameters(value)
    return with_parameters(value, {path: np.empty(0) for path in found}) if found else None
