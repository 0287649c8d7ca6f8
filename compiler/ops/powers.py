"""Tables of whole powers, by multiplication. Only passes make them, once no derivative remains to be taken."""

from __future__ import annotations

import numpy as np

from gradfuse.compiler.ir import Array, Axes, Node, Type
from gradfuse.compiler.ops.c_forms import Routine
from gradfuse.compiler.ops.kernel import Kernel


def power_table(x: Array, length: int) -> Array:
    """x ** np.arange(length) along a new last axis. The number of known powers doubles with each product."""
    table, known, factor = np.empty((length, *np.shape(x)), x.dtype), 1, np.asarray(x, np.float64)
    table[0] = 1
    while known < length:
        wanted = min(known, length - known)
        np.multiply(table[:wanted], factor.astype(x.dtype, copy=False), out=table[known : known + wanted])
        known *= 2
        factor = factor * factor if known < length else factor
    return np.moveaxis(table, 0, -1)


class PowerTable(Kernel):
    slowness = 1.0

    def axes(self, node: Node) -> Axes:
        labels = tuple(range(node.ndim - 1))
        return Axes((labels,), (*labels, None))

    def scratch(self, node: Node) -> int:
        return 24 * node.inputs[0].type.elements


POWER_TABLE = PowerTable(
    power_table,
    lambda x, length: Type((*x.shape, length), x.dtype),
    None,
    core=(0,),
    routines=(Routine("power_table", cost=lambda *_: 0, only=lambda _: True, sizes=lambda node: node.shape[-1:]),),
    overflows=True,
)
