"""`gf.diagnose`: the health of each parameter's gradient, and where an inf or NaN comes from."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gradfuse.compiler.errors import BadTypeError, GradfuseError
from gradfuse.compiler.ir import Type
from gradfuse.compiler.tracing import attempts, program, trees
from gradfuse.compiler.tracing.captured.watch import Watch
from gradfuse.compiler.tracing.program import ArgNums
from gradfuse.runtime import progress, tracebacks
from gradfuse.runtime.compiled import Compiled
from gradfuse.runtime.tools.diagnosis.blame import non_finite
from gradfuse.runtime.tools.diagnosis.search import Cause, first_cause
from gradfuse.runtime.tools.differences import norm
from gradfuse.runtime.tools.subject import aligned, compiled_form, require_values, run_once
from gradfuse.runtime.variant import Variant

VANISHING, EXPLODING = 1e-7, 1e4


class Parameter(NamedTuple):
    """One leaf's gradient. `flag` is "non-finite", "disconnected", "vanishing", "exploding" or ""."""

    path: str
    type: str
    norm: float
    non_finite: float  # the share of its elements, from 0 to 1
    flag: str


def _percent(share: float) -> str:
    return ">99.9%" if 0.999 < share < 1 else f"{100 * share:.3g}%"


@dataclass(frozen=True)
class Diagnosis:
    value: Any  # the function's result, without its aux
    parameters: list[Parameter]
    non_finite: list[str]  # which of "value", "gradient" and "aux" hold an inf or NaN
    cause: Cause | None
    vanishing: float
    exploding: float
    notes: list[str]

    @property
    def ok(self) -> bool:
        """Whether everything is finite. The other flags are warnings: see `flagged`."""
        return not self.non_finite

    @property
    def flagged(self) -> list[Parameter]:
        return [parameter for parameter in self.parameters if parameter.flag]

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        lines = [f"value: {self.value:.6g}"] if isinstance(self.value, np.number) else []
        if self.parameters:
            table = [("parameter", "type", "|gradient|", "non-finite", "")]
            table += [(p.path, p.type, f"{p.norm:.3g}", _percent(p.non_finite), p.flag) for p in self.parameters]
            lines += aligned(table, right=(2, 3))
            lines.append(f"A norm below {self.vanishing:g} is vanishing, and one above {self.exploding:g} exploding.")
        lines += self.notes
        if self.ok:
            flagged = f"; {len(self.flagged)} of {len(self.parameters)} parameters flagged" * bool(self.flagged)
            return "\n".join([*lines, f"everything is finite{flagged}"])
        lines += ["", f"NOT FINITE: the {' and the '.join(self.non_finite)}"]
        return "\n".join([*lines, *[str(self.cause)] * (self.cause is not None)])

    __repr__ = __str__


def _parameter(path: str, gradient: Any, connected: bool, vanishing: float, exploding: float) -> Parameter:
    size, bad = norm(gradient), non_finite(gradient)
    if bad is not None:
        flag = "non-finite"
    elif not gradient.size:
        flag = ""
    elif not connected:
        flag = "disconnected"
    else:
        flag = "exploding" if size > exploding else "vanishing" if size < vanishing else ""
    share = 0.0 if bad is None else float(np.mean(bad))
    return Parameter(path, str(Type(gradient.shape, gradient.dtype)), size, share, flag)


def _paths(variant: Variant, argnums: ArgNums, gradient: Any) -> list[str]:
    """The gradient nests as its arguments did when they were traced, whatever order a dict has in this call."""
    checked = program.checked_argnums(argnums, len(variant.parameters))
    parts = zip(program.positions(checked), gradient if isinstance(checked, tuple) else (gradient,))
    return [path for position, part in parts for path in trees.flatten(part)[1].paths(variant.parameters[position])]


def _search(compiled: Compiled, args: tuple[Any, ...], result: Any, gradient: object) -> Cause | str:
    """The cause of the infs and NaNs, or why none was found."""
    options = compiled._options
    try:
        fn = compiled._traceable("The cause cannot be looked for without the function's trace.")
    except GradfuseError as error:
        return f"{error.cause}. Pass the plain function to find the cause."
    with progress.compiling(program.name_of(fn), "tracing again, to look for the inf or NaN"):
        watch = Watch(snapshot=True)
        trace = functools.partial(
            program.trace_program, fn, args, {}, options.argnums, options.has_aux, watch, options.max_nodes
        )
        traced = attempts.attempted(trace, watch, progress.stage)
    results = len(traced.graph.outputs)
    gradients = sum(len(argument.leaves) for argument in traced.differentiated)
    values = len(traced.value.paths())
    # The compiled code can be finite where the trace is not, and then that part is not to be explained.
    wanted = [*range(values)] * _is_bad(result[0] if options.has_aux else result)
    wanted += [*range(results, results + gradients)] * _is_bad(gradient)
    cause = first_cause(traced, trees.flatten(args)[0], wanted or range(values, results))
    return cause or (
        "Run op by op, as it is written, the function gives no such inf or NaN. "
        "The compiled code rounds and orders its work differently; try optimize=False."
    )


def _is_bad(nested: object) -> bool:
    return any(non_finite(leaf) is not None for leaf in trees.flatten(nested)[0])


@tracebacks.shortened
def diagnose(
    fn: Callable[..., Any], *args: object, vanishing: float = VANISHING, exploding: float = EXPLODING, **options: object
) -> Diagnosis:
    """Look at each parameter's gradient and, if anything is not finite, find the op that made it so.

    `fn` is a compiled function, or a plain one with `gf.compile`'s options. A gradient is flagged if its norm is
    below `vanishing` or above `exploding`. Print the result, or read its `.ok`, `.parameters` and `.cause`.
    """
    if not all(isinstance(x, numbers.Real) for x in (vanishing, exploding)) or not 0 <= vanishing <= exploding:
        raise BadTypeError(
            f"the thresholds vanishing={vanishing!r} and exploding={exploding!r} are not two norms in order",
            "Pass numbers with 0 <= vanishing <= exploding.",
        )
    require_values(args, "a diagnosis")
    with np.errstate(all="ignore"):
        compiled = compiled_form(fn, args, options)
        argnums, has_aux = compiled._options.argnums, compiled._options.has_aux
        variant, result, gradient = run_once(compiled, args)
        disconnected = set(variant.stats.disconnected)
        parameters = [
            _parameter(path, leaf, path not in disconnected, vanishing, exploding)
            for path, leaf in zip(_paths(variant, argnums, gradient), trees.flatten(gradient)[0], strict=True)
        ]
        value, aux = result if has_aux else (result, None)
        bad = [name for name, part in (("value", value), ("gradient", gradient), ("aux", aux)) if _is_bad(part)]
        found = _search(compiled, args, result, gradient) if bad else None
    summed = argnums is not None and bool(variant.no_gradient)
    notes = ["The result is not one real scalar, so this is the gradient of its sum."] * summed
    notes += [found] if isinstance(found, str) else []
    return Diagnosis(value, parameters, bad, found if isinstance(found, Cause) else None, vanishing, exploding, notes)
