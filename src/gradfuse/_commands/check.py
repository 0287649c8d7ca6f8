"""`gradfuse check`."""

from __future__ import annotations

import argparse

import gradfuse as gf
from gradfuse._commands import _target, _values

HELP = "compare with NumPy, eager and central differences"


def add_flags(parser: argparse.ArgumentParser) -> None:
    _target.add_flags(parser)


def run(given: argparse.Namespace) -> int:
    compiled, values = _values.compiled_with_values(given)
    report = gf.check(compiled, *values)
    print(report)
    return 0 if report.ok else 1
