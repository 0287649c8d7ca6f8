"""Train the network of digits.py in mixed precision, as PyTorch code.

    python examples/digits_torch.py [float16 | bfloat16] [device]
    torchrun --nproc-per-node 2 examples/digits_torch.py

Under torchrun each rank takes its share of every batch.
"""

import sys

import numpy as np
import torch
from digits import BATCH, EPOCHS, RATE, data, initial, loss, predict
from torch import distributed

import gradfuse as gf
from gradfuse import optim

ADAM = optim.loss_scaled(optim.adam(RATE))  # bfloat16 has float32's range, and there the scale does nothing


def step(params, state, x, labels):
    grads = gf.grad(lambda params: ADAM.scale(loss(params, x, labels), state))(params)
    return ADAM.update(params, grads, state)


def train(autocast="float16", device="cpu"):
    rng, (images, labels) = np.random.default_rng(0), data()
    held_out, training = np.split(rng.permutation(len(images)), [360])
    params, shared = initial(rng), distributed.is_initialized()
    rank, ranks = (distributed.get_rank(), distributed.get_world_size()) if shared else (0, 1)
    state = ADAM.init(params)
    batch_specs = gf.spec(("n", 64), "float32"), gf.spec("n", labels.dtype)
    options = {"backend": "torch", "device": device, "autocast": autocast, "all_reduce": shared}
    f = gf.compile(step, params, state, *batch_specs, argnums=None, **options)

    x, y = torch.tensor(images, device=device), torch.tensor(labels, device=device)
    for epoch in range(EPOCHS):
        if epoch == EPOCHS // 2:  # force an overflow, to show that float16 gets over it
            state["scale"] = state["scale"] * 2**16
        for batch in torch.tensor(rng.permutation(training), device=device).split(BATCH):
            params, state = f(params, state, x[batch[rank::ranks]], y[batch[rank::ranks]])

    weights = {name: weight.cpu().numpy() for name, weight in params.items()}
    return np.mean(predict(weights, images[held_out]).argmax(axis=1) == labels[held_out]), state


if __name__ == "__main__":
    if distributed.is_torchelastic_launched():
        distributed.init_process_group()
    accuracy, state = train(*sys.argv[1:])
    print(f"{accuracy:.1%} of the held-out images right; {state['skipped']} steps skipped; scale {state['scale']:.3g}")
    if distributed.is_initialized():
        distributed.destroy_process_group()
    raise SystemExit(0 if accuracy >= 0.95 else 1)
