"""Store what PyTorch gives for cases.py. Run `python record.py` here, with PyTorch installed, after changing a case."""

import numpy as np
import torch
from cases import LAYERS, OPTIMISERS, PARAMETERS, STEPS, STORED, flat, gradients, values
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel


def batch_norm(x, weight, bias, running_mean, running_var, **options):
    """The result, and then the statistics, which PyTorch updates in place."""
    result = functional.batch_norm(x, running_mean, running_var, weight, bias, **options)
    return torch.cat([result.ravel(), running_mean, running_var])


def dropout(x, p):
    """PyTorch's, for elements that it keeps where NumPy's first draws say so."""
    kept = torch.tensor(np.random.default_rng(0).random(x.shape) >= p)
    return x * kept * functional.dropout(torch.ones(99, dtype=x.dtype), p).max()


RENAMED = {
    "batch_norm": batch_norm,
    "dropout": dropout,
    "embedding": lambda weight, indices, **options: functional.embedding(indices, weight, **options),
    "softmax": lambda x, axis=-1: functional.softmax(x, axis),
    "log_softmax": lambda x, axis=-1: functional.log_softmax(x, axis),
    "layer_norm": lambda x, *affine, **options: functional.layer_norm(x, x.shape[-1:], *affine, **options),
    "attention": lambda *qkv, causal=False, mask=None, **options: functional.scaled_dot_product_attention(
        *qkv, mask, is_causal=causal, **options
    ),
    "mse": functional.mse_loss,
}
CLASSES = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}


def layer(function, arrays, options):
    """The result, the gradient of a loss of it, and that loss's Hessian times a direction."""
    inputs = [torch.tensor(array, requires_grad=True) for array in arrays]
    options = {key: torch.tensor(value) if isinstance(value, np.ndarray) else value for key, value in options.items()}
    result = (RENAMED.get(function) or getattr(functional, function))(*inputs, **options)
    loss = torch.sin(result + torch.tensor(values(*result.shape, seed=7))).sum()
    first = torch.autograd.grad(loss, inputs, create_graph=True)
    along = sum((g * torch.tensor(values(*g.shape, seed=8))).sum() for g in first)
    return flat(*(part.detach().numpy() for part in (result, *first, *torch.autograd.grad(along, inputs))))


def optimiser(function, options, max_norm):
    """The parameters after the last step."""
    parameters = [torch.tensor(array, requires_grad=True) for array in PARAMETERS]
    schedule = options["lr"] if callable(options.get("lr")) else None
    opt = CLASSES[function](parameters, **options | ({"lr": 1.0} if schedule else {}))
    scheduler = torch.optim.lr_scheduler.LambdaLR(opt, schedule or (lambda step: 1.0))
    for step in range(STEPS):
        for parameter, gradient in zip(parameters, gradients(step)):
            parameter.grad = torch.tensor(gradient)
        if max_norm:
            torch.nn.utils.clip_grad_norm_(parameters, max_norm)
        opt.step()
        scheduler.step()
    return flat(*(parameter.detach().numpy() for parameter in parameters))


if __name__ == "__main__":
    with sdpa_kernel(SDPBackend.MATH):  # the one with second derivatives
        numbers = {name: layer(*case) for name, case in LAYERS.items()}
    numbers |= {name: optimiser(*case) for name, case in OPTIMISERS.items()}
    np.savez_compressed(STORED, version=str(torch.__version__), **numbers)
