"""Bins, histograms and flat positions. Gradients pass through weights and edges, never through a bin's number."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from gradfuse.compiler.errors import BadTypeError, ShapeError, unhandled
from gradfuse.compiler.ir import Array, sizes
from gradfuse.compiler.library._require import require
from gradfuse.compiler.library.foreign import as_it_stands
from gradfuse.compiler.ops.basic import STOP_GRADIENT
from gradfuse.compiler.ops.indexing import SCATTER
from gradfuse.compiler.tracing.define import as_shape, asarray, cast, full, implements, inexact, is_traced, operand
from gradfuse.compiler.tracing.layouts import Order
from gradfuse.compiler.tracing.trace import current


def _integers(x: Any, what: str) -> Array:
    x = asarray(x)
    if x.dtype.kind not in "iub" and x.size != 0:
        raise BadTypeError(f"{what} must be integers, not {x.dtype}", "Convert them with .astype(int).")
    return cast(x, np.intp)


def _totals(bins: Array, weights: Array, length: Any) -> Array:
    if weights.ndim != bins.ndim or not all(map(sizes.agree, weights.shape, bins.shape)):
        raise ShapeError(f"weights of shape {weights.shape} do not fit values of shape {bins.shape}")
    return SCATTER(full(length, 0, weights.dtype), weights.reshape(-1), bins.reshape(-1), axis=0, add=True)


@implements(np.bincount)
def bincount(x: Array, weights: Array | None = None, minlength: Any = 0) -> Array:
    x, trace = _integers(x, "the bins of np.bincount"), current()
    if trace.is_constant(x.node) and not is_traced(minlength):
        counts = asarray(np.bincount(trace.example(x.node), minlength=minlength))
    elif trace.eager or x.ndim != 1 or not isinstance(minlength, int) or minlength < 0:
        counts = as_it_stands(np.bincount, x, minlength=minlength)
    else:
        require(x.min(initial=0) >= 0, "the bins of np.bincount must not be negative")
        counts = _totals(x, full(x.shape, 1, np.intp), trace.measure((x.max(initial=minlength - 1) + 1).node))
    if weights is None:
        return counts
    if weights.dtype.kind == "c":
        raise BadTypeError("np.bincount takes no complex weights", "Count the real and imaginary parts separately.")
    return _totals(x, cast(weights, float), counts.shape[0])


@implements(np.digitize)
def digitize(x: Array, bins: Array, right: bool = False) -> Array:
    if "c" in (x.dtype.kind, bins.dtype.kind):
        raise BadTypeError("complex values cannot be put in bins", "Take the real part or the modulus.")
    rising = ~np.any(bins[1:] < bins[:-1])
    require(rising | ~np.any(bins[1:] > bins[:-1]), "bins must rise or fall throughout")
    found = np.searchsorted(np.where(rising, bins, bins[::-1]), x, side="left" if right else "right")
    return np.where(rising, found, bins.size - found)


def _edges(values: Array, bins: Any, limits: Any) -> Array:
    if not isinstance(bins, sizes.Size) and asarray(bins).ndim:
        edges = asarray(bins)
        if edges.ndim > 1:
            raise ShapeError(f"the edges of bins cannot have shape {edges.shape}")
        require(~(edges[1:] < edges[:-1]), "the edges of bins must rise")
        return edges
    count = as_shape(bins)[0]
    require(count >= 1, "there must be at least one bin")
    if limits is None:
        values, empty = inexact(values), asarray(values.size) == 0
        limits = np.where(empty, 0, values.min(initial=np.inf)), np.where(empty, 1, values.max(initial=-np.inf))
    low, high = map(operand, limits)
    require(np.isfinite(low) & np.isfinite(high) & (low <= high), "the range of a histogram must be finite and rise")
    dtype, same = np.result_type(low, high, 1.0), low == high
    low, high = cast(low, dtype), cast(high, dtype)
    return np.linspace(np.where(same, low - 0.5, low), np.where(same, high + 0.5, high), count + 1)


def _bin_numbers(values: Array, edges: Array) -> Array:
    """From 1 up. Values outside the edges get 0 or len(edges); the last edge belongs to the last bin."""
    return np.searchsorted(edges, values, side="right") - cast(values == edges[-1], np.intp)


@implements(np.histogram_bin_edges)
def histogram_bin_edges(a: Array, bins: Any = 10, range: Any = None, weights: Array | None = None) -> Array:
    if a.dtype.kind == "c":
        raise unhandled("a histogram", "complex values")
    a = cast(a, np.uint8) if a.dtype == bool else a
    if isinstance(bins, str):
        if weights is not None:
            raise BadTypeError(f"bins={bins!r} cannot be used with weights", "Give the number of bins.")
        bins = as_it_stands(np.histogram_bin_edges, STOP_GRADIENT(a), bins, range).size - 1
    edges = _edges(a, bins, range)
    if isinstance(bins, sizes.Size) or not asarray(bins).ndim:
        edges = cast(edges, np.result_type(a, *map(operand, () if range is None else range), 1.0))
    return edges


@implements(np.histogram)
def histogram(
    a: Array, bins: Any = 10, range: Any = None, density: bool | None = None, weights: Array | None = None
) -> tuple[Array, Array]:
    edges = histogram_bin_edges(a, bins, range, weights)
    weights = full(a.shape, 1, np.intp) if weights is None else weights
    counts = _totals(_bin_numbers(a, edges), weights, edges.size + 1)[1:-1]
    return counts / cast(np.diff(edges), float) / counts.sum() if density else counts, edges


@implements(np.histogramdd)
def histogramdd(
    sample: Any, bins: Any = 10, range: Any = None, density: bool | None = None, weights: Array | None = None
) -> tuple[Array, list[Array]]:
    rows = not isinstance(sample, list | tuple) and asarray(sample).ndim == 2
    columns = list(asarray(sample).T if rows else np.atleast_2d(asarray(sample)))
    each = list(bins) if isinstance(bins, list | tuple) or asarray(bins).ndim else [bins] * len(columns)
    limits = [None] * len(columns) if range is None else list(range)
    if not len(columns) == len(each) == len(limits):
        raise ShapeError(f"bins and range need an entry for each of the sample's {len(columns)} dimensions")
    edges = list(map(_edges, columns, each, limits))
    shape = [e.size + 1 for e in edges]
    flat = _flat_positions(list(map(_bin_numbers, columns, edges)), shape)
    weights = full(flat.shape, 1.0) if weights is None else cast(weights, float)
    counts = _totals(flat, weights, sizes.count(shape)).reshape(shape)[(slice(1, -1),) * len(shape)]
    if density:
        counts = counts / counts.sum() / functools.reduce(np.multiply.outer, [inexact(np.diff(e)) for e in edges])
    return counts, edges


@implements(np.histogram2d)
def histogram2d(
    x: Array, y: Array, bins: Any = 10, range: Any = None, density: bool | None = None, weights: Array | None = None
) -> tuple[Array, Array, Array]:
    length = len(bins) if isinstance(bins, list | tuple) else getattr(bins, "size", 1)
    counts, edges = histogramdd([x, y], bins if length in (1, 2) else [bins, bins], range, density, weights)
    return counts, edges[0], edges[1]


def _flat_positions(indices: list[Array], shape: Any) -> Array:
    flat = indices[0]
    for index, size in zip(indices[1:], shape[1:]):
        flat = flat * size + index
    return flat


def _direction(order: Order) -> int:
    if order not in ("C", "F", None):
        raise ShapeError(f"order cannot be {order!r}", "Pass 'C' or 'F'.")
    return -1 if order == "F" else 1


@implements(np.ravel_multi_index)
def ravel_multi_index(multi_index: Any, dims: Any, mode: Any = "raise", order: Order = "C") -> Array:
    shape, step, indices = as_shape(dims), _direction(order), []
    modes = [mode] * len(shape) if isinstance(mode, str) else mode
    for given, size, how in zip(multi_index, shape, modes, strict=True):
        index = _integers(given, "indices")
        if how == "raise":
            require((index >= 0) & (index < size), f"an index is out of bounds for shape {shape}")
        elif how not in ("wrap", "clip"):
            raise unhandled("numpy.ravel_multi_index", f"mode={how!r}")
        indices.append(index % size if how == "wrap" else np.clip(index, 0, size - 1) if how == "clip" else index)
    return _flat_positions(indices[::step], shape[::step])


@implements(np.unravel_index)
def unravel_index(indices: Array, shape: Any, order: Order = "C") -> tuple[Array, ...]:
    flat, shape, step, found = _integers(indices, "indices"), as_shape(shape), _direction(order), []
    require((flat >= 0) & (flat < sizes.count(shape)), f"an index is out of bounds for shape {shape}")
    for size in shape[::-step]:
        flat, index = np.divmod(flat, size)
        found.append(index)
    return tuple(found[::-step])
