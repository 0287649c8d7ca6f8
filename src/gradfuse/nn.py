"""Layers and losses as plain functions of arrays, traced or not. Layouts and defaults are PyTorch's."""

from __future__ import annotations

from typing import Any

import numpy as np

from gradfuse._activations import gelu, relu, sigmoid
from gradfuse._images import avg_pool2d, conv2d, max_pool2d
from gradfuse._operands import as_array, floats, is_zero, number, one_of
from gradfuse.compiler.errors import BadIndexError, BadTypeError, ShapeError
from gradfuse.compiler.ir import Array, sizes
from gradfuse.compiler.ir.types import AxisLike
from gradfuse.compiler.library.gradfuse_.custom import stop_gradient
from gradfuse.compiler.ops.elementwise import absorb, nonzero_or_one
from gradfuse.compiler.tracing import define
from gradfuse.compiler.tracing.python import hooks

__all__ = [
    "attention",
    "avg_pool2d",
    "batch_norm",
    "conv2d",
    "cross_entropy",
    "dropout",
    "embedding",
    "gelu",
    "layer_norm",
    "linear",
    "log_softmax",
    "max_pool2d",
    "mse",
    "relu",
    "sigmoid",
    "softmax",
]


def _same(a: sizes.Shape, b: sizes.Shape) -> bool:
    return len(a) == len(b) and all(map(sizes.agree, a, b))


def _stretches(shape: sizes.Shape, to: sizes.Shape) -> bool:
    """Whether `shape` broadcasts to `to`, and leaves that as it is."""
    return len(shape) <= len(to) and all(a == 1 or sizes.agree(a, b) for a, b in zip(shape[::-1], to[::-1]))


def linear(x: Array, weight: Array, bias: Array | None = None) -> Array:
    """x @ weight.T + bias, over the last axis of `x`. `weight` is (out, in)."""
    x, weight, bias = floats("linear", x, weight, bias)
    if weight.ndim not in (1, 2) or not _same(x.shape[-1:], weight.shape[-1:]):
        raise ShapeError(
            f"a weight of shape {weight.shape} does not fit an input of shape {x.shape}",
            "The input is (..., in), and the weight (out, in).",
        )
    result = np.tensordot(x, weight, (-1, -1))[()]  # one product, and a gradient that is laid out like the weight
    if bias is not None and not _stretches(bias.shape, result.shape):
        raise ShapeError(f"a bias of shape {bias.shape} does not fit a result of shape {result.shape}", "It is (out,).")
    return result if bias is None else result + bias


def _exponentials(x: Array, axis: AxisLike) -> tuple[Array, Array, Array]:
    """A shift that cancels, exp(x - shift), and its sum. A row that is all -inf gives zeros, and a sum of 1."""
    top = np.maximum(stop_gradient(x).max(axis, keepdims=True), np.finfo(x.dtype).min)
    terms = np.exp(x - top)
    total = terms.sum(axis, keepdims=True)
    return top, terms, total + (total == 0)


@np.errstate(all="ignore")
def softmax(x: Array, axis: int | tuple[int, ...] = -1) -> Array:
    """exp(x), scaled to sum to 1 along `axis`. A row that is all -inf gives zeros."""
    (x,) = floats("softmax", x)
    _, terms, total = _exponentials(x, axis)
    return terms / total


@np.errstate(all="ignore")
def log_softmax(x: Array, axis: int | tuple[int, ...] = -1) -> Array:
    """The logarithm of `softmax`, also where that underflows."""
    (x,) = floats("log_softmax", x)
    top, _, total = _exponentials(x, axis)
    return x - top - np.log(total)


@np.errstate(all="ignore")
def layer_norm(x: Array, weight: Array | None = None, bias: Array | None = None, eps: float = 1e-5) -> Array:
    """Give the last axis mean 0 and variance 1, then multiply by `weight` and add `bias`."""
    x, weight, bias = floats("layer_norm", x, weight, bias)
    for name, given in ("weight", weight), ("bias", bias):
        if given is not None and not _stretches(given.shape, x.shape):
            raise ShapeError(
                f"a {name} of shape {given.shape} does not fit an input of shape {x.shape}",
                "Call layer_norm(x, weight, bias), with a weight and a bias as long as the last axis.",
            )
    centred = x - x.mean(-1, keepdims=True)
    unit = np.maximum(abs(stop_gradient(centred)).max(-1, keepdims=True), 1)  # so that the squares cannot overflow
    scaled = centred / unit
    variance = (scaled * scaled).mean(-1, keepdims=True)
    result = scaled * (1 / np.sqrt(variance + as_array(number("eps", eps), x.dtype) / unit / unit))
    result = result if weight is None else result * weight
    return result if bias is None else result + bias


@np.errstate(all="ignore")
def batch_norm(
    x: Array,
    running_mean: Array | None,
    running_var: Array | None,
    weight: Array | None = None,
    bias: Array | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> tuple[Array, Array | None, Array | None]:
    """Normalise each channel, which is axis 1. Returns the result, and the next running mean and variance.

    In training the batch's own statistics are used, and the running ones move towards them; they may then be None.
    Otherwise the running ones are used, and stay. No gradient reaches them.
    """
    x, weight, bias, *running = floats("batch_norm", x, weight, bias, *stop_gradient((running_mean, running_var)))
    if x.ndim < 2 or not all(v is None or _same(v.shape, x.shape[1:2]) for v in (weight, bias, *running)):
        raise ShapeError(
            f"the statistics, weight and bias must each have one value for each channel of an input of shape {x.shape}",
            "The input is (batch, channels, ...).",
        )
    if not training and any(v is None for v in running):
        raise BadTypeError("batch_norm needs running statistics, unless it is training", "Pass training=True.")
    axes, across = (0, *range(2, x.ndim)), (slice(None), *[None] * (x.ndim - 2))
    mean, variance = running
    if training:
        count, share = sizes.count(x.shape[axis] for axis in axes), number("momentum", momentum, None, 1)
        if count == 1:
            raise ShapeError("one value for each channel has no variance", "Train on larger batches.")
        mean = x.mean(axes)
        variance = np.square(x - mean[across]).mean(axes)
        fresh = stop_gradient((mean, variance * as_array(count / (count - 1), x.dtype)))
        running = [
            old if old is None else old + as_array(share, x.dtype) * (new - old) for old, new in zip(running, fresh)
        ]
    factor = 1 / np.sqrt(variance + as_array(number("eps", eps), x.dtype))
    result = (x - mean[across]) * (factor if weight is None else factor * weight)[across]
    return result if bias is None else result + bias[across], running[0], running[1]


@np.errstate(all="ignore")
def dropout(x: Array, p: float = 0.5, training: bool = True, *, rng: Any = None) -> Array:
    """Set each element to 0 with probability `p`, and divide the others by 1 - p.

    Those are dropped where `rng.random(x.shape) < p`. `rng` is a NumPy generator, by default the global one.
    """
    (x,), p = floats("dropout", x), stop_gradient(number("p", p, below=None, at_most=1))
    if not training or is_zero(p):
        return x.copy()
    if not (rng is None or isinstance(rng, np.random.Generator | np.random.RandomState)):
        raise BadTypeError(f"rng must be a NumPy generator, not {rng!r}", "Pass np.random.default_rng(seed).")
    kept = hooks.route((np.random if rng is None else rng).random)(x.shape) >= p
    return np.where(kept, x * (1 / (1 - as_array(p, x.dtype))), 0)[()]


def embedding(indices: Array, weight: Array, padding_idx: int | None = None) -> Array:
    """The rows of `weight` that `indices` name. The row `padding_idx` gets no gradient."""
    (weight,), indices = floats("embedding", weight), as_array(indices)
    if indices.dtype.kind not in "iu" or weight.ndim != 2:
        raise BadTypeError(
            f"embedding takes integers and a matrix, not {indices.dtype} and shape {weight.shape}",
            "Call embedding(indices, weight), with a row of the weight for each entry.",
        )
    weight = define.asarray(weight) if define.is_traced(indices) else weight
    rows = np.take(weight, _checked_labels(as_array(indices, np.intp), weight.shape[0], "index", "rows"), axis=0)
    if padding_idx is None:
        return rows
    if not -weight.shape[0] <= padding_idx < weight.shape[0]:
        raise BadIndexError(f"padding_idx={padding_idx} is not among the {weight.shape[0]} rows")
    return np.where((indices == padding_idx % weight.shape[0])[..., None], stop_gradient(rows), rows)


def _masked(scores: Array, mask: Array) -> Array:
    if mask.dtype.kind not in "bf":
        raise BadTypeError(
            f"a mask of {mask.dtype} could mean two things",
            "Pass bools that are True where a query may look, or floats to add to the scores.",
        )
    if not _stretches(mask.shape, scores.shape):
        raise ShapeError(
            f"a mask of shape {mask.shape} does not fit scores of shape {scores.shape}", "It is (..., queries, keys)."
        )
    return np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + as_array(mask, scores.dtype)


@np.errstate(all="ignore")
def attention(
    q: Array, k: Array, v: Array, causal: bool = False, *, mask: Array | None = None, scale: float | None = None
) -> Array:
    """softmax(q @ k.mT * scale) @ v, for arrays of (..., positions, width). `scale` defaults to 1 / sqrt(width).

    With `causal`, query i sees keys 0 to i. `mask` is True where a query may look, or else floats to add to the
    scores. A query that may look nowhere gives zeros.
    """
    q, k, v = floats("attention", q, k, v)
    if min(q.ndim, k.ndim, v.ndim) < 2 or not _same((q.shape[-1], k.shape[-2]), (k.shape[-1], v.shape[-2])):
        raise ShapeError(
            f"q, k and v of shapes {q.shape}, {k.shape} and {v.shape} do not fit together",
            "They are (..., queries, width), (..., keys, width) and (..., keys, any width).",
        )
    if np.ndim(causal):
        raise BadTypeError("causal is True or False", "Pass an array as mask=.")
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    scores = (q * as_array(scale, q.dtype)) @ k.mT
    if mask is not None:
        scores = _masked(scores, as_array(mask))
    if causal:
        queries, keys = (np.arange(size, like=scores) for size in scores.shape[-2:])
        scores = _masked(scores, keys <= queries[:, None])
    _, terms, total = _exponentials(scores, -1)
    return terms @ v / total  # dividing last leaves one array of scores for the backward pass to keep


def _reduced(losses: Array, reduction: str) -> Array:
    one_of("reduction", reduction, "mean", "sum", "none")
    return losses if reduction == "none" else losses.sum() if reduction == "sum" else losses.mean()


def mse(x: Array, target: Array, reduction: str = "mean") -> Array:
    """The squared differences, reduced by "mean", "sum" or "none". `target` may be broadcast, but `x` may not."""
    x, target = floats("mse", x, target)
    if not _stretches(target.shape, x.shape):
        raise ShapeError(
            f"a target of shape {target.shape} does not fit a prediction of shape {x.shape}",
            "Give them one shape: (n, 1) against (n,) would compare every pair.",
        )
    return _reduced(np.square(x - target), reduction)


def _checked_labels(labels: Array, classes: Any, one: str = "label", many: str = "classes") -> Array:
    """Labels that cannot count from the end: indexing refuses all that are out of range."""
    if isinstance(labels, np.ndarray) and isinstance(classes, int):
        for label in labels[(labels < 0) | (labels >= classes)][:1]:
            raise BadIndexError(
                f"the {one} {label} is not among the {classes} {many}",
                f"Number the {many} from 0"
                + ", and pass ignore_index for a label that marks padding" * (one == "label")
                + ".",
            )
        return labels
    return np.where(labels < 0, classes, labels)


def _label_losses(logits: Array, labels: Array, weight: Array | None, smoothing: Any) -> tuple[Array, Array | None]:
    """Each row's loss and, with class weights, its label's weight. Only the labelled logits are picked out."""
    top, _, total = _exponentials(logits, -1)
    places = np.ix_(*[np.arange(size, like=logits) for size in logits.shape[:-1]])
    losses = top.squeeze(-1) - logits[(*places, labels)] + np.log(total.squeeze(-1))
    weights = None if weight is None else np.take(weight, labels)
    losses = losses if weights is None else absorb(weights, losses)
    if not is_zero(smoothing):
        uniform = _expected_losses(logits, np.ones_like(logits, shape=()) / logits.shape[-1], weight)
        losses = absorb(as_array(1 - smoothing, logits.dtype), losses)
        losses = losses + absorb(as_array(smoothing, logits.dtype), uniform)
    return losses, weights


def _expected_losses(logits: Array, probabilities: Array, weight: Array | None) -> Array:
    """A class of probability 0 adds nothing, even if its logit is -inf."""
    shares = probabilities if weight is None else probabilities * weight
    return -absorb(shares, log_softmax(logits)).sum(-1)


@np.errstate(all="ignore")
def cross_entropy(
    logits: Array,
    target: Array,
    weight: Array | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    axis: int | None = None,
) -> Array:
    """The negative log-likelihood of `target` under softmax(logits), reduced by "mean", "sum" or "none".

    The classes lie along `axis`: by default 1, or 0 in a vector. `target` holds integer labels and lacks that axis,
    or holds probabilities in the shape of `logits`. `weight` has a factor for each class. Labels that equal
    `ignore_index` are left out; any other that is negative or too large is an error.
    """
    target, smoothing = as_array(target), number("label_smoothing", label_smoothing, below=None, at_most=1)
    labelled = target.dtype.kind in "iu"
    logits, weight, cast = floats("cross_entropy", logits, weight, target)
    axis = define.as_axis(min(logits.ndim - 1, 1) if axis is None else axis, logits.ndim)
    rows = np.moveaxis(logits, axis, -1)
    classes = rows.shape[-1]
    if not _same(target.shape, rows.shape[:-1] if labelled else logits.shape):
        raise ShapeError(
            f"a {target.dtype} target of shape {target.shape} does not fit logits of shape {logits.shape}",
            f"With the classes along axis {axis}, pass integer labels of shape {rows.shape[:-1]}, or float "
            f"probabilities of shape {logits.shape}." + " If the classes come last, pass axis=-1." * (rows.ndim > 2),
        )
    if weight is not None and not _same(weight.shape, (classes,)):
        raise ShapeError(f"the weight has shape {weight.shape}, for {classes} classes", "Give one to each.")
    if not labelled:
        if ignore_index is not None:
            raise BadTypeError("ignore_index needs integer labels", "Leave it out, and set those rows to 0.")
        probabilities = np.moveaxis(cast, axis, -1)
        if not is_zero(smoothing):
            probabilities = probabilities + as_array(smoothing, rows.dtype) * (1 / classes - probabilities)
        return _reduced(_expected_losses(rows, probabilities, weight), reduction)

    labels = as_array(target, np.intp)
    kept = None if ignore_index is None else labels != ignore_index
    labels = _checked_labels(labels if kept is None else np.where(kept, labels, 0), classes)
    losses, weights = _label_losses(rows, labels, weight, smoothing)
    if kept is not None:
        losses = np.where(kept, losses, 0)[()]
        weights = as_array(kept, rows.dtype) if weights is None else weights * kept
    if reduction == "mean" and weights is not None:
        return losses.sum() / nonzero_or_one(weights.sum())
    return _reduced(losses, reduction)
