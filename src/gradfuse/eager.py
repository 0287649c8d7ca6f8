"""The reference: gradients op by op on a tape, with no passes and no generated code."""

from gradfuse.runtime.eager.taping import value_and_grad
from gradfuse.runtime.eager.tensor import Tensor

__all__ = ["Tensor", "value_and_grad"]
