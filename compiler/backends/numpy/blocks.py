"""The ops that hold a sub-graph, as `for` loops and `if` statements."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import numpy as np

from gradfuse.compiler import tuning
from gradfuse.compiler.backends.numpy.statements import COMPOUND, Body, indented
from gradfuse.compiler.ir import Graph, Node, sizes
from gradfuse.compiler.ops import syntax
from gradfuse.compiler.ops.control.blocks import BLOCKS
from gradfuse.compiler.ops.control.when import WHEN
from gradfuse.compiler.ops.elementwise import Elementwise

_LONG_RUN = 256  # elements


@contextlib.contextmanager
def unbuffered() -> Iterator[None]:
    """NumPy copies broadcast operands into its buffers to get longer runs, which only slows runs that are long."""
    with np.errstate():
        np.setbufsize(_LONG_RUN)
        yield


def _has_long_runs(graph: Graph) -> bool:
    steps = [
        node for node in graph.nodes if isinstance(node.op, Elementwise) and node.type.nbytes >= tuning.STATEMENT_BYTES
    ]
    broadcasting = [node for node in steps if any(x.ndim and x.shape != node.shape for x in node.inputs)]
    return bool(broadcasting) and all(sizes.typical(node.shape[-1]) >= _LONG_RUN for node in broadcasting)


def _blocks(outer: Body, node: Node) -> int:
    scope, params = outer.scope, node.params
    graph: Graph = params["body"]
    size, step = scope.literal(params["size"]), params["step"]
    whole = [outer.expressions.read(source, weak=outer.expressions.is_python(source)) for source in node.inputs]
    outer.delete_dead()
    outer.lines += [""] * bool(outer.lines) + [
        f"# Fused: {step} of {size} at a time, so that the temporaries stay in cache."
    ]
    totals = {}
    for index, part in sorted(outer.parts(node).items()):
        name = totals[index] = outer.bind(part)
        dtype = syntax.dtype_name(part.dtype)
        if part.ndim:
            allocate = "np.zeros" if params["join"][index] is None else "np.empty"
            outer.emit(f"{name} = {syntax.call(allocate, scope.literal(part.shape), dtype)}", part.type)
        else:
            zero = part.dtype.type(0).item() if outer.expressions.is_python(part) else syntax.call(dtype, "0")
            outer.emit(f"{name} = {zero}")
    start, rows = scope.names.take("start"), scope.names.take("rows")

    def block(text: str, axis: int | None) -> str:
        return text if axis is None else syntax.subscript(text, *[":"] * axis, rows)

    length = scope.sizes[params["block"]] = scope.names.take(params["block"])
    scope.sizes_read.discard(params["block"])
    body = Body(scope, graph, list(map(block, whole, params["split"])))
    for index, total in totals.items():
        axis = params["join"][index]
        body.sinks[graph.outputs[index]] = (f"{total} += " if axis is None else f"{block(total, axis)} = ").__add__
    body.write().close()
    head = [f"{rows} = slice({start}, {start} + {step})"]
    if params["block"] in scope.sizes_read:
        head.append(f"{length} = min({step}, {size} - {start})")
    lines = [f"for {start} in range(0, {size}, {step}):", *indented([*head, *body.lines])]
    outer.lines += [f"with {scope.function(unbuffered)}():", *indented(lines)] if _has_long_runs(graph) else lines
    scope.names.release(start)
    return body.peak_bytes


def _when(outer: Body, node: Node) -> int:
    graph: Graph = node.params["body"]
    read, part = outer.expressions.read, outer.parts(node)[0]
    condition = outer.expressions.decided(node.inputs[0], node, "a rare case is tested for")
    inputs = [read(source, weak=outer.expressions.is_python(source)) for source in node.inputs[1:]]
    outer.delete_dead()
    name = outer.bind(part)
    zeros = syntax.call("np.zeros", outer.scope.literal(part.shape), syntax.dtype_name(part.dtype))
    outer.emit(f"{name} = {outer.scope.to_device(zeros)}", part.type)
    body = Body(outer.scope, graph, inputs)
    body.sinks[graph.outputs[0]] = f"{name}[...] = ".__add__
    body.write().close()
    quiet = ['with np.errstate(all="ignore"):', *indented(body.lines)]
    outer.lines += [f"if {condition}:", *indented(quiet)]
    return body.peak_bytes


COMPOUND[BLOCKS] = _blocks
COMPOUND[WHEN] = _when
