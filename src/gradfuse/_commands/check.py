"""`gradfuse check`."""

from __future__ import annotations

import argparse

import gradfuse as gf
from gradfuse import _arguments
from gradfuse._commands import _target

HELP = "compare with NumPy, eager and central differences"


def add_flags(parser: argparse.ArgumentParser) -> None:
    _target.add_flags(parser)


def run(given: argparse.Namespace) -> int:
    fn, args, options = _target.load(given)
    values = _arguments.with_values(args)
    try:
        compiled = gf.compile(fn, *args, **options)
    except gf.GradfuseError:  # a decision needs values; any other error comes again
        compiled = gf.compile(fn, *values, **options)
    report = gf.check(compiled, *values)
    print(report)
    return 0 if report.ok else 1
