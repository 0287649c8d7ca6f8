"""`gradfuse profile`."""

from __future__ import annotations

import argparse

import gradfuse as gf
from gradfuse._commands import _target, _values

HELP = "measure a gradient call's time, by line, and its memory"


def add_flags(parser: argparse.ArgumentParser) -> None:
    _target.add_flags(parser)
    parser.add_argument("--seconds", type=float, default=0.5, help="how long to repeat calls (default: %(default)s)")


def run(given: argparse.Namespace) -> int:
    compiled, values = _values.compiled_with_values(given)
    print(gf.profile(compiled, *values, seconds=given.seconds))
    return 0
