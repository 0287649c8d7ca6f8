"""`gradfuse report`."""

from __future__ import annotations

import argparse

from gradfuse._commands import _target
from gradfuse.compiler import origin
from gradfuse.compiler.errors import GradfuseError
from gradfuse.runtime.tools.report import default_path, is_dot, report

HELP = "write an HTML page of the source, gradient, graph and memory"


def add_flags(parser: argparse.ArgumentParser) -> None:
    _target.add_flags(parser)
    parser.add_argument("-o", "--output", help="default: the function's name followed by _report.html")
    parser.add_argument("--dot", action="store_true", help="write the graph for Graphviz, as an output in .dot does")


def run(given: argparse.Namespace) -> int:
    if given.dot and given.output and not is_dot(given.output):
        raise GradfuseError(f"--dot cannot write {given.output}", "Name a .dot file.", origin.NOWHERE)
    fn, args, options = _target.load(given)
    path = given.output or default_path(fn, ".dot" if given.dot else ".html")
    print(f"wrote {report(fn, *args, path=path, **options)}")
    return 0
