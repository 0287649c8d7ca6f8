"""Train an MLP on scikit-learn's handwritten digits, with loss, gradient and Adam's update in one compiled module."""

import time
from itertools import pairwise

import numpy as np
from sklearn.datasets import load_digits

import gradfuse as gf
from gradfuse import nn, optim

WIDTHS, EPOCHS, BATCH, RATE = (64, 128, 10), 40, 64, 0.003
ADAM = optim.adam(RATE)


def predict(params, x):
    hidden = np.tanh(nn.linear(x, params["w1"], params["b1"]))
    logits = nn.linear(hidden, params["w2"], params["b2"])
    return logits


def loss(params, x, labels):
    return nn.cross_entropy(predict(params, x), labels)


def step(params, state, x, labels):
    value, grads = gf.value_and_grad(loss)(params, x, labels)
    params, state = ADAM.update(params, grads, state)
    return params, state, value


def data():
    images, labels = load_digits(return_X_y=True)
    return (images / 16).astype(np.float32), labels


def initial(rng):
    params = {}
    for layer, (inputs, outputs) in enumerate(pairwise(WIDTHS), 1):
        params[f"w{layer}"] = (rng.standard_normal((outputs, inputs)) / np.sqrt(inputs)).astype(np.float32)
        params[f"b{layer}"] = np.zeros(outputs, np.float32)
    return params


def main():
    rng = np.random.default_rng(0)
    images, labels = data()
    held_out, training = np.split(rng.permutation(len(images)), [360])
    params = initial(rng)
    state = ADAM.init(params)

    # "n" is any batch size, so the short last batch needs no second module.
    f = gf.compile(step, params, state, gf.spec(("n", 64), "float32"), gf.spec("n", labels.dtype), argnums=None)
    print(f.source[f.source.index("def value(") : f.source.index("def value_and_grad")])
    report = gf.check(loss, params, images[:BATCH], labels[:BATCH])
    print(report, end="\n\n")

    start = time.perf_counter()
    for epoch in range(1, EPOCHS + 1):
        order = rng.permutation(training)
        for batch in np.split(order, range(BATCH, len(order), BATCH)):
            params, state, value = f(params, state, images[batch], labels[batch])
        if epoch % 10 == 0:
            print(f"epoch {epoch:3}  loss {value:.4f}")
    microseconds = 1e6 * (time.perf_counter() - start) / state["step"]

    accuracy = np.mean(predict(params, images[held_out]).argmax(axis=1) == labels[held_out])
    print(f"{accuracy:.1%} of {len(held_out)} held-out images right, at {microseconds:.0f} us per step")
    return report.ok and accuracy >= 0.95


if __name__ == "__main__":
    raise SystemExit(0 if main() else 1)
