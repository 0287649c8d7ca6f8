"""`gradfuse compile`."""

from __future__ import annotations

import argparse
import os
from pathlib import Path

import gradfuse as gf
from gradfuse._commands import _target
from gradfuse.compiler import origin

HELP = "write the module"


def add_flags(parser: argparse.ArgumentParser) -> None:
    _target.add_flags(parser)
    parser.add_argument(
        "-o", "--output", help="default: the function's name followed by _grad.py, or by its transforms"
    )


def run(given: argparse.Namespace) -> int:
    fn, args, options = _target.load(given)
    source, _, name = given.function.rpartition(":")
    output = Path(given.output or f"{name}_{'_'.join(given.transform) or 'grad'}.py")
    if output.exists() and os.path.exists(source) and output.samefile(source):
        raise gf.GradfuseError(f"{output} is the function's own file", "Choose another output.", origin.NOWHERE)
    compiled = gf.compile(fn, *args, **options)
    compiled.save(output)
    _target.explain(compiled.stats)
    print(f"wrote {output}")
    return 0
