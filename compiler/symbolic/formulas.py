"""A function's value and gradient as formulas, from its own graph and adjoint."""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import sympy as sp

from gradfuse.compiler.autodiff import adjoint
from gradfuse.compiler.errors import BadTypeError, GradfuseError
from gradfuse.compiler.ir import (
    Array,
    Graph,
    Node,
    sizes,
)
from gradfuse.compiler.passes.cleanup import cse, dce, drop_marks
from gradfuse.compiler.passes.loops.tidy import merge_loops
from gradfuse.compiler.passes.stabilise import stabilise
from gradfuse.compiler.symbolic.algebra import too_large
from gradfuse.compiler.symbolic.evaluation import Evaluation, require_small
from gradfuse.compiler.tracing import trees
from gradfuse.compiler.tracing.program import ArgNums, Program, place_of, trace_program
from gradfuse.compiler.tracing.trees import describe

MOST_SYMBOLS = 500
MOST_OPERATIONS = 2_000  # in the trace


@dataclasses.dataclass
class Formulas:
    """The value's and the gradient's leaves, and the symbols that each of the gradient's belongs to."""

    program: Program
    values: list[Array]
    gradients: list[Array]
    symbols: list[Array]

    def nested(self, args: Sequence[Any]) -> tuple[Any, Any]:
        program, argnums = self.program, self.program.argnums
        value = program.value.build(iter(map(_unboxed, self.values)))
        if argnums is None:
            return value, None
        leaves = iter(map(_unboxed, self.gradients))
        chosen = argnums if isinstance(argnums, tuple) else (argnums,)
        parts = tuple(program.arguments[i].tree.build(leaves, statics=False, example=args[i]) for i in chosen)
        return value, parts if isinstance(argnums, tuple) else parts[0]


def _unboxed(array: Array) -> Any:
    return array.copy() if array.ndim else array.item()


def _is_symbolic(leaf: object) -> bool:
    """Integer and bool arrays keep their values, since they mostly serve as indices and masks."""
    return isinstance(leaf, trees.Spec) or np.asarray(leaf).dtype.kind in "fc"


def _require_few(leaves: list[Any]) -> None:
    shapes = [leaf.shape if isinstance(leaf, trees.Spec) else np.shape(leaf) for leaf in leaves if _is_symbolic(leaf)]
    if named := sorted(sizes.names_in(tuple(shapes))):
        raise GradfuseError(f"formulas need a number for the size {named[0]}", "Give it a small one, such as 3.")
    if (count := sum(map(math.prod, shapes))) > MOST_SYMBOLS:
        raise too_large(f"the arguments have {count:,} elements, and the limit is {MOST_SYMBOLS}")


def _traced(fn: Callable[..., Any], args: Sequence[Any], argnums: ArgNums, has_aux: bool) -> Program:
    try:
        return trace_program(fn, args, {}, argnums, has_aux, max_nodes=MOST_OPERATIONS)
    except GradfuseError as error:
        if not error.cause.startswith("the trace has passed"):
            raise
        refusal = too_large(f"the function runs more than {MOST_OPERATIONS:,} operations")
        refusal.origin = error.origin
        raise refusal from None


def element_names(path: str, shape: tuple[int, ...]) -> Iterator[str]:
    """`params['w']` gives params_w_0_0, params_w_0_1 and so on."""
    stem = "_".join(re.findall(r"\w+", path))
    return ("_".join([stem, *map(str, index)]) for index in np.ndindex(shape))


def _symbols(node: Node, path: str, taken: set[str]) -> Array:
    assumptions = {"f": {"real": True}, "i": {"integer": True}, "u": {"integer": True}}.get(node.dtype.kind, {})
    symbols = []
    for name in element_names(path, tuple(map(int, node.shape))):
        while name in taken:  # as when there is both an array x and a parameter x_0
            name += "_"
        taken.add(name)
        symbols.append(sp.Symbol(name, **assumptions))
    return np.fromiter(symbols, object, len(symbols)).reshape(node.shape)


def _graph(program: Program) -> Graph:
    """The graph of the value and the gradient. No pass that changes rounding runs, so numbers stay exact."""
    traced = program.graph
    values = traced.outputs[: len(program.value.paths())]
    graph = dce(cse(merge_loops(Graph(traced.inputs, traced.nodes, values))))
    require_small(graph)
    if program.argnums is not None:
        if program.value.kind != "leaf" or values[0].ndim or values[0].dtype.kind != "f":
            raise BadTypeError(
                f"{program.name} returns {describe(program.value, (node.type for node in values))}, "
                "and a gradient needs one real scalar",
                "Return a sum, or give argnums=None for the value alone.",
            )
        sources = [node for argument in program.differentiated for node in argument.leaves]
        graph, _ = adjoint.differentiate(graph.everywhere(stabilise), sources, {0: None})
    graph = cse(merge_loops(graph).everywhere(drop_marks)).everywhere(dce)
    require_small(graph)
    return graph


def _formulas(fn: Callable[..., Any], args: Sequence[Any], argnums: ArgNums, has_aux: bool) -> Formulas:
    leaves = trees.flatten(tuple(args))[0]
    _require_few(leaves)
    program = _traced(fn, args, argnums, has_aux)
    graph = _graph(program)
    paths = [path for argument in program.arguments for path in argument.tree.paths(argument.name)]
    taken: set[str] = set()
    given = {
        node: _symbols(node, path, taken) if _is_symbolic(leaf) else np.asarray(leaf)
        for node, path, leaf in zip(graph.inputs, paths, leaves, strict=True)
    }
    outputs = Evaluation(graph, list(given.values())).outputs
    count = len(program.value.paths())
    symbols = [given[node] for argument in program.differentiated for node in argument.leaves]
    return Formulas(program, outputs[:count], outputs[count:], symbols)


def formulas_of(fn: Callable[..., Any], args: Sequence[Any], argnums: ArgNums, has_aux: bool) -> Formulas:
    try:
        return _formulas(fn, args, argnums, has_aux)
    except GradfuseError as error:
        error.origin = error.origin if error.origin.file else place_of(fn)
        raise


def equations(found: Formulas, latex: bool) -> list[str]:
    """A line for each element of the value and of the gradient."""
    name = "_".join(re.findall(r"\w+", found.program.name))
    written = sp.latex if latex else str
    lines = []
    for path, array in zip(found.program.value.paths(name), found.values):
        for label, formula in zip(element_names(path, array.shape), array.flat):
            lines.append((_upright(label) if latex else label, written(formula)))
    for symbols, array in zip(found.symbols, found.gradients):
        for symbol, formula in zip(symbols.flat, array.flat):
            fraction = rf"\frac{{\partial\, {_upright(name)}}}{{\partial {written(symbol)}}}"
            lines.append((fraction if latex else f"d {name} / d {symbol}", written(formula)))
    if not latex:
        return [f"{left} = {right}" for left, right in lines]
    return [r"\begin{aligned}", " \\\\\n".join(f"{left} &= {right}" for left, right in lines), r"\end{aligned}"]


def _upright(name: str) -> str:
    return r"\mathrm{" + name.replace("_", r"\_") + "}"
