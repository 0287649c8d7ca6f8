"""`gradfuse show`."""

from __future__ import annotations

import argparse
from typing import Any

import gradfuse as gf
from gradfuse._commands import _target
from gradfuse.compiler import origin
from gradfuse.compiler.tracing.captured.watch import Watch
from gradfuse.runtime.variant import Options, Variant

HELP = "print the module, its C source, the IR, or formulas"


def add_flags(parser: argparse.ArgumentParser) -> None:
    _target.add_flags(parser)
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--ir", nargs="?", const="", metavar="PASS", help="the IR after a pass (default: the last)")
    form.add_argument("--c", action="store_true", help="the C source, with --backend native")
    form.add_argument("--math", action="store_true", help="the value and gradient of a small function, as formulas")
    parser.add_argument("--latex", action="store_true", help="those formulas in LaTeX; implies --math")


def _formulas(fn: Any, args: tuple[Any, ...], options: Options, latex: bool) -> str:
    from gradfuse.compiler.symbolic.formulas import equations, formulas_of  # it imports SymPy

    return "\n".join(equations(formulas_of(fn, args, options.argnums, options.has_aux), latex))


def run(given: argparse.Namespace) -> int:
    if given.latex and (given.c or given.ir is not None):
        raise gf.GradfuseError("only formulas can be shown in LaTeX", "Use --math --latex.", origin.NOWHERE)
    if given.c and given.backend != "native":
        raise gf.GradfuseError("only the native back end has C source", "Add --backend native.", origin.NOWHERE)
    fn, args, options = _target.load(given)
    if given.math or given.latex:
        print(_formulas(fn, args, Options(**options), given.latex))
        return 0
    graphs: dict[str, Any] = {}
    variant = Variant(fn, args, {}, Options(**options), Watch(snapshot=True), graphs.__setitem__)
    if given.ir and given.ir not in graphs:
        raise gf.GradfuseError(f"no pass is called {given.ir!r}", f"Choose from: {', '.join(graphs)}.", origin.NOWHERE)
    source = variant.text.c_source if given.c else variant.text.source
    if source is None:
        raise gf.GradfuseError("no part of this function runs in C", "Leave out --c to see its module.", origin.NOWHERE)
    _target.explain(variant.stats)
    print(source.rstrip() if given.ir is None else graphs.get(given.ir, variant.graph))
    return 0
