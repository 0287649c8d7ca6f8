"""For the commands that run a function, and so need values where they are given specs."""

from __future__ import annotations

import argparse
import sys
from typing import Any

import gradfuse as gf
from gradfuse import _arguments
from gradfuse._commands import _target
from gradfuse.compiler.tracing import trees
from gradfuse.runtime.compiled import Compiled


def compiled_with_values(given: argparse.Namespace) -> tuple[Compiled, tuple[Any, ...]]:
    fn, args, options = _target.load(given)
    if not any(isinstance(leaf, trees.Spec) for leaf in trees.flatten(args)[0]):
        return gf.compile(fn, *args, **options), args
    values = _arguments.with_values(args)
    try:
        compiled = gf.compile(fn, *args, **options)
    except gf.GradfuseError:  # a decision needs values; any other error comes again
        compiled = gf.compile(fn, *values, **options)
    print("gradfuse: small random values stand in for the specs; pass .npy files to use your data", file=sys.stderr)
    return compiled, values
