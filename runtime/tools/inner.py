"""The derivatives that a function takes inside itself, as a training step does."""

from __future__ import annotations

import functools
import sys
import traceback
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gradfuse.compiler import origin
from gradfuse.compiler.autodiff import mapping
from gradfuse.compiler.autodiff.derivatives import as_floats
from gradfuse.compiler.tracing import program, trees
from gradfuse.compiler.tracing.trees import Nested
from gradfuse.runtime import observers, transforms
from gradfuse.runtime.compiled import Compiled
from gradfuse.runtime.dispatch import Args, Keywords
from gradfuse.runtime.lazy import Gradient
from gradfuse.runtime.products import Jvp
from gradfuse.runtime.tools.rewinding import Rewinder


class Inner(NamedTuple):
    """What `gf.check` takes to check one of them."""

    fn: Callable[..., Nested]
    args: Args
    options: dict[str, object]


def _derivative(function: Nested, args: Args, kwargs: Keywords) -> Inner | None:
    if isinstance(function, Compiled):
        return Inner(function, (*args, *(kwargs[name] for name in function._first.parameters[len(args) :])), {})
    if isinstance(function, observers.Differentiated):
        fn, argnums, has_aux = function
    elif isinstance(function, Gradient):
        fn, argnums, has_aux = function._fn, function._options.argnums, function._options.has_aux
    elif isinstance(function, transforms.Jacobian | transforms.Hessian):
        fn, (argnums, has_aux) = function._fn, function._settings
    elif isinstance(function, transforms.Hvp):
        fn, argnums, has_aux, args = function._fn, 0, False, (args[0], *args[2:])
    elif isinstance(function, Jvp):
        fn, argnums, has_aux, args = function._fn, tuple(range(len(args[0]))), function._settings[0], args[0]
    else:
        return None
    chosen = program.positions(program.checked_argnums(argnums, len(args)))
    args = tuple(as_floats(arg) if i in chosen else arg for i, arg in enumerate(args))
    fn = functools.partial(fn, **kwargs) if kwargs else fn
    if isinstance(function, transforms.Hessian | transforms.Hvp):  # the check of this one finds the first order
        fn = transforms.jacobian(fn, chosen, has_aux)
    return Inner(fn, args, {"argnums": argnums, "has_aux": has_aux})


def _first_row(function: transforms.Vmap, args: Args, kwargs: Keywords) -> tuple[Args, Keywords]:
    axes = iter(mapping.input_axes(function._fn, args, kwargs, function._settings[0]))
    row = trees.map_leaves(lambda x: x if (axis := next(axes)[1]) is None else np.take(x, 0, axis), (args, kwargs))
    return row[0], row[1]


def finding(visit: Callable[[Inner], None]) -> observers.Observer:
    """An observer that has `visit` called where a derivative is taken: in a loop, only the first time round."""
    seen: set[tuple[object, ...]] = set()

    def observer(function: Nested, args: Args, kwargs: Keywords) -> None:
        inside = function.fn if isinstance(function, observers.Differentiated) else function
        inside = program.unwrapped(inside._dispatcher.fn if isinstance(inside, Compiled) else inside)
        stack = traceback.walk_stack(sys._getframe())
        calls = tuple((frame.f_code, frame.f_lasti) for frame, _ in stack if not origin.in_library(frame))
        if (key := (getattr(inside, "__code__", type(inside)), calls)) in seen:
            return
        seen.add(key)
        if isinstance(function, transforms.Vmap):
            run_plainly(function._fn, *_first_row(function, args, kwargs))
        elif found := _derivative(function, args, kwargs):
            visit(found)
        elif callable(function):
            run_plainly(function, args, kwargs)

    def run_plainly(fn: Callable[..., Nested], args: Args, kwargs: Keywords) -> None:
        """It is about to run as compiled code, in which nothing can be observed."""
        with observers.observing(finding(visit)):
            Rewinder(fn, (args, kwargs))(lambda a, k: fn(*a, **k), args, kwargs)

    return observer
