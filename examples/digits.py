"""Compile an MLP that is written in plain NumPy, check it, and train it on scikit-learn's handwritten digits."""

import time
from itertools import pairwise

import numpy as np
from sklearn.datasets import load_digits

import gradfuse as gf

EPOCHS, BATCH, RATE, MOMENTUM = 40, 64, 0.05, 0.9


def predict(params, x):
    hidden = np.tanh(x @ params["w1"] + params["b1"])
    logits = hidden @ params["w2"] + params["b2"]
    return logits


def loss(params, x, labels):
    logits = predict(params, x)
    shifted = logits - logits.max(axis=1, keepdims=True)
    log_p = shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    return -np.mean(log_p[np.arange(len(x)), labels])


def main():
    rng = np.random.default_rng(0)
    images, labels = load_digits(return_X_y=True)
    images = (images / 16).astype(np.float32)
    held_out, training = np.split(rng.permutation(len(images)), [360])
    params = {}
    for layer, (inputs, outputs) in enumerate(pairwise([64, 128, 10]), 1):
        params[f"w{layer}"] = (rng.standard_normal((inputs, outputs)) / np.sqrt(inputs)).astype(np.float32)
        params[f"b{layer}"] = np.zeros(outputs, np.float32)

    # "n" is any batch size, so the short last batch needs no second module.
    f = gf.compile(loss, params, gf.spec(("n", 64), "float32"), gf.spec("n", labels.dtype))
    print(f.source[f.source.index("def value_and_grad") : f.source.index("def grad")])
    report = gf.check(f, params, images[:BATCH], labels[:BATCH])
    print(report, end="\n\n")

    velocity = {name: np.zeros_like(value) for name, value in params.items()}
    steps, start = 0, time.perf_counter()
    for epoch in range(1, EPOCHS + 1):
        order = rng.permutation(training)
        for batch in np.split(order, range(BATCH, len(order), BATCH)):
            value, grads = f.value_and_grad(params, images[batch], labels[batch])
            for name in params:
                velocity[name] = MOMENTUM * velocity[name] - RATE * grads[name]
                params[name] += velocity[name]
            steps += 1
        if epoch % 10 == 0:
            print(f"epoch {epoch:3}  loss {value:.4f}")
    seconds = time.perf_counter() - start

    accuracy = np.mean(predict(params, images[held_out]).argmax(axis=1) == labels[held_out])
    print(f"{accuracy:.1%} of {len(held_out)} held-out images right, at {1e6 * seconds / steps:.0f} us per step")
    return report.ok and accuracy >= 0.95


if __name__ == "__main__":
    raise SystemExit(0 if main() else 1)
