"""Words for the values that the user gave no name: `scores_product`, `layer_norm_mean`.

They go into `Tag.about` before an adjoint is taken, so that each derivative can say whose it is.
"""

from __future__ import annotations

import re

import numpy as np

from gradfuse.compiler import origin
from gradfuse.compiler.ir import Graph, Node, about
from gradfuse.compiler.ops.basic import CONSTANT, IDENTITY, PART, SIZE, value_of
from gradfuse.compiler.ops.control.cond import COND
from gradfuse.compiler.ops.control.scan import SCAN
from gradfuse.compiler.ops.elementwise import DIVIDE, POWER, Elementwise
from gradfuse.compiler.ops.indexing import SLICE
from gradfuse.compiler.ops.moving import SLICE_AT
from gradfuse.compiler.ops.shape import RESHAPE, TRANSPOSE

_WORDS = {
    op: word
    for word, ops in {
        "sum": "add",
        "total": "sum",
        "difference": "subtract",
        "product": "multiply contract",
        "ratio": "divide",
        "negated": "negative",
        "squared": "square",
        "root": "sqrt",
        "size": "absolute",
        "reshaped": "reshape",
        "transposed": "transpose",
        "spread": "broadcast",
        "part": "slice slice_at",
        "picked": "gather",
        "updated": "put_slice put_at scatter",
        "chosen": "where",
        "joined": "concatenate",
        "stacked": "stack",
        "converted": "cast",
        "copy": "contiguous identity",
        "value": "input",
    }.items()
    for op in ops.split()
}


def word(node: Node) -> str:
    """What a node is, of its operands."""
    if node.op is PART and not node.inputs[0].bodies:
        return f"{word(node.inputs[0])}_{node.params['index']}"
    if node.op is SLICE and all(type(item) is int and item >= 0 for item in node.params["index"]):
        return "_".join(map(str, node.params["index"]))
    if node.op in (SLICE, SLICE_AT) and not node.ndim:
        return "item"
    if node.op is POWER and value_of(node.inputs[1]) is not None and np.all(value_of(node.inputs[1]) == 2):
        return "squared"
    if node.op is RESHAPE and node.inputs[0].inputs and not node.inputs[0].name:
        return word(node.inputs[0])
    if node.op is DIVIDE:
        total, count = node.inputs
        summed = (total.inputs[0] if total.op is RESHAPE else total).op.name == "sum"
        if summed and all(x.op in (CONSTANT, SIZE) for x in count.inputs or [count]):
            return "mean"
    if isinstance(node.op, Elementwise) and node.dtype.kind == "b":
        return "test"
    name = node.op.name.removeprefix("absorbing_").removeprefix("scipy_").removeprefix("math_")
    return _WORDS.get(name, name)


def subject_of(node: Node) -> str:
    while not node.about and node.op is IDENTITY:
        node = node.inputs[0]
    return node.about or about.value(node.name or word(node), node.serial)


def item_of(subject: str, row: Node) -> str:
    whole = about.stem(subject).removesuffix("_part").removesuffix("_items").removesuffix("_item")
    return about.value(f"{whole}_{'row' if row.ndim else 'item'}", row.serial)


def _is_current(node: Node) -> bool:
    """Whether `about` says what the node is. The user may have named it since."""
    if about.is_derivative(node.about):
        stem = about.stem(node.about)
        return not node.name or node.name.startswith(stem) or (node.name[:2] == "d_" and stem.endswith(node.name[1:]))
    return bool(node.about) and about.stem(node.about).endswith(about.stem(about.value(node.name, 0)))


def _returning(node: Node) -> str:
    """The function whose `return` line a node is from."""
    return origin.function_at(node.origin) if node.origin.text.startswith(("return ", "return(")) else ""


def _goals(graph: Graph) -> dict[Node, str]:
    """What each node's line computes: its variable, or the function that it returns from. "" if it is several."""
    goals: dict[Node, str] = {}
    outputs = set(graph.outputs)
    for node in reversed(graph.nodes):
        returning = _returning(node)
        if node.name and not returning:
            goals[node] = node.name
        elif node.about and not node.name and (not returning or node in outputs):
            goals[node] = about.stem(node.about)
        goal = goals.setdefault(node, returning)
        for source in node.inputs:
            if source.origin == node.origin and goals.setdefault(source, goal) != goal:
                goals[source] = returning
    return goals


def missing(graph: Graph) -> dict[Node, str]:
    """A subject for each of the graph's own nodes that has none."""
    nodes = [node for node in graph.nodes if node.op is not CONSTANT and node.op is not SIZE]
    if all(map(_is_current, nodes)):
        return {}
    goals, main = _goals(graph), origin.function_at(graph.outputs[0].origin) if graph.outputs else ""
    found: dict[Node, str] = {}
    words: dict[Node, str] = {}  # the name that each value has, or was first derived from
    for node in nodes:
        operand = next(filter(None, map(words.get, node.inputs)), "")
        is_view = node.op.view and node.op is not PART and (node.inputs[0].name or not node.inputs[0].inputs)
        stem = (operand if is_view else goals[node]) or operand
        words[node] = node.name or (stem if node.inputs else about.stem(node.about))
        if _is_current(node):
            continue
        if not node.name:
            stem = f"{stem}_{word(node)}" if stem else word(node)
        elif node.name in vars(np) and node.inputs and (function := origin.function_at(node.origin)) not in ("", main):
            stem = f"{function}_{node.name}"  # `mean` alone says little
        else:
            stem = node.name
        found[node] = about.value(stem, node.serial)
    return found


def _take_names_of_views(graph: Graph) -> None:
    """In `q = split(h @ w)`, the product is better called `q` than by the parameter of `split`."""
    users = graph.users() if graph.ops & {RESHAPE, TRANSPOSE} else {}
    for node in (node for node in graph.nodes if node.name and node.op in (RESHAPE, TRANSPOSE)):
        source = node.inputs[0]
        while source.op in (RESHAPE, TRANSPOSE) and not source.name and len(users[source]) == 1:
            source = source.inputs[0]
        if source.name and source.inputs and not source.about and len(users[source]) == 1:
            is_assigned = re.search(rf"\b{re.escape(source.name)}\b.*=", source.origin.text)
            source.name = source.name if is_assigned else node.name


def describe(graph: Graph) -> Graph:
    """Fill in `about`, in the bodies too."""
    _take_names_of_views(graph)
    for node, subject in missing(graph).items():
        if not about.is_derivative(node.about) and not node.type.parts:
            node.about = subject
    for node in graph.nodes if graph.ops & {SCAN, COND} else ():
        for body in node.bodies if node.op in (SCAN, COND) else ():
            carries = node.params.get("carries", 0)
            rows = range(carries, carries + node.params.get("sequences", 0))
            for i, (inside, outer) in enumerate(zip(body.inputs, node.inputs[node.op is COND :])):
                if i in rows and not inside.name:
                    inside.about = inside.about or item_of(subject_of(outer), inside)
                elif i >= rows.stop and outer.op not in (CONSTANT, SIZE):
                    inside.about = subject_of(outer)
            describe(body)
    return graph
