"""`gf.from_sympy` and `gf.to_sympy`. SymPy is imported when one of them is called."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gradfuse.compiler.errors import BadTypeError
from gradfuse.runtime import tracebacks
from gradfuse.runtime.compiled import Compiled

_DEFAULT: Any = object()


@tracebacks.shortened
def from_sympy(expr: object, symbols: object) -> Callable[..., Any]:
    """A SymPy expression as an elementwise function with an argument for each symbol.

    It takes plain and traced arrays, and SymPy derives its derivatives, to any order.
    """
    from gradfuse.compiler.symbolic.function import SympyFunction

    return SympyFunction(expr, symbols)


@tracebacks.shortened
def to_sympy(
    fn: Callable[..., Any], *args: object, argnums: int | tuple[int, ...] | None = _DEFAULT, has_aux: bool = _DEFAULT
) -> tuple[Any, Any]:
    """`(value, gradient)` of a small function as SymPy formulas, in symbols that are named after its parameters.

    `args` are examples or specs. `argnums` and `has_aux` are as for `gf.compile`, and a compiled function brings its
    own. An array is an object array of formulas. The aux is left out.
    """
    from gradfuse.compiler.symbolic.formulas import formulas_of

    if callable(fn) and not args:
        raise BadTypeError("formulas need the function's arguments", "Pass an example or a gf.spec for each.")
    defaults: tuple[Any, bool] = 0, False
    if isinstance(fn, Compiled):
        defaults = fn._options.argnums, fn._options.has_aux
        fn = fn._traceable("formulas come from a new trace of the compiled function")
    argnums = defaults[0] if argnums is _DEFAULT else argnums
    has_aux = defaults[1] if has_aux is _DEFAULT else has_aux
    return formulas_of(fn, args, argnums, has_aux).nested(args)
