"""`backend="torch"`, against the NumPy back end and the plain function. test_frameworks.py runs this file."""

import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

import gradfuse as gf
from gradfuse import cli, nn, optim

ROOT = Path(__file__).parents[3]
sys.path += [str(ROOT / "benchmarks"), str(ROOT / "examples")]
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

RNG = np.random.default_rng(0)
X, LABELS = RNG.standard_normal((6, 4), np.float32), np.array([0, 2, 1, 1, 0, 2])
PARAMS = {"w": RNG.standard_normal((5, 4), np.float32), "v": RNG.standard_normal((3, 5), np.float32)}
IMAGES, KERNEL = RNG.standard_normal((6, 1, 6, 6), np.float32), RNG.standard_normal((1, 1, 3, 3), np.float32)
V = np.array([0.3, -1.2, 0.8, 2.0])


def mlp(p, x, labels):
    return nn.cross_entropy(nn.linear(nn.relu(nn.linear(x, p["w"])), p["v"]), labels)


def convnet(p, x, labels):
    return mlp(p, nn.max_pool2d(nn.relu(nn.conv2d(x, p["kernel"])), 2).reshape(6, 4), labels)


def transformer(p, tokens, labels):
    h = nn.layer_norm(nn.embedding(tokens, p["w"]))
    return mlp(p, nn.gelu(h + nn.attention(h, h, h, causal=True)), labels)


NETWORKS = [(mlp, PARAMS, X), (convnet, PARAMS | {"kernel": KERNEL}, IMAGES), (transformer, PARAMS, LABELS[::-1] + 1)]


def tensors(value, device="cpu"):
    return tree_map(lambda x: torch.tensor(np.array(x), device=device), value)


def assert_close(found, expected, tolerance=1e-5):
    for a, b in zip(tree_leaves(found), tree_leaves(expected), strict=True):
        torch.testing.assert_close(a, torch.tensor(np.array(b)), rtol=tolerance, atol=tolerance, equal_nan=True)


def training(loss, opt):
    def step(params, state, *batch):
        grads = gf.grad(lambda p: opt.scale(loss(p, *batch), state))(params)
        return opt.update(params, optim.clip_by_global_norm(grads, state["scale"]), state)

    return step


@pytest.mark.parametrize(("loss", "params", "x"), NETWORKS)
def test_a_step_stays_on_its_device_and_is_one_graph(loss, params, x):
    opt = optim.loss_scaled(optim.adamw(0.1), 8.0)
    step, args = training(loss, opt), (params, opt.init(tensors(params)), x, LABELS)
    on_meta = tensors(args, "meta")
    for autocast in None, "bfloat16":
        f = gf.compile(step, *on_meta, argnums=None, backend="torch", device="meta", autocast=autocast)
        assert all(leaf.is_meta for leaf in tree_leaves(f(*f(*on_meta), *on_meta[2:])))
        assert not f.stats.waits and not f.stats.numpy_calls
    f = gf.compile(step, *args, argnums=None, backend="torch")
    torch.compiler.reset()
    for run in f, torch.compile(f, fullgraph=True, backend="aot_eager"):
        assert_close(run(*tensors(args)), step(*args), 1e-4)


def test_arguments_and_results(tmp_path):
    table = RNG.standard_normal((30, 4))

    def fn(w, rows, s):
        return np.sum(np.tanh(rows @ table.T @ table @ w)) * s, (w, s)

    f = gf.compile(fn, V, gf.spec(("n", 4)), 2.0, has_aux=True, backend="torch")
    f.save(tmp_path / "saved.py")
    rows = table[::-2] / 50
    expected = gf.value_and_grad(fn, has_aux=True)(V, rows, 2.0)
    for run in f, gf.load(tmp_path / "saved.py"), pickle.loads(pickle.dumps(f)):
        w, s = torch.tensor(V, requires_grad=True), torch.tensor(2.0, dtype=torch.float64)
        assert_close(run.value_and_grad(V, rows, 2.0), expected, 1e-12)
        assert_close(found := run.value_and_grad(w, tensors(rows), s), expected, 1e-12)
        assert not {x.data_ptr() for x in tree_leaves(found)} & {w.data_ptr(), s.data_ptr()}
        assert not any(x.requires_grad for x in tree_leaves(found))
        assert_close(run.backward(run.forward(w, rows, s)[1], s), 2 * expected[1], 1e-12)
    assert "import gradfuse" not in f.source and "autograd" not in f.source
    for bad, message in (w.float(), "dtype float64"), (w[:3], "shape"), ("w", "an array"):
        with pytest.raises(TypeError, match=f"w must .*{message}"):
            f(bad, rows, s)


def looping(x, order):
    y = np.zeros((4, 4))
    for i in range(4):
        y[order[i], ::-1] += x * x[order[i]]
        x = np.sin(x + y[i])
    return y.sum() + x @ x


def test_a_loop_and_its_indices_do_not_wait():
    order = np.array([2, 0, -1, 2])
    f = gf.compile(looping, V, order, backend="torch", device="meta")
    assert f.grad(*tensors((V, order), "meta")).shape == (4,) and not f.stats.waits
    assert_close(gf.grad(looping, backend="torch")(V, order), gf.grad(looping)(V, order), 1e-12)


def test_waits_and_host_ops_are_listed():
    def fn(x):
        while x @ x > 1:
            x = x / 2
        return np.linalg.eigvalsh(np.outer(x, x) + np.diag(V))[0]

    f = gf.compile(fn, V, backend="torch")
    assert_close(f.value_and_grad(V), gf.value_and_grad(fn)(V), 1e-12)
    assert any(name.startswith("eig") for name in f.stats.numpy_calls)
    assert {"loop tests", "on the host"} == {w for w in ("loop tests", "on the host") if w in str(f.stats.waits)}


@pytest.mark.parametrize("index", [4, -5])
def test_an_index_out_of_range(index):
    def write(x, i):
        x[i] = 2 * x[:2]
        return x.sum()

    for fn in lambda x, i: x[i].sum(), lambda x, i: x[i[1]], write:
        with pytest.raises(IndexError):
            gf.compile(fn, V, np.array([0, 1]), backend="torch").value_and_grad(V, np.array([0, index]))


def test_what_is_discarded_contributes_nothing():
    data = np.where(np.arange(6)[:, None] == 2, np.nan, X)

    def fn(w, x):
        return np.sum(np.where(np.isnan(x[:, :1]), 0, np.tanh(x @ w.T)))

    f, args = gf.compile(fn, PARAMS["w"], data, backend="torch"), tensors((PARAMS["w"], data))
    for run in f.grad, torch.compile(f.grad, fullgraph=True, backend="aot_eager"):
        assert_close(run(*args), gf.grad(fn)(PARAMS["w"], np.delete(X, 2, 0)))


def test_past_many_paths_the_results_are_still_tensors():
    def fn(x):
        return np.sum(np.ones(int(x[0])) * x[1]) * len(str(int(x[0])))

    slope = gf.grad(fn, backend="torch")
    with pytest.warns(RuntimeWarning, match="paths"):
        assert_close(
            [slope(tensors(np.array([n, 1.0])))[1] for n in range(1, 12)], [*np.arange(1.0, 10), *np.array([20.0, 22])]
        )


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.dtypes = {}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if torch.is_tensor(result := function(*args, **kwargs or {})):
            self.dtypes.setdefault(function.__name__.split(".")[0].rstrip("_"), set()).add(result.dtype)
        return result


@pytest.mark.parametrize("narrow", ["bfloat16", "float16"])
def test_autocast(narrow):
    _, params, tokens = NETWORKS[2]
    f = gf.compile(transformer, params, tokens, LABELS, backend="torch", autocast=narrow)
    with Recorder() as seen:
        found = f.value_and_grad(params, tokens, LABELS)
    assert seen.dtypes["mm"] == {getattr(torch, narrow)} and seen.dtypes["exp"] == seen.dtypes["sum"] == {torch.float32}
    assert_close(found, gf.value_and_grad(transformer)(params, tokens, LABELS), 0.15 if narrow == "bfloat16" else 0.02)


def test_a_callers_autocast_changes_nothing():
    f = gf.compile(mlp, PARAMS, X, LABELS, backend="torch")
    with torch.autocast("cpu"):
        found = f.value_and_grad(PARAMS, X, LABELS)
    assert_close(found, gf.value_and_grad(mlp)(PARAMS, X, LABELS))


def test_draws_are_numpys():
    def fn(w, rng):
        return np.sum(nn.dropout(w, rng=rng) * rng.normal(w))

    f, ours, theirs = gf.compile(fn, V, RNG, backend="torch"), np.random.default_rng(1), np.random.default_rng(1)
    assert_close([f(V, ours), f(V, ours)], [fn(V, theirs), fn(V, theirs)], 1e-12)


@pytest.mark.parametrize("narrow", ["bfloat16", "float16"])
def test_digits(narrow):
    import digits_torch

    accuracy, state = digits_torch.train(narrow)
    assert accuracy >= 0.95 and (state["skipped"] > 0) == (narrow == "float16")


@pytest.mark.parametrize("optimize", [True, False])
def test_a_memory_budget(optimize):
    def fn(x):
        for _ in range(300):
            x = np.sin(x) + 0.1 * np.roll(x, 1)
        return x.sum()

    x = RNG.standard_normal(2000)
    f = gf.compile(fn, x, backend="torch", memory_budget="1MB", optimize=optimize)
    with torch.profiler.profile(profile_memory=True) as profile:
        found = f.grad(x)
    events = sorted(
        (e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"), key=lambda e: e.start_ns()
    )
    assert 100_000 < np.cumsum([event.nbytes() for event in events]).max() <= 1_000_000 + x.nbytes
    assert_close(found, gf.grad(fn)(x), 1e-10)


def test_the_tools(tmp_path, capsys):
    args = PARAMS, X, LABELS
    for options in {}, {"autocast": "bfloat16"}:
        assert gf.check(mlp, *tensors(args), backend="torch", **options).ok
    f = gf.compile(lambda x: np.sin(x) * x, V, backend="torch")
    f.save(tmp_path / "saved.py")
    assert gf.check(f, V).ok and gf.check(gf.load(tmp_path / "saved.py"), V).ok
    assert "backend_cases.py" in str(gf.profile(mlp, *args, backend="torch"))
    gf.diagnose(mlp, *args, backend="torch")
    gf.report(mlp, *args, path=tmp_path / "report.html", backend="torch", autocast="float16")
    assert "float16" in (tmp_path / "report.html").read_text() and "PyTorch" in f._repr_html_()
    (tmp_path / "model.py").write_text("def loss(w, x):\n    return ((x @ w) ** 2).sum()\n")
    flags = [f"{tmp_path}/model.py:loss", "--arg", "f32[3,2]", "--arg", "f32[n,3]", "--backend", "torch"]
    assert not cli.main(["show", *flags, "--autocast", "bfloat16", "--device", "meta", "--all-reduce"])
    assert "torch.bfloat16" in capsys.readouterr().out and not cli.main(["check", *flags])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "cuda:99"}, "no device 'cuda:99'"),
        ({"device": "abacus"}, "no device 'abacus'"),
        ({"autocast": "float8"}, "no autocast"),
        ({"all_reduce": True, "argnums": None}, "no gradient"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(gf.GradfuseError, match=message):
        gf.compile(np.sum, V, backend="torch", **options)


def test_a_dtype_that_is_lacking(monkeypatch):
    with pytest.raises(gf.GradfuseError, match="no bfloat16"):
        gf.compile(np.sum, torch.ones(2, dtype=torch.bfloat16), backend="torch")
    empty = torch.empty
    monkeypatch.setattr(
        torch, "empty", lambda *a, dtype=None, **k: empty(*a, dtype="" if dtype is torch.float64 else dtype, **k)
    )
    with pytest.raises(gf.GradfuseError, match="'cpu' has no float64"):
        gf.compile(np.sum, V, backend="torch")


def test_all_reduce_needs_a_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        gf.grad(np.sum, backend="torch", all_reduce=True)(V)


def test_two_ranks(tmp_path):
    command = [sys.executable, Path(__file__).with_name("ranks.py"), (tmp_path / "store").as_uri()]
    ranks = [
        subprocess.Popen([*command, str(rank)], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        for rank in (0, 1)
    ]
    try:
        outputs = [rank.communicate(timeout=200)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert "the other rank's end was an error" in outputs[0] and ranks[1].returncode == 7, outputs
