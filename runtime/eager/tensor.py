"""The eager tape in the familiar form: arrays with `.backward()` and `.grad`."""

from __future__ import annotations

import weakref
from typing import Any

import numpy as np

from gradfuse.compiler.autodiff import adjoint
from gradfuse.compiler.errors import BadTypeError, GradfuseError, ShapeError
from gradfuse.compiler.ir import Graph, Node
from gradfuse.compiler.ops.basic import INPUT
from gradfuse.compiler.tracing import program, trees
from gradfuse.compiler.tracing.cells import Cell, View
from gradfuse.compiler.tracing.trace import TAPE
from gradfuse.compiler.tracing.tracer import Tracer
from gradfuse.compiler.tracing.trees import Nested

_OWNERS: weakref.WeakKeyDictionary[Node, weakref.ref[Tensor]] = weakref.WeakKeyDictionary()


class Tensor(Tracer):
    """An array that records what NumPy does to it. `grad` is None until a `backward()` reaches it, then accumulates."""

    grad: Any = None
    _data: Any = None  # a parameter's array, which the user may change; the tape has a copy of each state of it

    def __init__(self, data: object, requires_grad: bool = False) -> None:
        array = np.array(data.data if isinstance(data, Tensor) else data)
        type = program.leaf_type(array, "a Tensor's data")
        if requires_grad and not type.inexact:
            raise BadTypeError(f"an array of {array.dtype} has no gradient", "Convert it with .astype(float).")
        super().__init__(View(Cell(TAPE, TAPE.constant(array))))
        if requires_grad:
            self._data, self._view.writable = array, False
            self._sync()

    def _sync(self) -> None:
        cell, data = self._view.cell, self._data
        if data is not None and (cell.node.op is not INPUT or TAPE.values[cell.node].tobytes() != data.tobytes()):
            cell.node = INPUT.new(cell.node.type)
            TAPE.values[cell.node], _OWNERS[cell.node] = data.copy()[()], weakref.ref(self)

    @property
    def requires_grad(self) -> bool:
        return self.node.type.inexact and not TAPE.is_constant(self.node)

    @property
    def data(self) -> Any:
        """The values. A parameter's can be changed, as in `w.data -= 0.1 * w.grad`."""
        if self._data is not None:
            return self._data
        return np.array(TAPE.values[self.node])

    @data.setter
    def data(self, value: object) -> None:
        if self._data is None:
            self._view.write(TAPE.constant(np.broadcast_to(np.asarray(value, self.dtype), self.shape)))  # type: ignore[arg-type]
        else:
            self._data[...] = value

    def numpy(self) -> Any:
        return self.data

    def item(self) -> Any:
        return self.data.item()

    def tolist(self) -> Any:
        return self.data.tolist()

    def detach(self) -> Tensor:
        """A copy that no gradient flows through."""
        return Tensor(self.data)

    def zero_grad(self) -> None:
        """Forget the accumulated gradient: `grad` is None again."""
        self.grad = None

    def backward(self, gradient: Any = None) -> None:
        """Add the gradient of this scalar, or of this array's product with `gradient`, to each parameter's `grad`."""
        output = TAPE.lift(self).node
        if not self.requires_grad:
            raise GradfuseError("this Tensor depends on none that requires a gradient", "Pass requires_grad=True.")
        if gradient is None and self.size != 1:
            raise ShapeError(f"backward() needs a scalar, not shape {self.shape}", "Sum it, or pass a cotangent.")
        seed = np.ones(self.shape) if gradient is None else gradient.data if isinstance(gradient, Tensor) else gradient
        if np.shape(seed) != self.shape:
            raise ShapeError(f"the cotangent has shape {np.shape(seed)}, and the Tensor {self.shape}")
        sources = [node for node in Graph.reaching((), [output]).nodes if node in _OWNERS]
        seeds = [(output, TAPE.constant(np.asarray(seed, self.dtype)))]
        with np.errstate(all="ignore"):
            found = adjoint.pull_back(TAPE, sources, seeds, sparse=gradient is not None)
        for source, cotangent in zip(sources, found):
            if cotangent is not None and (owner := _OWNERS[source]()) is not None:
                value = TAPE.values[cotangent]
                owner.grad = np.array(value if owner.grad is None else owner.grad + value)

    __hash__ = object.__hash__

    def __reduce__(self) -> tuple[Any, ...]:
        return Tensor, (self.data, self._data is not None), {"grad": self.grad}

    def __deepcopy__(self, memo: object) -> Tensor:
        return Tensor(self.data, self._data is not None)

    def __repr__(self) -> str:
        return f"Tensor({np.array2string(self.data, separator=', ')}{', requires_grad=True' * self.requires_grad})"

    def __format__(self, spec: str) -> str:
        return format(self.data[()], spec) if spec else repr(self)


TAPE.array_class = Tensor


def has_tensors(value: Nested) -> bool:
    return any(isinstance(leaf, Tensor) for leaf in trees.flatten(value)[0])
