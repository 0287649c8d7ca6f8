"""`gf.check`: the compiled function against plain NumPy, the eager tape and central differences."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from gradfuse.compiler import origin
from gradfuse.compiler.ir import Array, Type
from gradfuse.compiler.tracing import foreign_arrays, program, table, tables, trees
from gradfuse.compiler.tracing.trees import Nested
from gradfuse.runtime import observers, tracebacks
from gradfuse.runtime.compiled import Compiled
from gradfuse.runtime.dispatch import Args, eagerly_again
from gradfuse.runtime.eager import taping
from gradfuse.runtime.modules import Loaded
from gradfuse.runtime.stats import Stats
from gradfuse.runtime.tools import differences, inner
from gradfuse.runtime.tools.differences import double, norm, relative_error
from gradfuse.runtime.tools.rewinding import Rewinder
from gradfuse.runtime.tools.subject import aligned, compiled_form, require_values
from gradfuse.runtime.variant import Options

_UNUSED = "The result does not depend on any parameter. Does the function read another copy of them?"
_CONSTANT = "The result does not depend on any argument."
_NOT_FINITE = "The result holds no finite number, so nothing can be compared."
_UNSTEADY = "Two calls from the same state differ: the function reads an iterator, a clock or the like. Pass that in."
_FLAT = "The gradient is 0 or lost in rounding, here and nearby, so a wrong one would not show. Try other arguments."
_VALUE_ALONE = "The module has no gradient, and without its plain function there is nothing to hold its value against."
_NEARBY = 0.05  # relative to a parameter's size, or to 1


class Tolerances(NamedTuple):
    """Bounds on relative errors."""

    value: float
    eager: float
    differences: float


_DOUBLE, _SINGLE = Tolerances(1e-9, 1e-8, 1e-5), Tolerances(1e-4, 1e-3, 2e-3)
_NARROW = {"bfloat16": Tolerances(5e-2, 1e-1, 1e-1), "float16": Tolerances(1e-2, 2e-2, 2e-2)}


class Row(NamedTuple):
    parameter: str
    type: str
    norm: float
    eager: float
    differences: float
    ok: bool
    sharp: bool = True  # whether differences would have shown a wrong gradient
    nearby: bool = False  # they would not at the arguments, so this is for another point

    @property
    def verdict(self) -> str:
        if self.ok and not self.sharp:
            return "too small to check" if self.norm else "zero"
        return ("ok" if self.ok else "FAILED") + " at a point nearby" * self.nearby


@dataclass(frozen=True)
class Report:
    """Relative errors of the value, and of each parameter's gradient."""

    value_error: float
    rows: list[Row]
    tolerances: Tolerances
    void: str = ""  # why the comparison proves nothing
    inside: list[tuple[str, Report]] = field(default_factory=list)  # for the derivatives that the function takes
    approximate: tuple[str, ...] = ()  # the lines whose derivatives are themselves differences
    saved: bool = False  # then the module's other functions stand in for NumPy and the eager tape

    @property
    def ok(self) -> bool:
        parts = [row.ok for row in self.rows] + [report.ok for _, report in self.inside]
        return not self.void and self.value_error <= self.tolerances.value and all(parts)

    def __bool__(self) -> bool:
        return self.ok

    def _lines(self) -> list[str]:
        cells = [("parameter", "type", "|gradient|", "vs backward" if self.saved else "vs eager", "vs differences", "")]
        cells += [
            (r.parameter, r.type, f"{r.norm:.3g}", f"{r.eager:.1e}", f"{r.differences:.1e}", r.verdict)
            for r in self.rows
        ]
        lines = aligned(cells) if self.rows else []
        verdict = "ok" if self.value_error <= self.tolerances.value else "FAILED"
        lines.append(f"value vs {'value_and_grad' if self.saved else 'NumPy'}: {self.value_error:.1e}  {verdict}")
        if any(not row.ok and row.eager <= self.tolerances.eager for row in self.rows):
            lines.append("Differences also disagree at a kink or jump, and through gf.stop_gradient or a custom rule.")
        lines += [f"approximate at {line}: gf.black_box takes differences there" for line in self.approximate]
        lines += [self.void] if self.void else []
        for title, report in self.inside:
            lines += [f"{title}:", *(f"  {line}" for line in report._lines())]
        return (
            lines if self.rows or self.inside or self.void else [*lines, "No gradient is taken, so none was checked."]
        )

    def __str__(self) -> str:
        return "\n".join([*self._lines(), f"check {'passed' if self.ok else 'FAILED'}"])

    __repr__ = __str__


@tracebacks.shortened
def check(fn: Callable[..., Nested], *args: object, **options: object) -> Report:
    """Compare a function's compiled value with plain NumPy's, and its gradient with eager and central differences.

    `fn` is a compiled function, or a plain one with `gf.compile`'s options. Print the report, or read its `.ok`.
    Derivatives that `fn` takes are checked too. Every call starts from the same state, which is left as it was.
    A loaded module has only its own value to be held against.
    """
    require_values(args := foreign_arrays.converted(args), "a check")
    if isinstance(fn, Loaded) and not options:
        with np.errstate(all="ignore"):
            return _SavedCheck(fn, args).report(args)
    rewound = Rewinder(fn, args)
    with rewound.rewinding():
        compiled = compiled_form(fn, args, options)
    with np.errstate(all="ignore"):
        return _Check(compiled, rewound).report(args)


def _labelled_like(x: Array, example: Array) -> Array:
    if table.is_subclassed(example):
        vars(made := np.asarray(x).view(type(example))).update(vars(example))
        return made
    return type(example)(x, example.index, name=example.name) if tables.is_labelled(example) else x[()]


def _doubled(x: Array) -> Array:
    return x if type(x) is float else _labelled_like(double(x), x)


def _numbers(result: Nested) -> list[Array]:
    leaves, tree = trees.flatten(result, numbers=True, opens=trees.ALL)
    others = (part.cls.value for _, part in tree.walk() if part.kind == "static")
    return leaves + [x @ np.cos(np.arange(x.shape[-1])) for x in others if hasattr(type(x), "tocsr")]


def _value_error(found: Nested, expected: Nested) -> float:
    ours, theirs = _numbers(found), _numbers(expected)
    errors = [relative_error(a, b, floor=1e-3) for a, b in zip(ours, theirs)]
    return max(errors, default=0.0) if len(ours) == len(theirs) else math.inf


class _Check:
    compiled: Compiled | Loaded
    rewound: Callable[..., Nested]
    rounds_to_single = False  # whether `plain` does, whatever it is given

    def __init__(self, compiled: Compiled, rewound: Rewinder) -> None:
        self.compiled, self.rewound = compiled, lambda *call: foreign_arrays.converted(rewound(*call))
        self.plain, self.options = compiled._dispatcher.plain(), compiled._options
        self.tolerances = _NARROW.get(self.options.autocast or "", _SINGLE if compiled._first.single else _DOUBLE)
        if compiled.stats.approximate:  # rounding in the differences depends on the order of the work
            self.tolerances = self.tolerances._replace(eager=self.tolerances.differences)
        self.scalar = not compiled._first.no_gradient
        self.stats: Stats | None = compiled.stats

    def report(self, args: Args) -> Report:
        inside: list[tuple[str, Report]] = []

        def visit(found: inner.Inner) -> None:
            fn = found.fn._dispatcher.plain() if isinstance(found.fn, Compiled) else found.fn
            title = f"the derivative of {program.name_of(fn)} at {origin.caller().label}"
            inside.append((title, check(found.fn, *found.args, **found.options)))

        with observers.observing(inner.finding(visit)):
            expected = self.rewound(self.plain, *args)
        found = [self.rewound(self.compiled.value, *args)]
        if self.scalar:
            found.append(self.rewound(self.compiled.value_and_grad, *args)[0])
        report = Report(max(_value_error(value, expected) for value in found), [], self.tolerances, inside=inside)
        report = replace(report, approximate=tuple(note.line for note in self.stats.approximate) if self.stats else ())
        if _value_error(self.rewound(self.plain, *args), expected) > self.tolerances.value:
            return replace(report, void=_UNSTEADY)
        if not any(np.isfinite(double(x)).any() for x in _numbers(self._without_aux(expected))):
            return replace(report, void=_NOT_FINITE)
        if self.options.argnums is not None:
            return self._with_rows(report, args)
        if isinstance(self.compiled, Loaded):
            return replace(report, void=_VALUE_ALONE)
        graph = self.compiled.graph
        read = {*graph.outputs, *(source for node in graph.nodes for source in node.inputs)}
        return replace(report, void=_CONSTANT if graph.inputs and read.isdisjoint(graph.inputs) else "")

    def _without_aux(self, result: Nested) -> Nested:
        return program.with_float_value(result[0] if self.options.has_aux else result, False)

    def _with_rows(self, report: Report, args: Args) -> Report:
        rows, unused = self._rows(args), set(self.stats.disconnected if self.stats else ())
        blind = [i for i, row in enumerate(rows) if row.ok and not row.sharp and row.parameter not in unused]
        if blind and all(row.ok for row in rows):
            with contextlib.suppress(Exception):  # the function may refuse that point, in any way that it likes
                moved = self._rows(self._nearby(args))
                for i in blind:
                    if moved[i].sharp and math.isfinite(moved[i].differences):
                        rows[i] = moved[i]._replace(nearby=True)
        if any(row.sharp or not row.ok for row in rows):
            return replace(report, rows=rows)
        return replace(report, rows=rows, void=_UNUSED if len(unused) == len(rows) else _FLAT)

    def _chosen(self, args: Args) -> tuple[int, ...]:
        return program.positions(program.checked_argnums(self.options.argnums, len(args)))

    def _nearby(self, args: Args) -> Args:
        rng = np.random.default_rng(0)

        def moved(x: Array) -> Array:
            values = np.asarray(x)
            shift = _NEARBY * np.where(values == 0, 1, np.abs(values)) * rng.uniform(0.5, 1, values.shape)
            result = np.array(values + shift, values.dtype)
            if tables.is_labelled(x) or not isinstance(x, np.ndarray):
                return result.item() if type(x) in (float, complex) else _labelled_like(result, x)
            return result

        return tuple(
            trees.map_leaves(moved, arg, trees.ALL) if i in self._chosen(args) else arg for i, arg in enumerate(args)
        )

    def _rows(self, args: Args) -> list[Row]:
        """A result that is not a real scalar is checked through its product with a random cotangent."""
        compiled, tolerances, rng = self.compiled, self.tolerances, np.random.default_rng(0)
        outputs, tree = trees.flatten(self._without_aux(self.rewound(compiled.value, *args)))

        def drawn(like: Array) -> Array:
            real, imaginary = rng.standard_normal((2, *np.shape(like)))
            return real + 1j * imaginary if np.iscomplexobj(like) else real

        def pulled(*given: Nested) -> Nested:
            return compiled.backward(compiled.forward(*given)[1], tree.build(iter(weights)))

        def projected(result: Nested) -> Array:
            parts = trees.flatten(self._without_aux(result))[0]
            return sum((np.sum(np.real(part * weight)) for part, weight in zip(parts, weights)), np.float64(0))

        def at(given: Callable[[Array], Args], x: Array) -> float:
            try:
                return float(projected(self.rewound(self.plain, *given(x))))
            except (ArithmeticError, ValueError):  # the step left the function's domain
                return math.nan

        scalar = self.scalar
        weights = [np.float64(1) if scalar else drawn(output) for output in outputs]
        ours = self.rewound(compiled.value_and_grad, *args)[1] if scalar else self.rewound(pulled, *args)
        eager = taping.value_and_grad(
            lambda *a: projected(program.call_routed(self.plain, a, {})), self.options.argnums
        )
        theirs = self._leaves(
            self.rewound(pulled, *args)
            if isinstance(compiled, Loaded)
            else self.rewound(lambda *given: eagerly_again(eager, given, {}), *args)[1]
        )
        # A gradient that should be 0 is rounding error.
        floor = min(tolerances.eager, _SINGLE.eager) * norm([norm(g) for g in theirs])
        rows = []
        for (path, x, given), g, reference in zip(self._parameters(args), self._leaves(ours), theirs, strict=True):
            to_eager = relative_error(g, reference, floor)
            error, sharp = differences.compare(
                functools.partial(at, given), x, double(g), floor, tolerances.differences, self.rounds_to_single
            )
            ok = to_eager <= tolerances.eager and error <= tolerances.differences
            rows.append(Row(path, str(Type(g.shape, g.dtype)), norm(g), to_eager, error, ok, sharp))
        return rows

    def _leaves(self, gradient: Nested) -> list[Array]:
        parts = gradient if isinstance(self.options.argnums, tuple | list) else [gradient]
        return [leaf for part in parts for leaf in program.opened(part)[0]]

    def _parameters(self, args: Args) -> Iterator[tuple[str, Array, Callable[[Array], Args]]]:
        """Each one's path, its value in double precision, and a function that puts another among the arguments."""
        exact = tuple(
            trees.map_leaves(_doubled, arg, trees.ALL if i in self._chosen(args) else None)
            for i, arg in enumerate(args)
        )
        names = program.argument_names(self.plain, len(args))

        def given(position: int, i: int, x: Array) -> Args:
            leaves, nesting = program.opened(exact[position])
            leaves[i] = _labelled_like(x, leaves[i])
            return (*exact[:position], nesting.build(iter(leaves), example=exact[position]), *exact[position + 1 :])

        for position in self._chosen(args):
            leaves, nesting = program.opened(exact[position])
            for i, path in enumerate(nesting.paths(names[position])):
                yield path, np.asarray(leaves[i]), functools.partial(given, position, i)


class _SavedCheck(_Check):
    """Differences are taken of the module's own value, in the precision that it was compiled for."""

    def __init__(self, module: Loaded, args: Args) -> None:
        examples = program.opened(args)[0]

        @functools.wraps(module.value, updated=())
        def plain(*given: Nested) -> Nested:
            pairs = iter(examples)
            return self.rewound(
                module.value, *trees.map_leaves(lambda x: _typed_like(x, next(pairs)), given, trees.ALL)
            )

        self.compiled, self.plain, self.stats = module, plain, None
        self.rewound = lambda function, *given: foreign_arrays.converted(function(*given))
        self.options = Options(module._argnums, module._has_aux)
        result = self._without_aux(self.rewound(module.value, *args))
        self.scalar = module._argnums is not None and getattr(result, "shape", None) == () and result.dtype.kind == "f"
        self.rounds_to_single = any(np.asarray(x).dtype.char in "fF" for x in (*examples, *_numbers(result)))
        self.tolerances = _SINGLE if self.rounds_to_single else _DOUBLE

    def report(self, args: Args) -> Report:
        return replace(super().report(args), saved=True)


def _typed_like(x: Array, example: Array) -> Array:
    if type(example) in (float, complex):
        return type(example)(x)
    array = np.array(x, example.dtype)
    return array if isinstance(example, np.ndarray) else _labelled_like(array, example)
