"""The flags that name a function, its arguments and `gf.compile`'s options."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from gradfuse import _arguments
from gradfuse.compiler import origin
from gradfuse.compiler.errors import GradfuseError
from gradfuse.compiler.ops.syntax import printable
from gradfuse.compiler.tracing.ledger import MAX_NODES
from gradfuse.runtime import lazy, transforms
from gradfuse.runtime.stats import Stats

_OPTIONS = (
    "argnums",
    "has_aux",
    "backend",
    "optimize",
    "memory_budget",
    "max_nodes",
    "device",
    "autocast",
    "all_reduce",
)
_TRANSFORMS = ("grad", "jacobian", "hessian", "hvp", "vmap")


class Target(NamedTuple):
    """What `gf.compile(fn, *args, **options)` takes. The arguments may hold specs."""

    fn: Callable[..., Any]
    args: tuple[Any, ...]
    options: dict[str, Any]


def _argnums(text: str) -> Any:
    if text.lower() == "none":
        return None
    try:
        numbers = tuple(int(part) for part in text.strip("() ").split(",") if part.strip())
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not 0, 0,1 or none") from None
    return numbers if "," in text or not numbers else numbers[0]


def _axes(text: str) -> Any:
    try:
        axes = tuple(None if part.strip().lower() == "none" else int(part) for part in text.strip("() ").split(","))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not like 0 or none,0,0") from None
    return axes if len(axes) > 1 else axes[0]


def _bound(text: str) -> tuple[str, int]:
    name, _, number = text.partition("=")
    if not number.strip().isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not like n=4096")
    return name.strip(), int(number)


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("function", help="model.py:loss or package.module:loss")
    given = parser.add_mutually_exclusive_group()
    given.add_argument(
        "--arg",
        action="append",
        default=[],
        help="the next argument: a spec such as 'f32[n,784]', a Python literal, or an .npy or .npz file",
    )
    given.add_argument(
        "--example", metavar="model.py:name", help="a tuple of arguments, or a function that returns one"
    )
    parser.add_argument("--argnums", type=_argnums, default=0, help="what to differentiate: 0 (default), 0,1 or none")
    parser.add_argument(
        "--transform",
        choices=_TRANSFORMS,
        action="append",
        default=[],
        help="work on this of the function; repeat it to compose, innermost first",
    )
    parser.add_argument(
        "--in-axes", type=_axes, default=0, metavar="none,0", help="the axes that vmap maps (default: 0)"
    )
    parser.add_argument("--sparse", action="store_true", help="a jacobian or a hessian is a scipy.sparse array")
    parser.add_argument("--has-aux", action="store_true", help="the function returns (value, aux)")
    parser.add_argument("--backend", choices=("numpy", "native", "torch"), default="numpy", help="default: %(default)s")
    parser.add_argument("--device", help="with --backend torch: cuda, say (default: cpu)")
    parser.add_argument("--autocast", choices=("bfloat16", "float16"), help="the type of float32 matrix products")
    parser.add_argument("--all-reduce", action="store_true", help="average gradients over torch.distributed")
    parser.add_argument("--no-optimize", dest="optimize", action="store_false", help="skip the passes")
    parser.add_argument(
        "--memory-budget", metavar="SIZE", help="the most that a gradient call may allocate: 64MiB, say"
    )
    parser.add_argument(
        "--max-size", type=_bound, action="append", default=[], metavar="n=4096", help="bound a named size"
    )
    parser.add_argument("--max-nodes", type=int, default=MAX_NODES, help="refuse a longer trace (default: %(default)s)")


def _transformed(fn: Callable[..., Any], name: str, given: argparse.Namespace, sparse: bool) -> Any:
    if name == "vmap":
        return transforms.vmap(fn, given.in_axes)
    if name == "grad":
        return lazy.grad(fn, given.argnums, given.has_aux)
    if name != "hvp":
        return getattr(transforms, name)(fn, given.argnums, given.has_aux, sparse=sparse)
    if given.argnums != 0 or given.has_aux:
        remedy = "Leave out --argnums and --has-aux."
        raise GradfuseError("hvp is for the first argument of a function of one result", remedy, origin.NOWHERE)
    return transforms.hvp(fn)


def load(given: argparse.Namespace) -> Target:
    """Import the function, and read its arguments and options."""
    fn = _arguments.resolve(given.function)
    args = _arguments.example_arguments(given.example) if given.example else tuple(map(_arguments.parse, given.arg))
    if not args:
        raise GradfuseError("no arguments were given", "Add --arg for each, or --example.", origin.NOWHERE)
    options = {name: getattr(given, name) for name in _OPTIONS}
    options["max_sizes"] = dict(given.max_size)
    if given.in_axes != 0 and "vmap" not in given.transform:
        raise GradfuseError("--in-axes is for vmap", "Add --transform vmap.", origin.NOWHERE)
    if given.sparse and given.transform[-1:] not in (["jacobian"], ["hessian"]):
        raise GradfuseError("--sparse is for a matrix", "End with --transform jacobian or hessian.", origin.NOWHERE)
    for i, name in enumerate(given.transform, 1):
        fn = _transformed(fn, name, given, given.sparse and i == len(given.transform))
    if given.transform:  # the result is the module's value, and the transforms have used these flags
        options |= {"argnums": None, "has_aux": False}
    return Target(fn, args, options)


def explain(stats: Stats) -> None:
    """Say what was left to Python, apart from the command's output."""
    for kind, line, reason in stats.in_python():
        print(printable(f"{line}: {kind}: {reason}"), file=sys.stderr)
