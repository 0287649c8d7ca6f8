"""Division by the gaps between eigenvalues or singular values, where these may be 0.

For a function that is smooth in the matrix, such as v @ diag(f(w)) @ v.T, the numerator vanishes with the gap, and
the quotient holds a slope of f that no cotangent carries. L'Hopital's rule gives it, from the numerator's slope as
the tied values move apart. Where that cannot be had, the term is left out with a warning.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence

import numpy as np

from gradfuse.compiler.ir import Array, Type
from gradfuse.compiler.ir.op import Usually
from gradfuse.compiler.ops.kernel import Kernel
from gradfuse.compiler.ops.linalg.common import adjoint, conjugate, identity, like_first
from gradfuse.compiler.ops.linalg.dependence import dependence, reads_matrix
from gradfuse.compiler.ops.linalg.freedom import significant


def warn_of_tie() -> None:
    warnings.warn(
        "the gradient may be incomplete: it passes through the vectors of a repeated eigenvalue or singular value, "
        "or of a singular value of 0; use a function of the whole matrix, such as solve or expm, or separate the "
        "values",
        RuntimeWarning,
        stacklevel=3,
    )


def within_rounding(gaps: Array, values: Array) -> Array:
    return gaps <= 4 * values.shape[-1] * np.finfo(values.dtype).eps * abs(values).max(-1, initial=0)[..., None, None]


def are_apart(values: Array) -> Array:
    """For each sorted value, whether it is far from the one before. The first is not."""
    reach = np.finfo(values.dtype).eps ** (1 / 3) * abs(values).max(-1, keepdims=True, initial=1)
    return ~(abs(np.diff(values, prepend=values[..., :1])) <= reach)


def tied_pairs(values: Array, d_values: Array, numerator: Array, mixing: Array, doubt: bool, rebuilt: bool) -> Array:
    """The pairs of values whose gap is not to divide `numerator`, since both are no more than rounding errors.

    `mixing` is the gradient in the vectors, in their own basis. `doubt` says that the quotient's limit is unknown,
    and `rebuilt` that the function could have computed the values again, as in v.T @ a @ v.
    """
    gaps, apart = abs(values[..., None, :] - values[..., None]), ~np.eye(values.shape[-1], dtype=bool)
    tied = within_rounding(gaps, values)
    if (tied & apart).any():
        rough = significant(numerator, mixing)
        uneven = significant(d_values[..., None, :] - d_values[..., None], d_values[..., None])
        if (tied & apart & (rough | uneven | doubt | (significant(mixing, mixing) & rebuilt))).any():
            warn_of_tie()
        tied &= (gaps == 0) | ~rough  # a graded matrix can have real gaps this small
    return tied | ~apart


def tie_directions(values: Array, singular: bool) -> tuple[Array, Array]:
    """Two ways to move each cluster of sorted values: apart, and together. A singular value of 0 moves too."""
    labels, size = np.cumsum(are_apart(values), -1), values.shape[-1]
    if (labels[..., -1:] == size - 1).all():  # all are far apart, as on most calls
        return np.zeros_like(values), ((values == 0) & singular).astype(values.dtype)
    below, above = labels[..., None, :] < labels[..., None], labels[..., None, :] > labels[..., None]
    first, last = below.sum(-1), size - 1 - above.sum(-1)
    apart = np.arange(size) - (first + last) / 2
    return apart.astype(values.dtype), ((first < last) | ((values == 0) & singular)).astype(values.dtype)


def tie_correction(
    quotient: Array, tied: Array, mixing: Array, spread: Array, shifted: Array, values: Array, steps: Array
) -> Array:
    """What turns `quotient` into its limit, where that is the more accurate of the two.

    `spread` is the numerator's slope as the values move by `steps`, and `shifted` as they move together.
    """
    if not steps.any():
        return np.zeros_like(quotient)
    gaps, moved = values[..., None, :] - values[..., None], steps[..., None, :] - steps[..., None]
    places = np.arange(values.shape[-1]) - steps  # the middle of each value's cluster
    near = (places[..., None, :] == places[..., None]) & (moved != 0)
    with np.errstate(all="ignore"):
        limit = (spread - spread.conj().mT) / moved
        finite = np.isfinite(limit)
        # If the function is smooth, tied values that move together leave the numerator at 0.
        scale = np.nan_to_num(abs(spread) + abs(shifted), posinf=0)
        if (near & tied & (~finite | significant(shifted - shifted.conj().mT, scale))).any():
            warn_of_tie()
        largest = abs(values).max(-1)[..., None, None]
        noise = 2 * np.finfo(values.dtype).eps * (abs(mixing).max((-2, -1), keepdims=True) + abs(limit) * largest)
        better = near & finite & (tied | (abs((limit - quotient) * gaps) <= noise))
        return np.where(better, limit - quotient, 0)


def unless_scaled_away(g: Array, values: Array, slopes: Array) -> Array:
    """A copy of g, with a warning if the gradient in the vectors of a singular value of 0 grows with that value."""
    zero = (values == 0)[..., None, :]
    if zero.any() and (zero & (significant(slopes, slopes) | ~np.isfinite(slopes))).any():
        warn_of_tie()
    return g.copy()


def _quotient(
    numerator: Array, mixing: Array, values: Array, d_values: Array, doubt: bool, rebuilt: bool = False
) -> tuple[Array, Array]:
    d_values = np.zeros_like(values) if d_values is None else d_values
    tied = TIED_PAIRS(values, d_values, numerator, mixing, doubt=doubt, rebuilt=rebuilt)
    return np.where(tied, 0, numerator / np.where(tied, 1, values[..., None, :] - values[..., None])), tied


def over_complex_gaps(numerator: Array, mixing: Array, values: Array, d_values: Array | None) -> Array:
    """numerator[i, j] / conj(values[j] - values[i]), and 0 on the diagonal and at ties."""
    path = dependence(values, [numerator])
    doubt = path is None or bool(path.nodes)
    return _quotient(numerator, mixing, conjugate(values), d_values, doubt, reads_matrix(values, numerator))[0]


def over_gaps(mixing: Array, scale: Array, values: Array, d_values: Array | None, sides: Sequence[Array] = ()) -> Array:
    """(mixing - mixing^H)[i, j] / (values[j] - values[i]), its limit at ties, and 0 on the diagonal.

    `values` is a result of the decomposition itself. `sides` are the gradients in the singular vectors, for an SVD.
    """
    numerator, trace = mixing - adjoint(mixing), values._trace()
    apart, together = TIE_DIRECTIONS(values, singular=bool(sides))
    needed = together.any()
    if trace.eager and not trace.example(needed.node):
        return _quotient(numerator, scale, values, None, doubt=False)[0]
    path = dependence(values, [mixing, *sides])
    if path is not None and not path.nodes:
        return _quotient(numerator, scale, values, d_values, doubt=False, rebuilt=reads_matrix(values, mixing))[0]
    if path is not None:
        quotient, tied = _quotient(numerator, scale, values, None, doubt=False)

        def correct() -> Array | None:
            slopes = trace.sweep.slopes(path, (apart, together))
            if slopes is None:
                return None
            (spread, *_), (shifted, *grown) = slopes
            result = TIE_CORRECTION(quotient, tied, scale, spread, shifted, values, apart)
            for slope in grown:
                result = UNLESS_SCALED_AWAY(result, values, slope)
            return result

        if (correction := trace.sweep.when(needed, correct)) is not None:
            return quotient + correction
    quotient = _quotient(numerator, scale, values, None, doubt=True)[0]
    return UNLESS_SCALED_AWAY(quotient, values, np.ones_like(scale)) if sides else quotient


def _usually_untied(values: Array, *rest: Array, **flags: bool) -> Usually:
    tied = within_rounding(abs(values[..., None, :] - values[..., None]), values) & ~identity(values)
    return Usually(lambda values, *rest: np.zeros_like(rest[-1], bool) | identity(values), unless=tied)


def _usually_still(values: Array, singular: bool) -> Usually:
    near = ~are_apart(values) & (np.arange(values.shape[-1], like=values) > 0)
    return Usually(lambda values: (np.zeros_like(values),) * 2, unless=near | ((values == 0) & singular))


TIED_PAIRS = Kernel(
    tied_pairs,
    lambda *types, **params: Type(types[-1].shape, np.dtype(bool)),
    None,
    core=(1, 1, 2, 2),
    reverse_only=True,
    written_out=_usually_untied,
)
TIE_DIRECTIONS = Kernel(
    tie_directions, lambda values, singular: Type.several([values, values]), None, core=(1,), written_out=_usually_still
)
TIE_CORRECTION = Kernel(tie_correction, like_first, None, core=(2, 2, 2, 2, 2, 1, 1), rare=True)
UNLESS_SCALED_AWAY = Kernel(
    unless_scaled_away,
    like_first,
    lambda i, g, *_: None if i else g,
    core=(2, 1, 2),
    written_out=lambda g, values, slopes: Usually(lambda g, *_: g, unless=values == 0),
)
