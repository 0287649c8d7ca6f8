"""`gf.ravel`: nested arrays as the one vector that a solver wants."""

from __future__ import annotations

import collections
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradfuse.compiler.errors import BadTypeError, ShapeError
from gradfuse.compiler.ir import Array, Type, context, sizes
from gradfuse.compiler.tracing import program, trees
from gradfuse.compiler.tracing.define import asarray, is_traced
from gradfuse.compiler.tracing.python import hooks


def _array(value: object) -> Array:
    value = value if context.ACTIVE.get() is None else hooks.use(value)
    return asarray(value) if is_traced(value) else np.asarray(value)


def _order(tree: trees.Tree, start: int = 0) -> list[int]:
    """The leaves' numbers, with each dict's keys sorted, so that equal dicts give equal vectors."""
    if tree.kind == "leaf":
        return [start]
    groups = {}
    for key, child in zip(tree.keys, tree.children):
        groups[key] = _order(child, start)
        start += len(groups[key])
    keys = list(groups)
    if tree.kind == "dict" and not issubclass(tree.cls, collections.OrderedDict):
        try:
            keys = sorted(keys)
        except TypeError:
            keys = sorted(keys, key=repr)
    return [number for key in keys for number in groups[key]]


@dataclass(frozen=True, eq=False)
class Unravel:
    """Turns a flat vector back into the nesting, shapes and dtypes that `gf.ravel` was given."""

    _tree: trees.Tree
    _types: tuple[tuple[int, Type], ...]  # each leaf's number and type, in the vector's order
    _example: Any

    def __call__(self, flat: Any) -> Any:
        flat = _array(flat)
        total = sum(sizes.count(type.shape) for _, type in self._types)
        if flat.ndim != 1 or not sizes.agree(flat.shape[0], total):
            raise ShapeError(f"the vector must have shape {(total,)}, not {flat.shape}", "Pass one like gf.ravel's.")
        leaves, start = {}, 0
        for number, type in self._types:
            part = flat[start : start + sizes.count(type.shape)].reshape(type.shape)
            leaves[number] = (part if type.dtype.kind == "c" else part.real).astype(type.dtype)[()]
            start += sizes.count(type.shape)
        return self._tree.build((leaves[number] for number in sorted(leaves)), example=self._example)


def ravel(tree: Any) -> tuple[Array, Unravel]:
    """All the arrays and floats in `tree` as one new vector, and the function that turns such a vector back.

    Both can be traced. Dicts are taken in the order of their sorted keys.
    """
    leaves, nesting = program.opened(tree)
    if not leaves:
        raise BadTypeError("there is no array or float to ravel", "Write 1.0 for 1: ints are part of the structure.")
    if any(isinstance(leaf, trees.Spec) for leaf in leaves):
        raise BadTypeError("gf.ravel needs arrays, not a gf.spec", "Pass the data.")
    types, order = list(map(program.leaf_type, leaves, nesting.paths("the tree"))), _order(nesting)
    flat = np.concatenate([_array(leaves[number]).ravel() for number in order])
    skeleton = nesting.build((np.empty(0) for _ in leaves), example=tree)
    return flat, Unravel(nesting, tuple((number, types[number]) for number in order), skeleton)
