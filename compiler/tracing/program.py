"""A function traced on example arguments: its graph, and how arguments and results map onto that."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gradfuse.compiler import origin
from gradfuse.compiler.errors import WAY_ON, BadTypeError, GradfuseError
from gradfuse.compiler.ir import Array, Graph, Node, Tag, Type, about, context, sizes
from gradfuse.compiler.ops.basic import INPUT
from gradfuse.compiler.tracing import foreign_arrays, kinds, leaf_names, objects, shortcuts, table, tables, text, trees
from gradfuse.compiler.tracing.captured import buffers, randomness, streams
from gradfuse.compiler.tracing.captured.given import Given
from gradfuse.compiler.tracing.captured.streams import Source
from gradfuse.compiler.tracing.captured.watch import Watch
from gradfuse.compiler.tracing.cells import order_of
from gradfuse.compiler.tracing.flow import lists
from gradfuse.compiler.tracing.flow.staging import Staging
from gradfuse.compiler.tracing.ledger import MAX_NODES, LoopMarks
from gradfuse.compiler.tracing.python import hooks, routing
from gradfuse.compiler.tracing.trace import Trace
from gradfuse.compiler.tracing.tracer import Tracer
from gradfuse.compiler.tracing.trees import Spec, Tree

ArgNums = int | tuple[int, ...] | None


@dataclass
class Argument:
    name: str
    tree: Tree
    leaves: list[Node]


@dataclass
class Program:
    """The graph's inputs are the arguments' leaves, in order, and then the hidden inputs.

    Its outputs are the result's leaves, and then the last state of each stream.
    """

    name: str
    arguments: list[Argument]
    argnums: ArgNums
    has_aux: bool
    graph: Graph
    result: Tree
    place: origin.Origin
    passed: list[Node] = field(default_factory=list)  # the further inputs for which each call is given something
    layouts: dict[str, tuple[int, ...]] = field(default_factory=dict)  # by path, if the result depends on them
    ordered: set[str] = field(default_factory=set)  # paths of the dicts that the function iterated over
    columns: dict[str, tables.Reliance] = field(default_factory=dict)  # the Series among the arguments, by path
    loops: list[LoopMarks] = field(default_factory=list)
    scalars: dict[str, tuple[type, ...]] = field(default_factory=dict)  # by path, where not every kind would do
    streams: dict[Node, Source] = field(default_factory=dict)  # the inputs that are states of random generators
    quantities: set[str] = field(default_factory=set)  # paths of the arrays whose class computes in its own way

    @property
    def differentiated(self) -> list[Argument]:
        return [self.arguments[position] for position in positions(self.argnums)]

    @property
    def value(self) -> Tree:
        """The part of the result that is differentiated. Its leaves are the graph's first outputs."""
        return self.result.children[0] if self.has_aux else self.result


def positions(argnums: ArgNums) -> tuple[int, ...]:
    return () if argnums is None else argnums if isinstance(argnums, tuple) else (argnums,)


def unwrapped(fn: Any) -> Any:
    while isinstance(fn, functools.partial):
        fn = fn.func
    return inspect.unwrap(fn)


def name_of(fn: object) -> str:
    return str(getattr(unwrapped(fn), "__name__", type(fn).__name__))


def place_of(fn: object) -> origin.Origin:
    code = getattr(unwrapped(fn), "__code__", None)
    return origin.caller() if code is None else origin.at(code.co_filename, code.co_firstlineno)


def argument_names(fn: Any, count: int) -> list[str]:
    try:
        parameters = list(inspect.signature(fn).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD][:count]
    rest = next((p.name for p in parameters if p.kind == p.VAR_POSITIONAL), "arg")
    return names + [f"{rest}{i}" for i in range(count - len(names))]


def listed_argnums(argnums: object) -> tuple[Any, ...]:
    given = tuple(argnums) if isinstance(argnums, tuple | list | range) else (argnums,)
    if not given or not all(isinstance(n, int | np.integer) and not isinstance(n, bool) for n in given):
        raise BadTypeError(
            f"argnums must be an int, a tuple of ints or None, not {argnums!r}",
            "Arguments go to the function that is returned, as in gf.grad(fn)(x).",
        )
    return given


def checked_argnums(argnums: object, count: int) -> ArgNums:
    if argnums is None:
        return None
    given = listed_argnums(argnums)
    if not all(-count <= n < count for n in given):
        raise GradfuseError(
            f"argnums={argnums!r}, but {count} positional argument{' was' if count == 1 else 's were'} given",
            "Pass an example for each argument, and the ones to differentiate by position.",
        )
    found = tuple(int(n) % count for n in given)
    if len(set(found)) < len(found):
        raise GradfuseError(f"argnums={argnums!r} names an argument twice")
    return found if isinstance(argnums, tuple | list | range) else found[0]


def leaf_type(leaf: object, path: str) -> Type:
    if isinstance(leaf, np.ma.MaskedArray | np.matrix):
        raise BadTypeError(f"{path} is a {type(leaf).__name__}", "Pass a plain array: np.asarray, or .filled().")
    leaf = leaf.values if isinstance(leaf, context.Disguised) else leaf  # type: ignore[attr-defined]
    array: Array = (
        leaf if isinstance(leaf, Spec | context.Symbolic) and not isinstance(leaf, sizes.Size) else np.asarray(leaf)
    )
    if array.dtype.kind not in "biufc" or array.dtype.char in "egG":
        raise BadTypeError(
            f"{path} has dtype {array.dtype}, which is not supported",
            "Use float32, float64, complex, integer or bool arrays.",
        )
    return Type(array.shape, array.dtype if array.dtype.isnative else array.dtype.newbyteorder("="))


def require_floats(name: str, tree: Tree, types: Sequence[Type], place: origin.Origin) -> None:
    """Refuse to differentiate an argument that holds an integer array, or no float."""
    for path, part in tree.walk(name):
        if isinstance(part.cls, tables.Frozen):
            raise BadTypeError(
                f"{path} is a table or holds something other than numbers, and differentiating that is not supported",
                "Pass its numeric columns as arrays, or choose another argument with argnums.",
                place,
            )
    for path, type in zip(tree.paths(name), types):
        if not type.inexact:
            raise BadTypeError(
                f"{path} holds {type.dtype} values, and an integer or bool array has no gradient",
                "Convert it with .astype(float), or choose another argument with argnums.",
                place,
            )
    if not types:
        raise BadTypeError(
            f"{name} holds no float to differentiate: ints, bools and strings are part of the signature",
            "Pass a float, as in 3.0, or a float array, or choose another argument with argnums. In an object, only "
            "float arrays are parameters: write np.array(3.0) there.",
            place,
        )


def require_pair(result: object, place: origin.Origin) -> None:
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise BadTypeError("with has_aux=True the function must return a pair", "Return (value, aux).", place)


def traced_leaf(trace: Trace, node: Node, example: object) -> Tracer:
    """An argument as the function sees it: a Python float, a NumPy scalar, or an array with the example's layout."""
    array = trace.wrap(node)
    cell = array._view.cell
    if isinstance(example, Tracer):
        array.weak, array.scalar, cell.order = example.weak, example.scalar, example._view.order()
    elif table.is_subclassed(example) and not node.ndim:
        array.scalar = False
    elif not node.ndim:
        kind = example.kind if isinstance(example, Spec) else kinds.kind_of(example)
        array.weak, array.scalar = kinds.assume(kind, node.dtype)
    elif isinstance(example, np.ndarray):
        cell.order = order_of(example.shape, example.strides)
        cell.gaps = not example.transpose(cell.order or range(node.ndim)).flags.c_contiguous
    cell.assumed, cell.kind = node.ndim > 0, array.scalar if isinstance(array.scalar, kinds.Assumed) else True
    if isinstance(example, np.ndarray) and hasattr(example.base, "detach"):
        trace.memo[foreign_arrays.CONVERSIONS, array._view.cell] = None
    return array


def labelled_like(array: Tracer, example: Any, path: str = "") -> Any:
    """The array as a column, or as an instance of a subclass, if the example is one."""
    if table.is_subclassed(example):
        return table.call_plain(table.DISGUISED_LIKE, array, example)
    if not tables.is_labelled(example):
        return array
    if isinstance(example, context.Symbolic):
        return example.like(array)  # type: ignore[attr-defined]
    return table.call_plain(table.COLUMN, array, tables.Labels(example.index, path), example.name)


def opened(value: object) -> tuple[list[Any], Tree]:
    """`flatten`, with the float arrays of any objects as leaves."""
    leaves, tree = trees.flatten(value, opens=trees.ALL)
    for found in (trees.reached(value, route) for route, part in tree.routes() if part.kind == "object"):
        is_open = all(isinstance(x, context.Symbolic) for x in objects.parameters(found).values())
        if not is_open and (watch := hooks.watching(found)):
            watch.open(found)
    return leaves, tree


def call_routed(fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return routing.route(fn)(*args, **kwargs)


def with_float_value(result: Any, has_aux: bool) -> Any:
    """A Python int counts as a float where it is the whole value, as after `total = 0`."""
    if has_aux:
        return (with_float_value(result[0], False), result[1])
    return float(result) if type(result) is int else result


def result_leaves(trace: Trace, result: object, has_aux: bool) -> tuple[list[Node], Tree]:
    result = with_float_value(trees.returned(lists.spelled_out(result)), has_aux)
    leaves, tree = trees.flatten(result, opens=trees.TRACED)
    for path, part in tree.walk("the result"):
        if isinstance(part.cls, trees.Static):
            hooks.note_identity(part.cls.value)
        if isinstance(part.cls, tables.Frozen):
            raise BadTypeError(
                f"{path} is a table, or an array of something other than numbers", "Return numeric arrays."
            )
    return [trace.lift(hooks.use(leaf)).node for leaf in leaves], _with_messages(tree)


def _with_messages(tree: Tree) -> Tree:
    if tree.kind == "static" and isinstance(tree.cls.value, text.Message):
        return tree._replace(cls=trees.Static(tree.cls.value.decided()))
    return tree._replace(children=tuple(map(_with_messages, tree.children))) if tree.children else tree


class _OrderSpy(dict[Any, Any]):
    """A dict argument. A call may order its keys otherwise, unless the function iterates over them."""

    iterated = False

    def _spying(method: Any) -> Any:  # noqa: N805
        def spy(self: Any) -> Any:
            self.iterated = True
            return method(self)

        return spy

    __iter__, keys, values, items = map(_spying, (dict.__iter__, dict.keys, dict.values, dict.items))


def _with_spies(value: Any, path: str, spies: dict[str, Any]) -> Any:
    found = trees.entries(value)
    if found is None or trees.is_leaf(value):
        return value
    kind, keys, items = found
    items = [_with_spies(item, path + trees.step_to(kind, key), spies) for key, item in zip(keys, items)]
    if kind == "dict":
        for name, extra in getattr(value, "__dict__", {}).items():
            if name not in value and not name.startswith("_") and trees.flatten(extra, numbers=True)[0]:
                raise BadTypeError(
                    f"{path} is a dict that also holds numbers in its attribute {name}, which a call cannot pass",
                    "Make that an item, or use a dataclass.",
                )
        spies[path] = _OrderSpy(zip(keys, items)) if type(value) is dict else trees.like(value, dict(zip(keys, items)))
        return spies[path]
    return Tree(kind, type(value), keys, (trees.LEAF,) * len(keys)).build(
        iter(items), example=value if kind == "dataclass" else None
    )


def trace_program(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    argnums: object,
    has_aux: bool,
    watch: Watch | None = None,
    max_nodes: int = MAX_NODES,
    staging: Staging | None = None,
) -> Program:
    """Keyword arguments become further positional ones of the program, in the order given."""
    if not callable(fn):
        raise BadTypeError(f"a function is needed, not a {type(fn).__name__}", "Pass the function first.")
    argnums, place = checked_argnums(argnums, len(args)), place_of(fn)
    trace = Trace(watch=watch)
    trace.derivatives = int(argnums is not None)
    trace.room = trace.max_nodes = max_nodes
    trace.staging = staging or trace.staging
    arguments: list[Argument] = []
    traced: list[Any] = []
    hidden: list[Node] = []
    passed: list[Node] = []
    subclassed: dict[str, type] = {}
    sources: dict[Node, Source] = {}
    states: dict[Node, Tracer] = {}
    layouts: dict[str, tuple[int, ...]] = {}
    scalars: dict[str, Tracer] = {}
    spies: dict[str, Any] = {}
    labels: dict[str, tables.Labels] = {}

    def hidden_input(value: object, label: str) -> Tracer:
        hidden.append(trace.input(leaf_type(value, label), np.asarray(value)[()], label))
        trace.arguments.add(hidden[-1])
        trace.fixed.add(hidden[-1])
        passed.append(hidden[-1])
        array = traced_leaf(trace, hidden[-1], value)
        array._view.writable = False
        return array

    names, values = [*argument_names(fn, len(args)), *kwargs], foreign_arrays.converted([*args, *kwargs.values()], -1)
    wanted = {*positions(argnums), *(watch.opened if watch else ())}
    flat = [trees.flatten(value, opens=trees.ALL if i in wanted else None) for i, value in enumerate(values)]
    given = Given(watch)
    titles = leaf_names.of_leaves([(name, tree) for name, (_, tree) in zip(names, flat)])
    for position, (name, value, (leaves, tree)) in enumerate(zip(names, values, flat)):
        types = [leaf_type(leaf, path) for leaf, path in zip(leaves, tree.paths(name))]
        if position in positions(argnums):
            require_floats(name, tree, types, place)
        nodes = [trace.input(t, None if isinstance(x, Spec) else np.asarray(x)[()]) for t, x in zip(types, leaves)]
        trace.fixed.update(() if position in positions(argnums) else nodes)
        arrays = [traced_leaf(trace, node, leaf) for node, leaf in zip(nodes, leaves)]
        layouts |= {path: x._view.cell.order or () for path, x in zip(tree.paths(name), arrays) if x.ndim}
        scalars |= {path: x for path, x in zip(tree.paths(name), arrays) if not x.ndim}
        for node, (title, is_word) in zip(nodes, titles[position]):  # the user's variable says more than a number
            node.name, node.about = title * is_word, about.value(title, node.serial)
        arguments.append(Argument(name, tree, nodes))
        seen = list(map(labelled_like, arrays, leaves, tree.paths(name)))
        labels |= {path: x.labels for path, x in zip(tree.paths(name), seen) if tables.is_labelled(x)}
        traced.append(_with_spies(tree.build(iter(seen), example=value), name, spies))
        subclassed |= {path: type(x) for path, x in zip(tree.paths(name), leaves) if table.is_subclassed(x)}
        given.note(position, name, tree, value, traced[-1])

    def follow_generator(generator: object) -> Tracer | None:
        if (source := given.source_of(generator, trace.fresh)) is None:
            return None
        state = streams.state_array(generator)
        node = trace.input(Type(state.shape, state.dtype), state, "random_state")
        trace.arguments.add(node)
        sources[node], states[node] = source, trace.wrap(node)
        passed.extend([node] * (source.how == "passed"))
        return states[node]

    if watch is not None:
        watch.make_input, trace.follow_generator = hidden_input, follow_generator
        watch.root(fn, "")
        watch.root(getattr(fn, "__self__", None), "self")

    try:
        with blaming(place), trace.active(), np.errstate(all="ignore"), randomness.no_hidden_draws():
            result = call_routed(fn, traced[: len(args)], dict(zip(kwargs, traced[len(args) :])))
            if has_aux:
                require_pair(result, place)
            trace.tag = Tag(place)
            outputs, tree = result_leaves(trace, result, has_aux)
            given.place_results(tree, result)
            outputs += [state.node for state in states.values()]
            trace.staging.check()
        if watch is not None:
            watch.report(trace.changes, buffers.fed_on(trace, outputs), place)
    finally:
        if watch is not None:
            watch.finish()
    tree = _plain_dicts(tree)
    if tree.kind == "static" and tree.cls.value is None:
        raise BadTypeError(f"{name_of(fn)} returns None", "Return the value to differentiate.", place)
    known = [(a.tree, [node.name or about.stem(node.about) for node in a.leaves]) for a in arguments]
    for node, title in zip(outputs, leaf_names.of_results(tree, known)):
        if title and node.inputs and not node.about:
            node.about = about.value(title, node.serial)
    inputs = [node for argument in arguments for node in argument.leaves]
    graph = Graph.reaching([*inputs, *hidden, *sources], outputs, trace.pinned)
    if sum(node.op is INPUT for node in graph.nodes) > len(graph.inputs):
        raise GradfuseError(
            "a value from inside a gf.scan step is used outside it, or one from under gf.vmap is",
            "Return it from that function.",
            place,
        )
    differentiated = [node for position in positions(argnums) for node in arguments[position].leaves]
    streams.require_pathwise(graph, differentiated)
    shortcuts.flag(trace, graph, differentiated)
    ordered = {path for path, spy in spies.items() if getattr(spy, "iterated", True) and len(spy) > 1}
    layouts = layouts if trace.layout_matters else {}
    columns = {path: found.reliance() for path, found in labels.items()}
    return Program(
        name_of(fn),
        arguments,
        argnums,
        has_aux,
        graph,
        tree,
        place,
        passed,
        layouts,
        ordered,
        columns,
        trace.loops,
        {path: served for path, x in scalars.items() if (served := kinds.served(x.weak, x.scalar, x.dtype))},
        sources,
        {path for path, cls in subclassed.items() if cls.__array_ufunc__ is not np.ndarray.__array_ufunc__},  # type: ignore[attr-defined]
    )


def _plain_dicts(tree: Tree) -> Tree:
    return tree._replace(
        cls=dict if tree.cls is _OrderSpy else tree.cls, children=tuple(map(_plain_dicts, tree.children))
    )


@functools.cache
def _also(kind: Any) -> type[GradfuseError]:
    """A GradfuseError that `except kind` catches too."""
    base = next(cls for cls in kind.__mro__ if cls.__module__ in ("builtins", "numpy.linalg"))
    if base is Exception or issubclass(base, OSError | UnicodeError | SyntaxError | ImportError | ExceptionGroup):
        return GradfuseError
    return type(
        "GradfuseError", (GradfuseError, base), {"__reduce__": lambda e: (GradfuseError, (e.cause, e.remedy, e.origin))}
    )


@contextlib.contextmanager
def blaming(place: origin.Origin) -> Iterator[None]:
    """Give any error that tracing raises the user's line, or else `place`."""
    try:
        yield
    except GradfuseError:
        raise
    except Exception as error:
        if isinstance(error.__cause__, GradfuseError):  # NumPy wraps what `__float__` raises
            raise error.__cause__ from None
        found = origin.of_exception(error)
        raise _also(type(error))(  # type: ignore[arg-type]
            f"{type(error).__name__}: {error}",
            "Check that the function runs on these arguments in plain NumPy. If it does, this line cannot be traced: "
            f"rewrite it, or {WAY_ON}",
            found if found.file else place,
        ) from error
