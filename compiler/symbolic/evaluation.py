"""Run a graph on formulas. A value is an object array of them, or an ordinary array where it is known."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import sympy as sp

from gradfuse.compiler.errors import GradfuseError
from gradfuse.compiler.ir import Array, Graph, Node, interpret, sizes
from gradfuse.compiler.ops.basic import GUARD, PART, Identity
from gradfuse.compiler.ops.contract import Contract, terms
from gradfuse.compiler.ops.control.custom import Custom
from gradfuse.compiler.ops.control.scan import SCAN
from gradfuse.compiler.ops.elementwise import CAST, Elementwise
from gradfuse.compiler.ops.opaque import NONZERO
from gradfuse.compiler.symbolic import forms
from gradfuse.compiler.symbolic.algebra import MOST_PARTS_IN_ALL, MOST_STEPS, Algebra, as_formulas, too_large
from gradfuse.compiler.symbolic.arrays import ARRAY_FORMS, MOVES, move
from gradfuse.compiler.symbolic.exact import Formula

_ARITHMETIC = frozenset({"sum", "prod", "log", "sqrt", *forms.DIRECT})  # kept exact on known numbers too


def _elements(shape: sizes.Shape) -> int:
    return math.prod(size for size in shape if isinstance(size, int))


def _steps(graph: Graph) -> int:
    """A count from the sizes alone, which is never more than what evaluating the graph would spend."""
    total = 0
    for node in graph.nodes:
        if node.op.bodies:
            repeats = 1 if node.parameter_sizes() else int(node.op.repeats(node))
            total += repeats * (1 + sum(map(_steps, node.bodies)))
        elif isinstance(node.op, Contract):
            left, right, _ = terms(node.params["spec"])
            lengths = dict(zip(left + right, node.inputs[0].shape + node.inputs[1].shape))
            total += _elements(tuple(lengths.values()))
        elif isinstance(node.op, Elementwise):
            total += _elements(node.shape)
        if _elements(node.shape) > MOST_STEPS:
            error = too_large(f"an array has more than {MOST_STEPS:,} elements")
            error.origin = node.origin
            raise error
    return total


def require_small(graph: Graph) -> None:
    if (steps := _steps(graph)) > MOST_STEPS:
        raise too_large(f"they take at least {steps:,} operations on single elements, and the limit is {MOST_STEPS:,}")


def _is_known(value: Any) -> bool:
    return all(map(_is_known, value)) if isinstance(value, tuple) else value.dtype != object


def _no_formula(what: str) -> GradfuseError:
    return GradfuseError(f"gradfuse has no formula for {what}", "Leave that step out, or read the generated source.")


def _is_real(graph: Graph) -> bool:
    return all(node.dtype.kind != "c" for node in graph.walk())


class Evaluation:
    """One run of a graph."""

    def __init__(self, graph: Graph, arguments: Sequence[Array]) -> None:
        self.algebra = Algebra(_is_real(graph))
        self._conditions: list[Formula] = []
        self._sizes: dict[str, int] = {}
        with np.errstate(all="ignore"):
            self.outputs = self._finished([as_formulas(value) for value in self._run(graph, arguments)])

    def _finished(self, arrays: list[Array]) -> list[Array]:
        """The results in full, and undefined wherever Python would have decided otherwise than on the example."""
        algebra = self.algebra
        condition = algebra.checked(sp.And(*self._conditions))

        def restricted(formula: Formula) -> Formula:
            return forms.choose(condition, formula, sp.nan)

        def mapped(form: forms.Form) -> list[Array]:
            return [np.fromiter(map(form, x.flat), object, x.size).reshape(x.shape) for x in arrays]

        arrays = mapped(restricted)
        parts = sum(algebra.extent(formula).parts for array in arrays for formula in array.flat)
        if parts > MOST_PARTS_IN_ALL:
            raise too_large(f"together they have more than {MOST_PARTS_IN_ALL:,} symbols, numbers and operations")
        return mapped(algebra.written_out)

    def _run(self, graph: Graph, arguments: Sequence[Array]) -> list[Array]:
        values = dict(zip(graph.inputs, arguments, strict=True))
        for node in graph.nodes:
            if node not in values:
                try:
                    values[node] = self._step(node, [values[source] for source in node.inputs])
                except GradfuseError as error:
                    error.origin = node.origin if node.origin.file and not node.op.bodies else error.origin
                    raise
        return [values[node] for node in graph.outputs]

    def _step(self, node: Node, inputs: list[Any]) -> Any:
        op = node.op
        if op is PART or isinstance(op, Identity | Custom):
            return op.evaluate(*inputs, **node.params)
        params = {key: sizes.substitute(value, self._sizes) for key, value in node.params.items()}
        if op is SCAN:
            return self._scan(node, inputs, **params)
        if all(map(_is_known, inputs)) and not (node.type.inexact and op.name in _ARITHMETIC):
            return interpret.step(node, inputs, self._sizes)
        if op.name in MOVES:
            arrays = inputs[: MOVES[op.name]]
            positions = inputs[len(arrays) :]
            if not all(map(_is_known, positions)):
                raise _no_formula("an index that depends on the symbols")
            return move(self.algebra, op, list(map(as_formulas, arrays)), positions, params)
        arrays = list(map(as_formulas, inputs))
        if op is GUARD:
            return self._guard(node, arrays[0])
        if isinstance(op, Elementwise):
            return self._elementwise(node, arrays, params)
        if op.name in ARRAY_FORMS and (node.dtype.kind != "b" or op.name in ("any", "all")):
            return ARRAY_FORMS[op.name](self.algebra, *arrays, **params)
        if op is NONZERO:
            raise GradfuseError(
                "a mask that depends on the symbols gives no fixed formula", "Use np.where(mask, a, b)."
            )
        raise _no_formula(op.describe(**node.params))

    def _elementwise(self, node: Node, arrays: list[Array], params: dict[str, Any]) -> Array:
        name = node.op.name
        if node.op is CAST:
            return self.algebra.each(self._cast_form(node), *arrays)
        logical = node.inputs[-1].dtype.kind == "b"
        if (forms.LOGICAL.get(name) if logical else forms.form_of(name)) is None:
            raise _no_formula(node.op.describe(**node.params))
        form = forms.LOGICAL[name] if logical else self.algebra.form(name)
        try:
            return self.algebra.each(functools.partial(form, **params), *arrays)
        except (TypeError, ValueError) as error:  # such as an ordering of complex numbers
            raise _no_formula(f"{name} of these values: {error}") from None

    def _cast_form(self, node: Node) -> forms.Form:
        source, target = node.inputs[0].dtype.kind, node.dtype.kind
        if (source == "b") != (target == "b"):
            return forms.indicator if source == "b" else lambda x: self.algebra.apply(sp.Ne, x, sp.S.Zero)
        if source == "f" and target in "iu":
            return functools.partial(self.algebra.apply, forms.truncated)
        return lambda x: x

    def _guard(self, node: Node, found: Array) -> Array:
        def holds(value: Formula, expected: Formula) -> Formula:
            if node.inputs[0].dtype.kind == "b":
                return value if expected else ~value
            return self.algebra.apply(sp.Eq, value, expected)

        self._conditions += self.algebra.each(holds, found, as_formulas(node.params["expected"].array)).flat
        return np.True_

    def _scan(
        self, node: Node, inputs: list[Array], body: Graph, carries: int, sequences: int, length: int, **rest: object
    ) -> tuple[Array, ...]:
        state, shared = inputs[:carries], inputs[carries + sequences :]
        rows: list[list[Array]] = [[] for _ in range(length)]
        for i in reversed(range(length)) if rest["reverse"] else range(length):
            self.algebra.spend(1)
            given = [sequence[i, ...] for sequence in inputs[carries : carries + sequences]]
            results = self._run(body, [*state, *given, *shared])
            state, rows[i] = results[:carries], results[carries:]
        if not length:
            empty = node.type.parts[carries:]
            return (*state, *(np.empty(sizes.substitute(part.shape, self._sizes), part.dtype) for part in empty))
        return (*state, *(np.stack(part if _is_known(part) else list(map(as_formulas, part))) for part in zip(*rows)))
