"""`gradfuse diagnose`."""

from __future__ import annotations

import argparse

import gradfuse as gf
from gradfuse._commands import _target, _values
from gradfuse.runtime.tools.diagnosis import EXPLODING, VANISHING

HELP = "show each gradient's norm, and find the op that made an inf or NaN"


def add_flags(parser: argparse.ArgumentParser) -> None:
    _target.add_flags(parser)
    for name, side, default in ("vanishing", "below", VANISHING), ("exploding", "above", EXPLODING):
        text = f"flag a gradient whose norm is {side} this (default: {default:g})"
        parser.add_argument(f"--{name}", type=float, default=default, metavar="NORM", help=text)


def run(given: argparse.Namespace) -> int:
    compiled, values = _values.compiled_with_values(given)
    diagnosis = gf.diagnose(compiled, *values, vanishing=given.vanishing, exploding=given.exploding)
    print(diagnosis)
    return 0 if diagnosis.ok else 1
