"""`gradfuse show`."""

from __future__ import annotations

import argparse
from typing import Any

import gradfuse as gf
from gradfuse._commands import _target
from gradfuse.compiler import origin
from gradfuse.compiler.tracing.captured import Watch
from gradfuse.runtime.variant import Options, Variant

HELP = "print the module, or the IR"


def add_flags(parser: argparse.ArgumentParser) -> None:
    _target.add_flags(parser)
    parser.add_argument("--ir", nargs="?", const="", metavar="PASS", help="the IR after a pass (default: the last)")


def run(given: argparse.Namespace) -> int:
    fn, args, options = _target.load(given)
    graphs: dict[str, Any] = {}
    variant = Variant(fn, args, {}, Options(**options), Watch(snapshot=True), graphs.__setitem__)
    if given.ir and given.ir not in graphs:
        raise gf.GradfuseError(f"no pass is called {given.ir!r}", f"Choose from: {', '.join(graphs)}.", origin.NOWHERE)
    print(variant.text.source.rstrip() if given.ir is None else graphs.get(given.ir, variant.graph))
    return 0
