"""The random generators of Python, NumPy and PyTorch. None of these is imported unless the user has done so."""

from __future__ import annotations

import pickle
import random
import sys
from typing import Any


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
