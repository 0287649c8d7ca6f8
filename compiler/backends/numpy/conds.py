"""Conditionals as `if` statements, and the other nodes that steer a function: errors, and sizes that it finds."""

from __future__ import annotations

import builtins
import warnings

from gradfuse.compiler.backends.numpy.scans import can_rebind, read, start
from gradfuse.compiler.backends.numpy.statements import COMPOUND, Body, indented
from gradfuse.compiler.ir import Graph, Node
from gradfuse.compiler.ops import syntax
from gradfuse.compiler.ops.control import raising
from gradfuse.compiler.ops.control.cond import COND
from gradfuse.compiler.ops.control.counts import MEASURE


def _arm(outer: Body, graph: Graph, inputs: list[str], results: dict[int, str], passed: dict[int, int]) -> Body:
    owned = {index: graph.inputs[position - 1] for index, position in passed.items()}
    body = Body(outer.scope, graph, inputs, frozenset(owned.values()))
    body.fixed = set(results.values())
    for index, name in results.items():
        after = graph.outputs[index]
        is_free = can_rebind(body.plan, owned[index], after) if index in owned else bool(after.inputs)
        if is_free and body.expressions.is_carried(after):
            body.targets.setdefault(after, name)
    body.write()
    texts = body.results(weak=True)
    if moves := [(name, texts[index]) for index, name in results.items() if name != texts[index]]:
        body.move(moves)
    body.close()
    return body


def _cond(outer: Body, node: Node) -> int:
    parts = outer.parts(node)
    passed = {index: position for index, position in COND.passed_on(node).items() if index in parts}
    outer.delete_dead()
    outer.announce(node)
    test = outer.expressions.decided(node.inputs[0], node, "a branch is chosen")
    inputs = [read(outer, source) for source in node.inputs[1:]]
    results = {}
    for index, part in sorted(parts.items()):
        if position := passed.get(index):
            first = node.inputs[position]
            results[index] = inputs[position - 1] = start(outer, node, first, part, first, private=True)
        else:
            results[index] = outer.bind(part)
    then, otherwise = (_arm(outer, graph, inputs, results, passed) for graph in node.bodies)
    if otherwise.lines and not then.lines:
        then, otherwise, test = otherwise, then, syntax.logical("not", test)
    outer.lines += [f"if {test}:", *indented(then.lines or ["pass"])]
    outer.lines += ["else:", *indented(otherwise.lines)] if otherwise.lines else []
    return max(then.peak_bytes, otherwise.peak_bytes)


def _measure(outer: Body, node: Node) -> int:
    value = outer.expressions.decided(node.inputs[0], node, "a size is found")
    value = value if outer.expressions.is_python(node.inputs[0]) else syntax.call("int", value)
    outer.announce(node)
    outer.emit(f"{outer.scope.size(node.params['name'])} = {value}")
    return 0


def _class(outer: Body, kind: type[BaseException]) -> str:
    """A saved module may not have the user's class."""
    if getattr(builtins, name := kind.__name__, None) is kind:
        return name
    base = next(cls for cls in kind.__mro__ if cls.__module__ == "builtins")
    names = map(syntax.string, (kind.__module__, kind.__name__, base.__name__))
    found = syntax.call(outer.scope.function(raising.error_class), *names)
    return outer.scope.prelude.stand_in("ERROR", kind, found)


def _raise(outer: Body, node: Node) -> int:
    scope, params = outer.scope, node.params
    values = []
    for source, field in zip(node.inputs, params["fields"]):
        value = outer.expressions.for_host(source)
        value = syntax.method(value, "item") if field.python else value
        value = syntax.call(scope.function(raising.decoded), value) if field.is_text else value
        values.append(syntax.binary(syntax.string(field.percent), "%", f"({value},)") if field.percent else value)

    def filled(arg: object) -> str:
        if isinstance(arg, raising.Text):
            return syntax.method(scope.literal(arg.template), "format", *values)
        if isinstance(arg, raising.Input):
            return (
                syntax.method(values[arg.position], "copy") if node.inputs[arg.position].ndim else values[arg.position]
            )
        return syntax.tuple_of(list(map(filled, arg))) if isinstance(arg, tuple) else scope.literal(arg)

    attributes = [f"{name}={filled(arg)}" for name, arg in params.get("attributes", ())]
    args = [*map(filled, params["args"]), *attributes]
    kind = _class(outer, params["kind"])
    error = (
        syntax.call(kind, *args)
        if kind[0] != "_" and not attributes
        else syntax.call(scope.function(raising.error_of), kind, *args)
    )
    outer.announce(node)
    if (place := params["warns"]) is None:
        outer.emit(f"raise {error}")
    else:
        scope.prelude.imports.add(warnings.__name__)
        file = scope.prelude.stand_in("FILE", place.file, syntax.string(place.label.rpartition(":")[0]))
        outer.emit(syntax.call("warnings.warn_explicit", error, "None", file, str(place.line)))
    return 0


COMPOUND.update({COND: _cond, MEASURE: _measure, raising.RAISE: _raise})
