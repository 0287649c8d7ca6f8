"""The `gradfuse` command. Its flags are public; this module's functions are not."""

from __future__ import annotations

import argparse
import importlib.metadata
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gradfuse as gf
from gradfuse import _arguments
from gradfuse.compiler import origin
from gradfuse.compiler.tracing.captured import Watch
from gradfuse.compiler.tracing.trace import MAX_NODES
from gradfuse.runtime.variant import Options, Variant


def _argnums(text: str) -> Any:
    if text.lower() == "none":
        return None
    try:
        numbers = tuple(int(part) for part in text.strip("() ").split(",") if part.strip())
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not 0, 0,1 or none") from None
    return numbers if "," in text or not numbers else numbers[0]


def _bound(text: str) -> tuple[str, int]:
    name, _, number = text.partition("=")
    if not number.strip().isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not like n=4096")
    return name.strip(), int(number)


def _parser() -> argparse.ArgumentParser:
    shared = argparse.ArgumentParser(add_help=False)
    shared.add_argument("function", help="model.py:loss or package.module:loss")
    given = shared.add_mutually_exclusive_group()
    given.add_argument(
        "--arg",
        action="append",
        default=[],
        help="the next argument: a spec such as 'f32[n,784]', a Python literal, or an .npy or .npz file",
    )
    given.add_argument("--example", metavar="model.py:name", help="a tuple of arguments, or a function that returns one")
    shared.add_argument("--argnums", type=_argnums, default=0, help="what to differentiate: 0 (default), 0,1 or none")
    shared.add_argument("--has-aux", action="store_true", help="the function returns (value, aux)")
    shared.add_argument("--no-optimize", dest="optimize", action="store_false", help="skip the passes")
    shared.add_argument("--memory-budget", metavar="SIZE", help="the most that a gradient call may allocate: 64MiB, say")
    shared.add_argument("--max-size", type=_bound, action="append", default=[], metavar="n=4096", help="bound a named size")
    shared.add_argument("--max-nodes", type=int, default=MAX_NODES, help="refuse a longer trace (default: %(default)s)")

    parser = argparse.ArgumentParser(prog="gradfuse", description="Compile a NumPy function and its gradient.")
    parser.add_argument("--version", action="version", version=f"gradfuse {importlib.metadata.version('gradfuse')}")
    commands = parser.add_subparsers(dest="command", required=True)
    command = commands.add_parser("compile", parents=[shared], help="write the module")
    command.add_argument("-o", "--output", help="default: the function's name followed by _grad.py")
    command.set_defaults(run=_compile)
    command = commands.add_parser("show", parents=[shared], help="print the module, or the IR")
    command.add_argument("--ir", nargs="?", const="", metavar="PASS", help="the IR after a pass (default: the last)")
    command.set_defaults(run=_show)
    command = commands.add_parser("check", parents=[shared], help="compare with NumPy, eager and central differences")
    command.set_defaults(run=_check)
    return parser


def _compile(given: argparse.Namespace, fn: Any, args: tuple[Any, ...], options: dict[str, Any]) -> int:
    source, _, name = given.function.rpartition(":")
    output = Path(given.output or f"{name}_grad.py")
    if output.exists() and os.path.exists(source) and output.samefile(source):
        raise gf.GradfuseError(f"{output} is the function's own file", "Choose another output.", origin.NOWHERE)
    gf.compile(fn, *args, **options).save(output)
    print(f"wrote {output}")
    return 0


def _show(given: argparse.Namespace, fn: Any, args: tuple[Any, ...], options: dict[str, Any]) -> int:
    graphs: dict[str, Any] = {}
    variant = Variant(fn, args, {}, Options(**options), Watch(snapshot=True), graphs.__setitem__)
    if given.ir and given.ir not in graphs:
        raise gf.GradfuseError(f"no pass is called {given.ir!r}", f"Choose from: {', '.join(graphs)}.", origin.NOWHERE)
    print(variant.text.source.rstrip() if given.ir is None else graphs.get(given.ir, variant.graph))
    return 0


def _check(given: argparse.Namespace, fn: Any, args: tuple[Any, ...], options: dict[str, Any]) -> int:
    values = _arguments.with_values(args)
    try:
        compiled = gf.compile(fn, *args, **options)
    except gf.GradfuseError:  # a decision needs values; any other error comes again
        compiled = gf.compile(fn, *values, **options)
    report = gf.check(compiled, *values)
    print(report)
    return 0 if report.ok else 1


def main(argv: Sequence[str] | None = None) -> int:
    given = _parser().parse_args(argv)
    try:
        fn = _arguments.resolve(given.function)
        args = _arguments.example_arguments(given.example) if given.example else tuple(map(_arguments.parse, given.arg))
        if not args:
            raise gf.GradfuseError("no arguments were given", "Add --arg for each, or --example.", origin.NOWHERE)
        options = {name: getattr(given, name) for name in ("argnums", "has_aux", "optimize", "memory_budget", "max_nodes")}
        options["max_sizes"] = dict(given.max_size)
        return int(given.run(given, fn, args, options))
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except Exception as error:
        plain = isinstance(error, gf.GradfuseError | OSError)
        message = error if plain else gf.GradfuseError(f"{type(error).__name__}: {error}", origin=origin.of_exception(error))
        print(f"gradfuse: {message}", file=sys.stderr)
        return 1
