"""Train a network that is an ordinary class, with dropout and batch normalisation, on handwritten digits."""

import numpy as np
from sklearn.datasets import load_digits

import gradfuse as gf
from gradfuse import nn, optim

BATCH = 64
ADAM = optim.adam(0.003)


class Dense:
    def __init__(self, inputs, outputs, rng):
        self.weight = rng.standard_normal((inputs, outputs)) / np.sqrt(inputs)
        self.bias = np.zeros(outputs)

    def __call__(self, x):
        return x @ self.weight + self.bias


class Norm:
    def __init__(self, width):
        self.gain, self.shift = np.ones(width), np.zeros(width)
        self.mean, self.variance = np.zeros(width), np.ones(width)

    def __call__(self, x, training):
        x, self.mean, self.variance = nn.batch_norm(x, self.mean, self.variance, self.gain, self.shift, training)
        return x


class Net:
    def __init__(self, rng, rate=0.2):
        self.hidden, self.norm, self.output = Dense(64, 128, rng), Norm(128), Dense(128, 10, rng)
        self.rng, self.rate = rng, rate

    def __call__(self, x, training=False):
        hidden = nn.relu(self.norm(self.hidden(x), training))
        return self.output(nn.dropout(hidden, self.rate, training, rng=self.rng))

    def loss(self, x, labels):
        """The net comes back too, since its running statistics have moved."""
        return nn.cross_entropy(self(x, training=True), labels), self


def step(net, state, x, labels):
    (value, net), gradient = gf.value_and_grad(Net.loss, has_aux=True)(net, x, labels)
    return *ADAM.update(net, gradient, state), value


def main(epochs=30):
    rng = np.random.default_rng(0)
    images, labels = load_digits(return_X_y=True)
    images = images / 16
    held_out, training = np.split(rng.permutation(len(images)), [360])
    net = Net(rng)
    state = ADAM.init(net)
    print(gf.check(Net.loss, net, images[:BATCH], labels[:BATCH], has_aux=True), end="\n\n")

    train = gf.compile(step, net, state, gf.spec(("n", 64)), gf.spec("n", labels.dtype), argnums=None)
    for _ in range(epochs):
        for batch in np.split(rng.permutation(training), range(BATCH, len(training), BATCH)):
            net, state, value = train(net, state, images[batch], labels[batch])

    accuracy = np.mean(net(images[held_out]).argmax(axis=1) == labels[held_out])
    print(f"last loss {value:.4f}; {accuracy:.1%} of {len(held_out)} held-out images right")
    return accuracy


if __name__ == "__main__":
    main()
