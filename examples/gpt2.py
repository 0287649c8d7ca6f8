"""Fine-tune DistilGPT2, written in plain NumPy, under a memory budget.

    pip install ".[gpt2]" && python examples/gpt2.py
    pip install ".[gpt2-compare]" && python examples/gpt2.py --compare

The first run downloads 350 MB of weights from Hugging Face.
"""

import argparse
import time
import tracemalloc

import numpy as np

import gradfuse as gf

MODEL, HEAD_WIDTH = "distilbert/distilgpt2", 64
BATCH, LENGTH, RATE = 4, 128, 0.001
TOLERANCE = 1e-3
MIB = 2**20

# Abraham Lincoln, 1863.
TEXT = """\
Four score and seven years ago our fathers brought forth on this continent, a new nation, conceived in Liberty, and \
dedicated to the proposition that all men are created equal. Now we are engaged in a great civil war, testing whether \
that nation, or any nation so conceived and so dedicated, can long endure. We are met on a great battle-field of that \
war. We have come to dedicate a portion of that field, as a final resting place for those who here gave their lives \
that that nation might live. It is altogether fitting and proper that we should do this. But, in a larger sense, we \
can not dedicate, we can not consecrate, we can not hallow this ground. The brave men, living and dead, who struggled \
here, have consecrated it, far above our poor power to add or detract. The world will little note, nor long remember \
what we say here, but it can never forget what they did here."""


def norm(p, name, x):
    centred = x - x.mean(-1, keepdims=True)
    return centred / np.sqrt((centred**2).mean(-1, keepdims=True) + 1e-5) * p[f"{name}.weight"] + p[f"{name}.bias"]


def linear(p, name, x):
    return x @ p[f"{name}.weight"] + p[f"{name}.bias"]


def gelu(x):
    return 0.5 * x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3)))


def attention(qkv):
    batch, length, _ = qkv.shape
    q, k, v = (part.reshape(batch, length, -1, HEAD_WIDTH).swapaxes(1, 2) for part in np.split(qkv, 3, axis=-1))
    scores = np.where(np.tri(length, dtype=bool), q @ k.mT / HEAD_WIDTH**0.5, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return (weights / weights.sum(-1, keepdims=True) @ v).swapaxes(1, 2).reshape(batch, length, -1)


def loss(p, tokens):
    """The mean cross-entropy of each token given those before it. `p` has the names of the published weights."""
    inputs, targets = tokens[:, :-1], tokens[:, 1:]
    x = p["wte.weight"][inputs] + p["wpe.weight"][: inputs.shape[1]]
    for layer in range(sum(name.endswith("ln_1.bias") for name in p)):
        h = f"h.{layer}"
        x = x + linear(p, f"{h}.attn.c_proj", attention(linear(p, f"{h}.attn.c_attn", norm(p, f"{h}.ln_1", x))))
        x = x + linear(p, f"{h}.mlp.c_proj", gelu(linear(p, f"{h}.mlp.c_fc", norm(p, f"{h}.ln_2", x))))
    logits = norm(p, "ln_f", x) @ p["wte.weight"].T
    shifted = logits - logits.max(-1, keepdims=True)
    log_p = shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
    return -np.take_along_axis(log_p, targets[..., None], axis=-1).mean()


def download():
    """The pretrained weights, and the text as a batch of overlapping windows."""
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file
    from tokenizers import Tokenizer

    stored = load_file(hf_hub_download(MODEL, "model.safetensors"))
    # Each layer's "attn.bias" is its causal mask, not a weight.
    params = {name.removeprefix("transformer."): w for name, w in stored.items() if not name.endswith(".attn.bias")}
    ids = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).encode(TEXT).ids
    starts = np.linspace(0, len(ids) - LENGTH - 1, BATCH, dtype=int)
    return params, np.array([ids[start : start + LENGTH + 1] for start in starts])


def measured_peak(f, params, tokens):
    """The most bytes that one call holds, less its results."""
    tracemalloc.start()
    try:
        value, grads = f.value_and_grad(params, tokens)
        return tracemalloc.get_traced_memory()[1] - value.nbytes - sum(g.nbytes for g in grads.values())
    finally:
        tracemalloc.stop()


def fine_tune(f, params, tokens, steps, rate=RATE):
    """Take steps of gradient descent on `params`, in place, and return the loss before each."""
    losses = []
    for step in range(1, steps + 1):
        start = time.perf_counter()
        value, grads = f.value_and_grad(params, tokens)
        for name in params:
            params[name] -= rate * grads.pop(name)
        print(f"step {step}  loss {value:.4f}  {time.perf_counter() - start:.1f} s")
        losses.append(value)
    return losses


def agrees_with_pytorch(f, params, tokens):
    import torch
    from transformers import GPT2LMHeadModel

    # In float64, since PyTorch's float32 gradients can themselves be off by more than the tolerance. Passing `labels`
    # would round the logits to float32.
    model, ids = GPT2LMHeadModel.from_pretrained(MODEL).double().eval(), torch.from_numpy(tokens)
    expected = torch.nn.functional.cross_entropy(model(ids[:, :-1]).logits.flatten(0, 1), ids[:, 1:].flatten())
    expected.backward()
    value, grads = f.value_and_grad(params, tokens)
    # The output layer is the token embedding, so `transformer` holds every weight.
    reference = {name: weight.grad.numpy() for name, weight in model.transformer.named_parameters()}
    errors = {name: np.abs(grads[name] - r).max() / np.abs(r).max() for name, r in reference.items()}
    loss_error = abs(float(value) / expected.item() - 1)
    print(f"loss {value:.6f}, PyTorch's {expected.item():.6f}: relative error {loss_error:.1e}")
    print(f"largest errors in {len(errors)} gradients, each relative to the gradient's largest element:")
    for name in sorted(errors, key=errors.get, reverse=True)[:3]:
        print(f"  {errors[name]:.1e}  {name}")
    return grads.keys() == reference.keys() and all(error <= TOLERANCE for error in [loss_error, *errors.values()])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--budget", type=int, default=64, help="in MiB (default: %(default)s)")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--compare", action="store_true", help="check the loss and every gradient against PyTorch")
    options = parser.parse_args()
    params, tokens = download()
    print(f"{MODEL}: {sum(w.size for w in params.values()):,} weights, {BATCH} windows of {LENGTH} tokens")

    for budget in None, f"{options.budget}MiB":
        start = time.perf_counter()
        f = gf.compile(loss, params, tokens, memory_budget=budget)
        seconds, peak = time.perf_counter() - start, measured_peak(f, params, tokens)
        print(
            f"budget {budget}: compiled in {seconds:.1f} s, stats.peak_bytes {f.stats.peak_bytes / MIB:.1f} MiB,"
            f" measured {peak / MIB:.1f} MiB, recomputes {f.stats.recompute_cost:.2f} of a forward pass"
        )

    if options.compare and not agrees_with_pytorch(f, params, tokens):
        print(f"gradfuse and PyTorch differ by more than {TOLERANCE:.0e}")
        return False
    fine_tune(f, params, tokens, options.steps)
    return peak <= options.budget * MIB


if __name__ == "__main__":
    raise SystemExit(0 if main() else 1)
