"""Filters that pick one of a window's values by its rank."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np
from scipy import ndimage

from gradfuse.compiler.ir import Array
from gradfuse.compiler.library.foreign import as_it_stands
from gradfuse.compiler.library.scipy_.ndimage.filters import image_function
from gradfuse.compiler.tracing.define import asarray


def _picked(function: Callable[..., Array], x: Array, cval: object = 0.0, **window: object) -> Array:
    """SciPy filters the values' ranks, which tells where each result comes from."""
    values = np.append(x.ravel(), asarray(cval, x.dtype))
    order = np.argsort(values, kind="stable")
    ranks = np.argsort(order)
    return values[order[as_it_stands(function, ranks[:-1].reshape(x.shape), cval=ranks[-1], **window)]]


for _name in "rank", "percentile", "median", "minimum", "maximum":
    _function = getattr(ndimage, f"{_name}_filter")
    image_function(_function)(functools.partial(_picked, _function))
