"""The `gradfuse` command. Its flags are public; this module's functions are not."""

from __future__ import annotations

import argparse
import importlib
import importlib.metadata
import os
import pkgutil
import sys
from collections.abc import Sequence

import gradfuse as gf
from gradfuse import _commands
from gradfuse.compiler import origin
from gradfuse.runtime import progress, tracebacks


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="gradfuse", description="Compile a NumPy function and its gradient.")
    parser.add_argument("--version", action="version", version=f"gradfuse {importlib.metadata.version('gradfuse')}")
    commands = parser.add_subparsers(dest="command", required=True)
    for found in pkgutil.iter_modules(_commands.__path__):
        if not found.name.startswith("_"):
            module = importlib.import_module(f"{_commands.__name__}.{found.name}")
            command = commands.add_parser(found.name, help=module.HELP)
            module.add_flags(command)
            command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    given = _parser().parse_args(argv)
    try:
        with progress.shown_on(sys.stderr):
            return int(given.run(given))
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except Exception as error:
        if tracebacks.wanted_in_full():
            raise
        plain = isinstance(error, gf.GradfuseError | OSError)
        message = (
            error if plain else gf.GradfuseError(f"{type(error).__name__}: {error}", origin=origin.of_exception(error))
        )
        print(f"gradfuse: {message}", file=sys.stderr)
        return 1
