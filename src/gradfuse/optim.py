"""Optimisers as pure functions of nested parameters, so that a whole training step can be compiled.

    state = opt.init(params)
    params, state = opt.update(params, grads, state)

Hyperparameters and their defaults are PyTorch's. `lr` may also be a function of the number of steps taken.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np

from gradfuse._operands import BadValueError, as_array, is_zero, number
from gradfuse.compiler.errors import BadTypeError, ShapeError
from gradfuse.compiler.ir import Array, sizes
from gradfuse.compiler.library.gradfuse_.custom import stop_gradient
from gradfuse.compiler.ops.elementwise import NORM_ROOT
from gradfuse.compiler.tracing import define, foreign_arrays, program, trees
from gradfuse.compiler.tracing.python import hooks

__all__ = ["LossScaled", "Optimizer", "adam", "adamw", "clip_by_global_norm", "loss_scaled", "sgd"]

Rate: TypeAlias = float | Callable[[Any], Any]
State: TypeAlias = dict[str, Any]
_Rule: TypeAlias = Callable[..., list[Array]]  # (parameter, gradient, *moments) -> [parameter, *moments]

_FROM_INIT = "Make the state with this optimiser's init(params)."


def _real_array(leaf: object, path: str) -> Array:
    if program.leaf_type(leaf, path).dtype.kind == "c":
        raise BadTypeError(f"{path} is complex", "Hold its real and imaginary parts as two real arrays.")
    return leaf if isinstance(leaf, trees.Spec) else as_array(leaf)


def _aligned(tree: trees.Tree, value: object, path: str, remedy: str) -> Iterator[tuple[str, Any]]:
    """What `value` holds at each of the tree's leaves, with its path. None stands for all that is below it."""
    if tree.kind == "leaf":
        yield path, value
    elif value is None:
        yield from ((below, None) for below in tree.paths(path))
    elif tree.kind == "shared":
        return
    elif tree.kind == "static":
        if trees.flatten(value)[0]:
            raise BadTypeError(
                f"{path} holds numbers, but the parameter there is {tree.cls.value!r}, which is not trained",
                "Make the parameter a float or a float array. " + remedy,
            )
    else:
        kind, keys, items = trees.entries(value, trees.ALL) or (type(value).__name__, None, [])
        alike = kind == tree.kind or {kind, tree.kind} == {"list", "tuple"}
        if keys is None or not alike or set(keys) != set(tree.keys):
            raise ShapeError(
                f"{path} is {_described(kind, keys)}, where the parameters have {_described(tree.kind, tree.keys)}",
                remedy,
            )
        by_key = dict(zip(keys, items))
        for key, child in zip(tree.keys, tree.children):
            yield from _aligned(child, by_key[key], path + trees.step_to(tree.kind, key), remedy)


def _described(kind: str, keys: tuple[Any, ...] | None) -> str:
    if keys is None:
        return f"of type {kind}"
    return f"a {kind} of {len(keys)}" if kind in ("list", "tuple") else f"a {kind} of {list(keys)}"


def _like(parameter: Array, value: object, path: str, remedy: str) -> Array:
    """A gradient or a moment, as an array of its parameter's shape and dtype."""
    if parameter.dtype.kind != "f":
        raise BadTypeError(
            f"{path} is given for a parameter of {parameter.dtype}", "Pass None, or make the parameter a float array."
        )
    if not trees.is_leaf(value) and type(value) is not int:
        raise ShapeError(f"{path} is of type {type(value).__name__}, where the parameters have an array", remedy)
    array = _real_array(value, path)
    if array.ndim != parameter.ndim or not all(map(sizes.agree, array.shape, parameter.shape)):
        raise ShapeError(f"{path} has shape {array.shape}, and its parameter {parameter.shape}", remedy)
    return as_array(array, parameter.dtype)


def _zeros(parameter: Array) -> Array | None:
    if parameter.dtype.kind != "f":
        return None
    return np.zeros_like(parameter) if define.is_traced(parameter) else np.zeros(parameter.shape, parameter.dtype)[()]


@dataclasses.dataclass(frozen=True)
class Optimizer:
    """What `sgd`, `adam` and `adamw` return. It holds hyperparameters, and nothing that changes."""

    lr: Rate
    skip_nonfinite: bool

    def _moments(self) -> tuple[str, ...]:
        """The names, in the state, of what is kept for each parameter."""
        raise NotImplementedError

    def _rule(self, lr: Array, step: Array) -> _Rule:
        """The update of one parameter, after `step` earlier ones."""
        raise NotImplementedError

    def _counters(self) -> tuple[str, ...]:
        return ("step", "skipped") if self.skip_nonfinite else ("step",)

    def init(self, params: object) -> State:
        """The state before the first step: a dict of counters, and of moments that are nested like `params`.

        An object's are in a dict, by the paths of its arrays.
        """
        leaves, tree = program.opened(params := foreign_arrays.converted(params))
        arrays = list(map(_real_array, leaves, tree.paths("params")))
        if not any(array.dtype.kind == "f" for array in arrays):
            raise BadTypeError(
                "params holds no float to train", "Pass float arrays, in tuples, lists, dicts or objects."
            )
        state: State = {name: np.int64(0) for name in self._counters()}
        return state | {name: tree.with_dicts().build(map(_zeros, arrays), False, params) for name in self._moments()}

    @np.errstate(all="ignore")
    def update(self, params: object, grads: object, state: State) -> tuple[Any, State]:
        """The next parameters and state. A parameter whose gradient is None stays as it is, with its moments."""
        names = (*self._counters(), *self._moments())
        if not isinstance(state, dict) or set(dict.keys(state)) != set(names):
            found = list(state) if isinstance(state, dict) else type(state).__name__
            raise ShapeError(
                f"the state must be a dict of {list(names)}, not {found}",
                f"{_FROM_INIT} The order is update(params, grads, state).",
            )
        leaves, tree = program.opened(params)
        program.opened(grads)
        remedy = "Pass a gradient that is nested and shaped like the parameters."
        given = list(_aligned(tree, grads, "grads", remedy))
        held = [
            list(_aligned(tree.with_dicts(), state[name], f'state["{name}"]', _FROM_INIT)) for name in self._moments()
        ]
        rows = [[leaf, *(column[i][1] for column in held)] for i, leaf in enumerate(leaves)]

        gradients = {}
        for i, (path, (gradient_path, gradient)) in enumerate(zip(tree.paths("params"), given)):
            if gradient is not None:
                parameter = _real_array(leaves[i], path)
                gradients[i] = _like(parameter, gradient, gradient_path, remedy)
                rows[i] = [parameter, *(_like(parameter, column[i][1], column[i][0], _FROM_INIT) for column in held)]

        step = as_array(state["step"], np.int64)[()]
        lr = number("the scheduled lr", hooks.route(self.lr)(step)) if callable(self.lr) else self.lr
        rule = self._rule(as_array(lr, np.float64), step)
        finite = _all_finite(list(gradients.values())) if self.skip_nonfinite else None
        for i, gradient in gradients.items():
            new = rule(rows[i][0], gradient, *rows[i][1:])
            rows[i] = new if finite is None else [np.where(finite, *pair)[()] for pair in zip(new, rows[i])]

        after: State = {"step": step + 1}
        if finite is not None:
            after = {"step": step + finite, "skipped": as_array(state["skipped"], np.int64) + ~finite}
        for position, name in enumerate(self._moments(), 1):
            after[name] = tree.with_dicts().build((row[position] for row in rows), False, params)
        return tree.build((row[0] for row in rows), example=params), after


def _all_finite(arrays: list[Array]) -> Array:
    return functools.reduce(np.logical_and, [np.isfinite(array).all() for array in arrays], np.True_)


def _times(factor: object, array: Array) -> Array:
    """The product in the array's dtype, whatever the scalar's."""
    return as_array(factor, array.dtype) * array


@dataclasses.dataclass(frozen=True)
class SGD(Optimizer):
    momentum: float | None  # None leaves a term out, also where the optimiser is an argument and its floats are traced
    dampening: float | None
    weight_decay: float | None
    nesterov: bool

    def _moments(self) -> tuple[str, ...]:
        return () if self.momentum is None else ("momentum_buffer",)

    def _rule(self, lr: Array, step: Array) -> _Rule:
        share = None if self.dampening is None else 1 - self.dampening * (step > 0)  # the first step is not damped

        def rule(parameter: Array, gradient: Array, *buffers: Array) -> list[Array]:
            if self.weight_decay is not None:
                gradient = gradient + _times(self.weight_decay, parameter)
            if not buffers:
                return [parameter - _times(lr, gradient)]
            buffer = _times(self.momentum, buffers[0]) + (gradient if share is None else _times(share, gradient))
            direction = gradient + _times(self.momentum, buffer) if self.nesterov else buffer
            return [parameter - _times(lr, direction), buffer]

        return rule


@dataclasses.dataclass(frozen=True)
class Adam(Optimizer):
    betas: tuple[float, float]
    eps: float
    weight_decay: float | None
    decoupled: bool

    def _moments(self) -> tuple[str, ...]:
        return "exp_avg", "exp_avg_sq"

    def _rule(self, lr: Array, step: Array) -> _Rule:
        # The bias corrections go into two scalars, in float64, so that they cost no pass over the arrays.
        beta1, beta2 = (as_array(beta, np.float64) for beta in self.betas)
        root = np.sqrt(1 - np.power(beta2, step + 1))  # before NumPy 2.3, `**` would ask for the count's value
        size, eps = lr * root / (1 - np.power(beta1, step + 1)), self.eps * root

        def rule(parameter: Array, gradient: Array, mean: Array, square: Array) -> list[Array]:
            if self.weight_decay is not None and self.decoupled:
                parameter = _times(1 - lr * self.weight_decay, parameter)
            elif self.weight_decay is not None:
                gradient = gradient + _times(self.weight_decay, parameter)
            mean = _times(beta1, mean) + _times(1 - beta1, gradient)
            square = _times(beta2, square) + _times(1 - beta2, gradient) * gradient
            spread = NORM_ROOT(square) + as_array(eps, parameter.dtype)  # sqrt, but a step can be differentiated at 0
            return [parameter - _times(size, mean / spread), mean, square]

        return rule


def _rate(lr: object) -> Any:
    return lr if callable(lr) else number("lr", lr)


def _optional(name: str, value: object, **bounds: Any) -> Any:
    value = number(name, value, **bounds)
    return None if is_zero(value) else value


def sgd(
    lr: Rate = 1e-3,
    momentum: float = 0.0,
    dampening: float = 0.0,
    weight_decay: float = 0.0,
    nesterov: bool = False,
    *,
    skip_nonfinite: bool = False,
) -> Optimizer:
    """Gradient descent. With `skip_nonfinite`, a gradient that holds inf or NaN only adds 1 to state["skipped"]."""
    kept, damped = _optional("momentum", momentum), _optional("dampening", dampening, below=None, at_most=1)
    if nesterov and (kept is None or isinstance(damped, float)):
        raise BadValueError("nesterov needs a momentum, and no dampening", "Pass momentum=0.9, say.")
    return SGD(_rate(lr), bool(skip_nonfinite), kept, damped, _optional("weight_decay", weight_decay), bool(nesterov))


def _adam(
    lr: object, betas: Any, eps: object, weight_decay: object, skip_nonfinite: bool, decoupled: bool
) -> Optimizer:
    if not isinstance(betas, tuple | list) and getattr(betas, "ndim", 0) != 1 or len(betas) != 2:
        raise BadValueError(f"betas must be a pair, not {betas!r}", "Pass, for example, betas=(0.9, 0.999).")
    pair = number("betas[0]", betas[0], below=1), number("betas[1]", betas[1], below=1)
    decay = _optional("weight_decay", weight_decay)
    return Adam(_rate(lr), bool(skip_nonfinite), pair, number("eps", eps), decay, decoupled)


def adam(
    lr: Rate = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    *,
    skip_nonfinite: bool = False,
) -> Optimizer:
    """Adam, with the weight decay added to the gradient. `skip_nonfinite` is as in `sgd`."""
    return _adam(lr, betas, eps, weight_decay, skip_nonfinite, decoupled=False)


def adamw(
    lr: Rate = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.01,
    *,
    skip_nonfinite: bool = False,
) -> Optimizer:
    """Adam, with the weight decay applied to the parameters. `skip_nonfinite` is as in `sgd`."""
    return _adam(lr, betas, eps, weight_decay, skip_nonfinite, decoupled=True)


@dataclasses.dataclass(frozen=True)
class LossScaled:
    """What `loss_scaled` returns. It adds to the state "scale", and "streak": the steps since that changed."""

    optimizer: Optimizer
    init_scale: float
    growth_factor: float
    backoff_factor: float
    growth_interval: int

    def init(self, params: object) -> State:
        return self.optimizer.init(params) | {"scale": np.float32(self.init_scale), "streak": np.int64(0)}

    def scale(self, loss: Array, state: State) -> Array:
        """The loss to differentiate."""
        return _times(stop_gradient(state["scale"]), as_array(loss))

    @np.errstate(all="ignore")
    def update(self, params: object, grads: object, state: State) -> tuple[Any, State]:
        """The next parameters and state, from the gradient of the scaled loss."""
        if not isinstance(state, dict) or not {"scale", "streak"} <= set(dict.keys(state)):
            raise ShapeError('the state must be a dict that holds "scale" and "streak"', _FROM_INIT)
        scale, (leaves, tree) = as_array(state["scale"], np.float32), program.opened(grads)
        arrays = map(_real_array, leaves, tree.paths("grads"))
        grads = tree.build((x / as_array(scale, x.dtype) for x in arrays), example=grads)
        inner = {name: state[name] for name in state if name not in ("scale", "streak")}
        params, after = self.optimizer.update(params, grads, inner)
        finite, streak = after["skipped"] == as_array(inner["skipped"]), as_array(state["streak"], np.int64) + 1
        grows = finite & (streak >= self.growth_interval)
        moved: Array = _times(np.where(finite, np.where(grows, self.growth_factor, 1.0), self.backoff_factor), scale)
        usable: Array = np.isfinite(moved) & (
            moved >= np.finfo(np.float32).tiny
        )  # it could not come back from inf or 0
        return params, after | {
            "scale": as_array(np.where(usable, moved, scale))[()],
            "streak": streak * (finite & ~grows),
        }


def loss_scaled(
    optimizer: Optimizer,
    init_scale: float = 65536.0,
    growth_factor: float = 2.0,
    backoff_factor: float = 0.5,
    growth_interval: int = 2000,
) -> LossScaled:
    """Dynamic loss scaling, which keeps small gradients within float16's range.

    A step that overflows is skipped, and shrinks the scale. It grows after `growth_interval` steps that do not.
    """
    if not isinstance(optimizer, Optimizer):
        raise BadTypeError(f"an optimiser is needed, not a {type(optimizer).__name__}", "Pass adam(), say.")
    if not (0 < init_scale < 2.0**127 and growth_factor > 1 and 0 < backoff_factor < 1 and growth_interval >= 1):
        cause = "loss scaling needs init_scale > 0, growth_factor > 1, 0 < backoff_factor < 1 and growth_interval >= 1"
        raise BadValueError(cause, "Leave them out for PyTorch's defaults.")
    skipping = dataclasses.replace(optimizer, skip_nonfinite=True)
    return LossScaled(skipping, float(init_scale), float(growth_factor), float(backoff_factor), int(growth_interval))


@np.errstate(all="ignore")
def clip_by_global_norm(grads: object, max_norm: float) -> Any:
    """`grads`, scaled down if need be so that the Euclidean norm of all its floats is at most `max_norm`.

    An inf or NaN makes every float NaN, so that `skip_nonfinite` still sees it.
    """
    max_norm = number("max_norm", max_norm, below=None)
    if is_zero(max_norm):
        raise BadValueError("max_norm=0 would remove the whole gradient", "Pass math.inf to clip nothing.")
    leaves, tree = program.opened(grads)
    arrays = list(map(_real_array, leaves, tree.paths("grads")))
    floats = [array for array in arrays if array.dtype.kind == "f" and array.size != 0]
    if not floats:
        return grads

    # In units of the largest magnitude, the squares can neither overflow nor all vanish.
    unit: Array = np.float64(max(np.finfo(array.dtype).tiny for array in floats))
    for array in floats:
        unit = np.maximum(unit, abs(stop_gradient(array)).max())
    squares = [np.square(array / as_array(unit, array.dtype)).sum() for array in floats]
    norm = NORM_ROOT(sum(squares, np.float64(0)))
    within = norm <= max_norm / unit
    divisor, factor = np.where(within, 1.0, unit), np.where(within, 1.0, max_norm / norm)

    def clipped(array: Array) -> Array:
        return _times(factor, array / as_array(divisor, array.dtype)) if array.dtype.kind == "f" else array

    return tree.build(map(clipped, arrays), example=grads)
