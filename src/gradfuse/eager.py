"""The reference: gradients op by op on a tape, with no passes and no generated code."""

from gradfuse.runtime.taping import value_and_grad

__all__ = ["value_and_grad"]
