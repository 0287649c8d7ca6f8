"""`gradfuse export`."""

from __future__ import annotations

import argparse

import gradfuse as gf
from gradfuse._commands import _target
from gradfuse.compiler import origin

HELP = "write plain C, or a wheel that needs no compiler"


def add_flags(parser: argparse.ArgumentParser) -> None:
    _target.add_flags(parser)
    parser.add_argument("--to", choices=("c", "wheel"), required=True)
    parser.add_argument("-o", "--output", metavar="FOLDER", default=".", help="default: this folder")
    parser.add_argument("--name", default="model", help="of the files and functions, or the package (default: model)")
    parser.add_argument("--wheel-version", metavar="VERSION", help="default: 0.1.0")


def run(given: argparse.Namespace) -> int:
    if given.wheel_version and given.to != "wheel":
        raise gf.GradfuseError("only a wheel has a version", "Leave out --wheel-version.", origin.NOWHERE)
    fn, args, options = _target.load(given)
    compiled = gf.compile(fn, *args, **options)
    if given.to == "c":
        path = compiled.export_c(given.output, given.name)
        print(f"wrote {path} and {path.with_suffix('.h')}")
    else:
        version = [given.wheel_version] if given.wheel_version else []
        print(f"wrote {compiled.export_wheel(given.output, given.name, *version)}")
    _target.explain(compiled.stats)
    return 0
