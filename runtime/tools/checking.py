"""`gf.check`: the compiled function against plain NumPy, the eager tape and central differences."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gradfuse.compiler.ir import Type
from gradfuse.compiler.tracing import program, tables, trees
from gradfuse.runtime.compiled import Compiled
from gradfuse.runtime.eager import taping
from gradfuse.runtime.tools.subject import aligned, compiled_form, require_values

_EVERY_ELEMENT = 16  # a larger parameter is probed along random directions instead
_DIRECTIONS = 3
_STEPS = 1e-6, 1e-8, 1e-4, 1e-10, 1e-2  # the later ones only where a kink or rounding spoils the first


class Tolerances(NamedTuple):
    """Bounds on relative errors."""

    value: float
    eager: float
    differences: float


_DOUBLE, _SINGLE = Tolerances(1e-9, 1e-8, 1e-5), Tolerances(1e-4, 1e-3, 2e-3)


class Row(NamedTuple):
    parameter: str
    type: str
    norm: float
    eager: float
    differences: float
    ok: bool


@dataclass(frozen=True)
class Report:
    """Relative errors of the value, and of each parameter's gradient."""

    value_error: float
    rows: list[Row]
    tolerances: Tolerances

    @property
    def ok(self) -> bool:
        return self.value_error <= self.tolerances.value and all(row.ok for row in self.rows)

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        def verdict(ok: bool) -> str:
            return "ok" if ok else "FAILED"

        table = [("parameter", "type", "|gradient|", "vs eager", "vs differences", "")]
        table += [
            (r.parameter, r.type, f"{r.norm:.3g}", f"{r.eager:.1e}", f"{r.differences:.1e}", verdict(r.ok))
            for r in self.rows
        ]
        lines = aligned(table) if self.rows else []
        lines.append(f"value vs NumPy: {self.value_error:.1e}  {verdict(self.value_error <= self.tolerances.value)}")
        if any(not row.ok and row.eager <= self.tolerances.eager for row in self.rows):
            lines.append("Differences also disagree at a kink or jump, and through gf.stop_gradient or a custom rule.")
        return "\n".join([*lines, f"check {'passed' if self.ok else 'FAILED'}"])

    __repr__ = __str__


def _double(x: object) -> Any:
    array = np.asarray(x)
    return array.astype(np.result_type(array, np.float64)) if array.dtype.kind in "fc" else array.copy()


def _labelled_like(x: Any, example: Any) -> Any:
    return type(example)(x, example.index, name=example.name) if tables.is_labelled(example) else x[()]


def norm(x: object) -> float:
    """The 2-norm, scaled so that the squares neither overflow nor underflow."""
    magnitudes = np.abs(_double(x) + 0.0)
    top = float(magnitudes.max(initial=0))
    return top * float(np.linalg.norm(magnitudes / top)) if 0 < top < math.inf else top


def _error(found: object, expected: object, floor: float) -> float:
    found, expected = _double(found) + 0.0, _double(expected) + 0.0
    if found.shape != expected.shape:
        return math.inf
    same = (found == expected) | (np.isnan(found) & np.isnan(expected))
    gap = norm(np.where(same, 0, found - expected))
    error = gap and gap / max(norm(np.where(np.isfinite(expected), expected, 0)), floor, 1e-300)
    return math.inf if math.isnan(error) else error


def _directions(x: Any, rng: np.random.Generator) -> Iterator[Any]:
    units = (1, 1j) if x.dtype.kind == "c" else (1,)
    sizes = np.where(np.isfinite(x), np.abs(x), 0)
    scale = norm(sizes) / math.sqrt(max(x.size, 1)) or 1.0
    if x.size <= _EVERY_ELEMENT:
        return (scale * unit * row.reshape(x.shape) for row in np.eye(x.size) for unit in units)
    return (scale * unit * rng.standard_normal(x.shape) for _ in range(_DIRECTIONS) for unit in units)


def _difference_error(at: Callable[[Any], float], x: object, g: object, floor: float, bound: float) -> float:
    """The largest error of the gradient `g` along any direction, each at the step that suits it best."""
    worst, size = 0.0, max(norm(g), floor)
    for direction in _directions(x, np.random.default_rng(0)):
        slope, best = float(np.sum(g * direction).real), math.inf
        length = norm(direction) / math.sqrt(np.count_nonzero(direction))
        for step in _STEPS:
            high, low = at(x + step * direction), at(x - step * direction)
            rounding = 4 * np.finfo(float).eps * (abs(high) + abs(low)) / max(step, _STEPS[0])
            error = abs((high - low) / (2 * step) - slope) / (size * length + rounding / bound + 1e-300)
            best = min(best, error)  # a NaN is never smaller
            if best <= bound:
                break
        worst = max(worst, best)
    return worst


def check(fn: Callable[..., Any], *args: object, **options: object) -> Report:
    """Compare a function's compiled value with plain NumPy's, and its gradient with eager and central differences.

    `fn` is a compiled function, or a plain one with `gf.compile`'s options. Print the report, or read its `.ok`.
    """
    require_values(args, "a check")
    compiled = compiled_form(fn, args, options)
    with np.errstate(all="ignore"):
        return _check(compiled, args)


def _check(compiled: Compiled, args: tuple[Any, ...]) -> Report:
    plain, options = compiled._dispatcher.plain(), compiled._options
    found = trees.flatten(compiled.value(*args))[0]
    result = plain(*trees.map_leaves(taping.private_copy, args))
    expected = trees.flatten(program.with_float_value(result, options.has_aux))[0]
    tolerances = _SINGLE if compiled._first.single else _DOUBLE
    errors = [_error(a, b, floor=1e-3) for a, b in zip(found, expected)]
    value_error = max(errors, default=0.0) if len(found) == len(expected) else math.inf
    if options.argnums is None:
        return Report(value_error, [], tolerances)

    # A result that is not a scalar is checked through its product with a random cotangent.
    outputs, tree = trees.flatten(compiled.value(*args)[0] if options.has_aux else compiled.value(*args))
    scalar, rng = not compiled._first.no_gradient, np.random.default_rng(0)
    weights = [np.float64(1) if scalar else rng.standard_normal(np.shape(output)) for output in outputs]
    gradient = (
        compiled.value_and_grad(*args)[1]
        if scalar
        else compiled.backward(compiled.forward(*args)[1], tree.build(iter(weights)))
    )

    def projected(result: Any) -> Any:
        parts = trees.flatten(program.with_float_value(result[0] if options.has_aux else result, False))[0]
        return sum((np.sum(np.real(part * weight)) for part, weight in zip(parts, weights)), np.float64(0))

    eager = taping.value_and_grad(lambda *given: projected(program.call_routed(plain, given, {})), options.argnums)
    ours, theirs = trees.flatten(gradient)[0], trees.flatten(eager(*args)[1])[0]
    floor = tolerances.eager * norm([norm(g) for g in theirs])  # a gradient that should be 0 is rounding error
    exact = list(trees.map_leaves(lambda x: x if type(x) is float else _labelled_like(_double(x), x), args))
    names, rows = program.argument_names(plain, len(args)), list[Row]()
    for position in program.positions(program.checked_argnums(options.argnums, len(args))):
        leaves, nesting = trees.flatten(exact[position])
        for i, path in enumerate(nesting.paths(names[position])):

            def at(
                x: object, position: int = position, nesting: Any = nesting, leaves: Any = leaves, i: int = i
            ) -> float:
                moved = nesting.build(
                    iter([*leaves[:i], _labelled_like(x, leaves[i]), *leaves[i + 1 :]]), example=exact[position]
                )
                given = (*exact[:position], moved, *exact[position + 1 :])
                try:
                    return float(projected(plain(*trees.map_leaves(taping.private_copy, given))))
                except (ArithmeticError, ValueError):  # the step left the function's domain
                    return math.nan

            g, reference = ours[len(rows)], theirs[len(rows)]
            to_eager = _error(g, reference, floor)
            to_differences = _difference_error(at, np.asarray(leaves[i]), _double(g), floor, tolerances.differences)
            ok = to_eager <= tolerances.eager and to_differences <= tolerances.differences
            rows.append(Row(path, str(Type(g.shape, g.dtype)), norm(g), to_eager, to_differences, ok))
    return Report(value_error, rows, tolerances)
