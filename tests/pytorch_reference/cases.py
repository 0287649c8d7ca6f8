"""The calls of gf.nn and gf.optim whose results in PyTorch are stored. Their inputs come from a formula."""

from pathlib import Path

import numpy as np

STORED = Path(__file__).with_name("numbers.npz")
STEPS = 6


def values(*shape, seed=0):
    """Irregular numbers between -2 and 2, with no ties."""
    index = np.arange(np.prod(shape, dtype=int)) + 1 + 17 * seed
    return 2 * np.sin(0.7 * index * index).reshape(shape)


def arrays(*shapes):
    return [values(*shape, seed=seed) for seed, shape in enumerate(shapes)]


def probabilities(*shape):
    weights = np.exp(values(*shape, seed=5))
    return weights / weights.sum(1, keepdims=True)


LINE = [np.array([-9.0, -3.0, -0.7, -1e-3, 0.0, 1e-3, 0.4, 2.5, 9.0])]
LABELS, CLASS_WEIGHTS = np.array([2, 0, 3, 2, 1]), np.array([0.5, 2.0, 1.0, 0.25])
PADDED = np.array([2, -100, 3, 2, -100])
RUNNING = {"running_mean": values(3, seed=3), "running_var": values(3, seed=4) ** 2}
IMAGES = arrays((2, 2, 5, 6))
QKV = arrays((2, 3, 4), (2, 5, 4), (2, 5, 2))
MASK = np.array([[1, 0, 1, 1, 0], [0, 0, 0, 0, 0], [0, 1, 1, 0, 1]], bool)

# name: (function, the arguments that are differentiated, the others)
LAYERS = {
    "linear": ("linear", arrays((2, 3, 4), (5, 4), (5,)), {}),
    "linear of a vector": ("linear", arrays((4,), (3, 4)), {}),
    "batch_norm in training": (
        "batch_norm",
        arrays((4, 3, 2), (3,), (3,)),
        RUNNING | {"training": True, "momentum": 0.3},
    ),
    "batch_norm in use": ("batch_norm", arrays((5, 3), (3,), (3,)), RUNNING | {"eps": 0.1}),
    "dropout": ("dropout", arrays((4, 6)), {"p": 0.3}),
    "embedding": ("embedding", arrays((4, 3)), {"indices": LABELS[None], "padding_idx": -1}),
    "relu": ("relu", LINE, {}),
    "sigmoid": ("sigmoid", LINE, {}),
    "gelu": ("gelu", LINE, {}),
    "gelu by tanh": ("gelu", LINE, {"approximate": "tanh"}),
    "softmax": ("softmax", arrays((3, 4)), {}),
    "softmax down columns": ("softmax", arrays((3, 4)), {"axis": 0}),
    "log_softmax": ("log_softmax", arrays((2, 3, 2)), {"axis": 1}),
    "layer_norm": ("layer_norm", arrays((2, 2, 5), (5,), (5,)), {}),
    "layer_norm alone": ("layer_norm", arrays((3, 4)), {"eps": 0.1}),
    "attention": ("attention", QKV, {}),
    "attention, causal": ("attention", QKV, {"causal": True}),
    "attention, masked": ("attention", QKV, {"mask": MASK, "scale": 0.3}),
    "attention, biased": ("attention", QKV, {"mask": values(3, 5)}),
    "conv2d": ("conv2d", arrays((2, 2, 4, 5), (3, 2, 2, 3), (3,)), {}),
    "conv2d, every option": (
        "conv2d",
        arrays((2, 4, 5, 4), (6, 2, 2, 2), (6,)),
        {"stride": (2, 3), "padding": (1, 2), "dilation": (2, 1), "groups": 2},
    ),
    "conv2d, same": ("conv2d", arrays((2, 4, 3), (2, 1, 2, 3)), {"padding": "same", "groups": 2}),
    "max_pool2d": ("max_pool2d", IMAGES, {"kernel_size": 2}),
    "max_pool2d of ties": ("max_pool2d", [np.sign(IMAGES[0])], {"kernel_size": 3, "stride": 1}),
    "max_pool2d, every option": (
        "max_pool2d",
        IMAGES,
        {"kernel_size": (2, 3), "stride": 2, "padding": 1, "dilation": (2, 1), "ceil_mode": True},
    ),
    "avg_pool2d": ("avg_pool2d", IMAGES, {"kernel_size": (2, 3), "padding": 1}),
    "avg_pool2d, rounded up": ("avg_pool2d", IMAGES, {"kernel_size": 3, "stride": 2, "padding": 1, "ceil_mode": True}),
    "avg_pool2d of the image alone": (
        "avg_pool2d",
        IMAGES,
        {"kernel_size": 2, "padding": 1, "ceil_mode": True, "count_include_pad": False},
    ),
    "mse": ("mse", arrays((3, 2), (3, 2)), {}),
    "mse, summed": ("mse", arrays((3, 2), (3, 2)), {"reduction": "sum"}),
    "cross_entropy": ("cross_entropy", arrays((5, 4)), {"target": LABELS}),
    "cross_entropy of one row": ("cross_entropy", arrays((4,)), {"target": np.array(2), "reduction": "sum"}),
    "cross_entropy of pixels": ("cross_entropy", arrays((1, 4, 5)), {"target": LABELS[None], "reduction": "none"}),
    "cross_entropy, padded": ("cross_entropy", arrays((5, 4)), {"target": PADDED, "ignore_index": -100}),
    "cross_entropy, every option": (
        "cross_entropy",
        arrays((5, 4)),
        {"target": PADDED, "weight": CLASS_WEIGHTS, "ignore_index": -100, "label_smoothing": 0.2},
    ),
    "cross_entropy of probabilities": ("cross_entropy", [values(3, 4, 2), probabilities(3, 4, 2)], {}),
    "cross_entropy of probabilities, every option": (
        "cross_entropy",
        [values(3, 4), probabilities(3, 4)],
        {"weight": CLASS_WEIGHTS, "label_smoothing": 0.2},
    ),
}


def halving(step):
    return 0.1 * 0.5**step


# name: (function, hyperparameters, the bound on the gradient's norm)
OPTIMISERS = {
    "sgd": ("sgd", {}, None),
    "sgd, damped": ("sgd", {"lr": 0.1, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.2}, None),
    "sgd, nesterov": ("sgd", {"lr": 0.1, "momentum": 0.8, "nesterov": True}, None),
    "sgd, clipped": ("sgd", {"lr": 0.1}, 5.0),
    "adam": ("adam", {}, None),
    "adam, every option": ("adam", {"lr": 0.1, "betas": (0.5, 0.8), "eps": 0.01, "weight_decay": 0.2}, None),
    "adamw": ("adamw", {}, None),
    "adamw, scheduled": ("adamw", {"lr": halving, "weight_decay": 0.3}, None),
}
PARAMETERS = arrays((2, 3), (3,))


def gradients(step):
    return [values(*parameter.shape, seed=step + 3) * (step + 1) / 2 for parameter in PARAMETERS]


def flat(*parts):
    return np.concatenate([np.ravel(part) for part in parts])
