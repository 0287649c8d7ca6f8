"""`gf.to_torch`, against PyTorch's own checks and its own derivatives. test_frameworks.py runs this file."""

import collections
from pathlib import Path

import numpy as np
import pytest
import torch
from framework_models import by_shape, checked_root, nested, pendulum, spectrum

import gradfuse as gf

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def tensor(*shape, dtype=None, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, dtype=dtype or torch.float64, generator=generator).requires_grad_()


def in_torch(params, x, scale):
    hidden = torch.tanh(x @ params["w"] + params["b"]) * scale
    return {"loss": (hidden**2).sum(), "best": hidden.argmax(), "rows": [hidden.sum(1)]}


@pytest.mark.parametrize("backend", ["numpy", "native"])
def test_gradcheck(backend):
    op = gf.to_torch(pendulum, backend=backend)
    args = torch.tensor([0.5, -0.3], dtype=torch.float64, requires_grad=True), tensor().detach().abs().requires_grad_()
    np.testing.assert_allclose(op(*args).detach(), pendulum(*(x.detach().numpy() for x in args)))
    assert torch.autograd.gradcheck(op, args, check_forward_ad=True)
    assert backend == "native" or torch.autograd.gradgradcheck(op, args)


def test_complex_gradients_follow_pytorch():
    assert torch.autograd.gradcheck(gf.to_torch(spectrum), tensor(3, dtype=torch.complex128), check_forward_ad=True)


def test_nested_arguments_and_results_keep_their_dtypes():
    params, x = {"w": tensor(3, 2, dtype=torch.float32), "b": tensor(2, dtype=torch.float32)}, torch.ones(4, 3)
    found, expected = gf.to_torch(nested)(params, x.numpy(), scale=0.5), in_torch(params, x, 0.5)
    torch.testing.assert_close(found, expected)
    assert not found["best"].requires_grad
    torch.testing.assert_close(
        *(torch.autograd.grad(y["rows"][0][1], list(params.values())) for y in (found, expected))
    )


def test_torch_func():
    params, x = {"w": tensor(3, 2), "b": tensor(2)}, tensor(5, 4, 3)
    found = []
    for model in gf.to_torch(nested), in_torch:

        def loss(params, x, model=model):
            return model(params, x, 2.0)["loss"]

        each = torch.func.vmap(torch.func.grad(loss), in_dims=(None, 1))(params, x)
        found.append([each, torch.func.hessian(loss, 1)(params, x[0])])
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_torch_compile_takes_it_whole(compiler, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    params, op = {"w": tensor(3, 2), "b": tensor(2)}, gf.to_torch(nested)
    compiled = torch.compile(lambda params, x: op(params, x, 2.0)["loss"], fullgraph=True, backend=compiler)
    for rows in (4, 6)[: 1 + (compiler == "aot_eager")]:
        x = tensor(rows, 3)
        results = [compiled(params, x), in_torch(params, x, 2.0)["loss"]]
        torch.testing.assert_close(*([y, torch.autograd.grad(y, [x, params["w"]])] for y in results))


def test_torch_compile_keeps_the_classes_of_results():
    pair = collections.namedtuple("Pair", "sine note")
    op, x = gf.to_torch(lambda x, note: pair(np.sin(x), note)), tensor(3)
    found = torch.compile(lambda x: op(x, "text"), fullgraph=True, backend="aot_eager")(x)
    assert type(found) is pair and found.note == "text" and torch.allclose(found.sine, x.sin())


def test_nothing_is_copied(monkeypatch):
    from gradfuse.runtime.frameworks import flat

    seen, run = [], flat._Lazy.__call__
    op, x = gf.to_torch(np.tanh), torch.ones(4, 3).T
    op(x), op(x.T)  # which compiles
    monkeypatch.setattr(flat._Lazy, "__call__", lambda self, a: seen.append((a, run(self, a))) or seen[-1][1])
    op(x)
    result = op(x.T)
    assert seen[0][0].ctypes.data == x.data_ptr() and seen[-1][1][0].ctypes.data == result.data_ptr()


def test_decisions_and_captured_values_are_followed():
    config = {"rate": 1.0}
    op = gf.to_torch(lambda x: config["rate"] * by_shape(x))
    for first, config["rate"], expected in (1.0, 1.0, [3, 12, 0]), (-1.0, 2.0, [6, 24, 54]):
        x = torch.tensor([first, 2.0, 3.0], requires_grad=True)
        op(x).backward()
        assert x.grad.tolist() == expected


def test_errors():
    with pytest.raises(ValueError, match="must not be negative"):
        gf.to_torch(checked_root)(-torch.ones(2))
    with pytest.raises(gf.GradfuseError, match="bfloat16"):
        gf.to_torch(np.sin)(torch.ones(2, dtype=torch.bfloat16))
    with pytest.raises(gf.GradfuseError, match="returns no array"):
        gf.to_torch(lambda x: None)(torch.ones(2))


def test_the_example_learns(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "examples")
    import torch_control

    assert torch_control.main(1) > 3 and torch_control.main() < 0.3
