"""The random generators of Python, NumPy and PyTorch. None of these is imported unless the user has done so."""

from __future__ import annotations

import pickle
import random
import sys
from typing import Any

from gradfuse.compiler.ops.draws import state_dict


def is_generator(value: object) -> bool:
    if isinstance(value, random.Random):
        return True
    if (torch := sys.modules.get("torch")) is not None and type(value) is torch.Generator:
        return True
    module = sys.modules.get("numpy.random")
    return module is not None and isinstance(
        value, module.Generator | module.RandomState | module.BitGenerator | module.SeedSequence
    )


def state_of(generator: Any) -> bytes:
    """What a draw changes."""
    if hasattr(generator, "manual_seed"):
        return bytes(generator.get_state().numpy())
    return b"" if isinstance(generator, random.SystemRandom) else pickle.dumps(generator)


def is_followed(value: object) -> bool:
    """Whether this is one of NumPy's generators, over one of its own bit generators. Their draws can be traced."""
    module = sys.modules.get("numpy.random")
    if module is None or type(value) not in (module.Generator, module.RandomState):
        return False
    return hasattr(module, state_dict(value)["bit_generator"])
