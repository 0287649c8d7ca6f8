"""The functions whose generated modules are kept in golden/. `make docs` writes those again."""

import numpy as np

import gradfuse as gf


def ridge(w, x, y):
    z = x @ w
    residual = z - y
    loss = np.mean(residual**2) + 0.1 * np.sum(w**2)
    return loss


def mlp(params, x):
    hidden = np.maximum(x @ params["w1"] + params["b1"], 0)
    out = hidden @ params["w2"]
    return np.mean(out**2)


def decay(rate, shocks):
    level = np.zeros(len(shocks))
    for t in range(1, len(shocks)):
        level[t] = rate * level[t - 1] + shocks[t]
    return np.sum(level**2)


def single(*shape):
    return gf.spec(shape, "float32")


MODELS = {
    "ridge": (ridge, gf.spec(30), gf.spec(("n", 30)), gf.spec("n")),
    "mlp": (mlp, {"w1": single(8, 16), "b1": single(16), "w2": single(16, 2)}, single(32, 8)),
    "decay": (decay, 0.9, gf.spec(100)),
}


def source(name):
    return gf.compile(*MODELS[name]).source
