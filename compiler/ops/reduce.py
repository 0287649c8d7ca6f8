"""Reductions over any axes, which the result does not keep."""

from __future__ import annotations

import string
from typing import Any

import numpy as np

from gradfuse.compiler import tuning
from gradfuse.compiler.errors import ShapeError
from gradfuse.compiler.ir import Array, Axes, Node, Op, Type, Writer, sizes
from gradfuse.compiler.ir.sizes import Dim
from gradfuse.compiler.ops import (
    syntax,
    ufuncs,  # noqa: F401  (a reduction combines by one of them)
)
from gradfuse.compiler.ops.elementwise import absorb, for_ufunc
from gradfuse.compiler.ops.precision import doubled, drifts
from gradfuse.compiler.ops.shape import BROADCAST, RESHAPE


def kept_shape(shape: sizes.Shape, axes: tuple[int, ...]) -> sizes.Shape:
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape))


def _restore_axes(reduced: Array, x: Array, axes: tuple[int, ...]) -> Array:
    """`reduced` in a shape that broadcasts against `x`."""
    return reduced if axes == tuple(range(len(axes))) else RESHAPE(reduced, shape=kept_shape(x.shape, axes))


class Reduce(Op):
    def __init__(self, name: str, ufunc: np.ufunc) -> None:
        super().__init__(name)
        self.ufunc, self.combine = ufunc, for_ufunc(ufunc)

    def infer(self, x: Type, *, axes: tuple[int, ...]) -> Type:
        if self.ufunc.identity is None and any(x.shape[axis] == 0 for axis in axes):
            raise ShapeError(f"an empty axis has no {self.name}", "Pass initial=, or make sure that it is not empty.")
        return Type(tuple(size for axis, size in enumerate(x.shape) if axis not in axes), x.dtype)

    def evaluate(self, x: Any, *, axes: tuple[int, ...]) -> Any:
        return self.ufunc.reduce(x, axes, x.dtype)

    def render(self, writer: Writer, node: Node, x: str) -> str:
        axes = node.params["axes"]
        keywords = {"axis": writer.literal(axes[0] if len(axes) == 1 else axes)} if node.ndim else {}
        if node.dtype.kind in "biu" and self.ufunc in (np.add, np.multiply):
            keywords["dtype"] = syntax.dtype_name(node.dtype)
        return syntax.method(x, self.name, **keywords)

    def axes(self, node: Node) -> Axes:
        every = range(node.inputs[0].ndim)
        labels = tuple(None if axis in node.params["axes"] and self is not SUM else axis for axis in every)
        return Axes((labels,), tuple(axis for axis in every if axis not in node.params["axes"]))

    def batch(self, node: Node, size: Dim, *inputs: Array) -> Array:
        return self(*inputs, axes=tuple(axis + 1 for axis in node.params["axes"]))


class Sum(Reduce):
    linear = True

    def vjp(self, i: int, g: Array, out: Array, x: Array, *, axes: tuple[int, ...]) -> Array:
        return BROADCAST(_restore_axes(g, x, axes), shape=x.shape)

    def render(self, writer: Writer, node: Node, x: str) -> str:
        source, axes = node.inputs[0], node.params["axes"]
        row = sizes.typical(source.shape[-1])
        short_rows = (
            sizes.is_static(source.shape[-1:])
            and row <= tuning.SHORT_ROW
            and source.type.elements >= tuning.MANY_ROWS * row
        )
        pairwise = source.ndim - 2 in axes and source.ndim - 1 in axes
        last_kept = max((axis for axis, size in enumerate(source.shape) if axis not in axes and size != 1), default=0)
        outer = [source.shape[axis] for axis in axes if axis < last_kept]  # NumPy adds along these one by one
        if node.backward and drifts(node.dtype, outer):
            total = syntax.method(
                x,
                "sum",
                axis=writer.literal(axes[0] if len(axes) == 1 else axes),
                dtype=syntax.dtype_name(doubled(node.dtype)),
            )
            return syntax.method(total, "astype", syntax.dtype_name(node.dtype))
        if short_rows and not pairwise and node.dtype.kind == "f":  # `sum` pays far more than einsum for each row
            letters = string.ascii_letters[8 : 8 + source.ndim]
            kept = "".join(letter for axis, letter in enumerate(letters) if axis not in axes)
            return syntax.call("np.einsum", f'"{letters}->{kept}"', x)
        return super().render(writer, node, x)


class Extreme(Reduce):
    discards = True

    def vjp(self, i: int, g: Array, out: Array, x: Array, *, axes: tuple[int, ...]) -> Array:
        winners = (x == _restore_axes(out, x, axes)).astype(g.dtype)
        return absorb(winners, _restore_axes(g / SUM(winners, axes=axes), x, axes))


class Prod(Reduce):
    def vjp(self, i: int, g: Array, out: Array, x: Array, *, axes: tuple[int, ...]) -> Array:
        # The product of those before times the product of those after: dividing by x would fail at a zero.
        last = tuple(range(-len(axes), 0))
        moved = np.moveaxis(x, axes, last)
        rows = moved.reshape((*out.shape, sizes.count(moved.shape[out.ndim :])))
        ones = np.ones_like(x, shape=(*out.shape, 1))
        before = np.cumprod(np.concatenate([ones, rows], -1), -1)[..., :-1]
        after = np.cumprod(np.concatenate([ones, rows[..., ::-1]], -1), -1)[..., -2::-1]
        return np.moveaxis((g[..., None] * (before * after)).reshape(moved.shape), last, axes)


SUM = Sum("sum", np.add)
PRODUCT = Prod("prod", np.multiply)
MAX = Extreme("max", np.maximum)
MIN = Extreme("min", np.minimum)
ANY = Reduce("any", np.logical_or)
ALL = Reduce("all", np.logical_and)
