"""`gaussian_kde`. SciPy's own Python makes one, and only its compiled sums are written here."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import special, stats

from gradfuse.compiler.errors import ShapeError
from gradfuse.compiler.ir import Array
from gradfuse.compiler.library.scipy_.stats.frozen import held
from gradfuse.compiler.tracing import table
from gradfuse.compiler.tracing.define import asarray, implements


def _log_kernels(kde: Any, points: Array) -> Array:
    """A row for each point, and a column for each sample."""
    points, samples, factor = np.atleast_2d(points), asarray(held(kde, "dataset")), asarray(held(kde, "cho_cov"))
    if points.shape[0] != kde.d:
        if points.shape != (1, kde.d):
            raise ShapeError(f"the points have {points.shape[0]} dimensions, and the samples have {kde.d}")
        points = points.T
    near, far = np.linalg.solve(factor, points), np.linalg.solve(factor, samples)
    squares = np.sum((near[:, :, None] - far[:, None]) ** 2, 0)
    return -squares / 2 - np.sum(np.log(np.diag(factor) * np.sqrt(2 * np.pi)))


@implements(stats.gaussian_kde.evaluate)
def evaluate(self: Any, points: Array) -> Array:
    return np.exp(_log_kernels(self, points)) @ held(self, "weights")


@implements(stats.gaussian_kde.logpdf)
def logpdf(self: Any, x: Array) -> Array:
    return table.call(special.logsumexp, _log_kernels(self, x), axis=1, b=held(self, "weights"))
