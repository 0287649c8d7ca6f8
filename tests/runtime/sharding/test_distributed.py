"""Sharded gradients on a real cluster of two processes, against closed forms and the single-process call."""

import collections
import dataclasses
import gc
import logging
import os
import runpy
import subprocess
import sys
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import dask
import dask.array as da
import numpy as np
import psutil
import pytest
from distributed import Client, LocalCluster
from helpers import close, python

import gradfuse as gf
from gradfuse.distributed import sharded_value_and_grad
from gradfuse.runtime.sharding import link, placement

RNG = np.random.default_rng(0)
X, Y, W = RNG.standard_normal((60, 3)), RNG.standard_normal(60), RNG.standard_normal(3)
ON_LOOPBACK = {
    "host": "127.0.0.1",
    "dashboard_address": None,
    "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
    "silence_logs": logging.CRITICAL,
}


def loss(w, x, y):
    return np.sum((x @ w - y) ** 2)


def cut(*edges):
    edges = 0, *edges, len(X)
    return [(X[a:b], Y[a:b]) for a, b in zip(edges, edges[1:])]


def is_least_squares(result, x=X, y=Y):
    close(result[0], loss(W, x, y))
    close(result[1], 2 * (x @ W - y) @ x)


def is_the_sum(result, fn, w, shards):
    terms = [gf.eager.value_and_grad(fn)(w, *shard) for shard in shards]
    close(result[0], sum(fn(w, *shard) for shard in shards))
    close(result[1], sum(gradient for _, gradient in terms))


def counting(fn):
    """The function, and a list that grows each time that it is traced."""
    traces = []

    def counted(*args):
        traces.append(1)
        return fn(*args)

    return counted, traces


def eventually(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture(scope="module")
def cluster():
    # Nannies write to this process's environment, and a loaded machine may be slow to restart a worker.
    with (
        mock.patch.dict(os.environ),
        dask.config.set({"distributed.comm.timeouts.connect": "120s", "distributed.deploy.lost-worker-timeout": "1h"}),
        LocalCluster(n_workers=2, threads_per_worker=1, processes=True, **ON_LOOPBACK) as started,
        Client(started, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture
def client(cluster):
    eventually(lambda: len(cluster.nthreads()) == 2)
    return cluster


def stored(client):
    return client.run(lambda dask_worker: len(dask_worker.data)).values()


def keys(client):
    return set(client.cluster.scheduler.tasks)


def die_in_the_next_step(client, worker):
    def arm():
        import signal

        from gradfuse.runtime.sharding import tasks

        tasks._evaluate = lambda *args: os.kill(os.getpid(), signal.SIGKILL)

    client.run(arm, workers=[worker])


def test_a_loop_over_rows_may_branch_on_data_that_stays_on_its_worker(client):
    def robust(w, x, y):
        total = 0.0
        for row, target in zip(x, y):
            error = abs(row @ w - target)
            while error > 1:
                total, error = total + 1, error / 2
            total += error**2
        return total

    step = sharded_value_and_grad(robust, client.scatter(cut(1, 1, 25), hash=False), client=client)
    for w in W, -3 * W:
        is_the_sum(step(w), robust, w, cut(1, 1, 25))


SHARDS = {
    "arrays": lambda client: cut(1, 1, 25),
    "one": lambda client: [(X, Y)],
    "generator": lambda client: (list(shard) for shard in cut(7)),
    "futures": lambda client: client.scatter(cut(1, 1, 25), hash=False),
    "delayed": lambda client: [dask.delayed(tuple)(shard) for shard in cut(1, 1, 25)],
    "mixed": lambda client: [
        (client.scatter(X[:9], hash=False), Y[:9]),
        (dask.delayed(np.copy)(X[9:30]), client.submit(np.copy, Y[9:30])),
        (X[30:], da.from_array(Y[30:], 7)),
    ],
    "kinds in turn": lambda client: [(dask.delayed(x), da.from_array(y)) for x, y in cut(20, 40)],
    "unequal chunks": lambda client: (da.from_array(X, (25, 2)), da.from_array(Y, 17)),
    "empty chunks": lambda client: (da.from_array(X, ((0, 1, 59, 0), 3)), da.from_array(Y, ((30, 0, 30),))),
    "persisted": lambda client: tuple(client.persist([da.from_array(X, 25), da.from_array(Y, 25)])),
}


@pytest.mark.parametrize("form", SHARDS)
def test_every_form_of_shards_is_traced_once(client, form):
    fn, traces = counting(loss)
    f = sharded_value_and_grad(fn, SHARDS[form](client), client)
    is_least_squares(f(W))
    close(f(2 * W)[1], gf.grad(loss)(2 * W, X, Y))
    assert len(traces) == 1


def test_unknown_chunk_sizes(client):
    x, y = da.from_array(X, (20, 2)), da.from_array(Y, 20)
    x, y = x[y > 0], y.rechunk(25)[y.rechunk(25) > 0]
    is_least_squares(sharded_value_and_grad(loss, (x, y), client)(W), X[Y > 0], Y[Y > 0])
    assert np.isnan(x.shape[0])


def test_the_first_arrays_chunks_are_the_shards_and_the_rest_goes_to_each(client):
    def fn(w, x, y, scale, prior, top):
        return scale * np.mean((x @ w - y) ** 2) + top * (prior @ w)

    y = da.from_array(Y, 7)
    f = sharded_value_and_grad(fn, (da.from_array(X, 25), y, 0.5, W, y.max()), client)
    is_the_sum(f(W), fn, W, [(*shard, 0.5, W, Y.max()) for shard in cut(25, 50)])


@pytest.mark.parametrize("shards", [da.from_array(X, 25), [X[:5], X[5:]], [dask.delayed(X[:5]), dask.delayed(X[5:])]])
def test_shards_of_one_array(client, shards):
    close(sharded_value_and_grad(lambda w, x: np.sum(x @ w), shards, client)(W)[1], X.sum(0))


@pytest.mark.parametrize("wrap", [tuple, dask.delayed(tuple)])
def test_scalars_and_nested_members(client, wrap):
    def fn(w, data, weight, power, how):
        return weight * getattr(np, how)((data["x"] @ w) ** power)

    x, w = X.astype(np.float32), W.astype(np.float32)
    shards = [({"x": x[:9]}, 0.5, 2, "sum"), ({"x": x[9:]}, 3.0, 2, "sum"), ({"x": x}, 1.0, 3, "mean")]
    value, gradient = sharded_value_and_grad(fn, map(wrap, shards), client)(w)
    assert (value.dtype, gradient.dtype) == (np.float32, np.float32)
    close(value, sum(fn(w, *shard) for shard in shards), 1e-5)
    close(gradient, sum(gf.grad(fn)(w, *shard) for shard in shards), 1e-4)


def test_each_kind_of_scalar_keeps_its_meaning(client):
    def fn(w, x, s):
        halved = s
        halved *= 0.5
        return np.sum((x + s) - x) * w[0]

    shards = [(np.full(3, 1e4, np.float32), kind(1e-4)) for kind in (float, np.float64, np.array)]
    close(sharded_value_and_grad(fn, shards, client=client)(W)[0], W[0] * (0 + 3e-4 + 1.5e-4), 1e-6)


def test_parameters_nest_and_a_new_signature_compiles_again(client):
    Layer = collections.namedtuple("Layer", "w b")
    Model = dataclasses.make_dataclass("Model", ["layers", "extra"])

    def fn(model, x, y):
        (w, b), extra = model.layers[0], model.extra
        return np.sum((extra["f"](x @ w + b) - y) ** extra["power"])

    counted, traces = counting(fn)
    f = sharded_value_and_grad(counted, cut(7), client)
    squash = lambda z: np.tanh(z)  # noqa: E731
    for w, power, expected_traces in (W, 2, 1), (-W, 2, 1), (W, 4, 2), (W.astype(np.float32), 2, 3), (W, 2, 3):
        model = Model([Layer(w, 0.5)], {"power": power, "f": squash})
        found, expected = f(model)[1], gf.grad(fn)(model, X, Y)
        assert (type(found), type(found.layers[0]), found.extra) == (Model, Layer, {"power": None, "f": None})
        np.testing.assert_allclose(found.layers[0].w, expected.layers[0].w, rtol=1e-5, strict=True)
        close(found.layers[0].b, expected.layers[0].b)
        assert len(traces) == expected_traces


def row_by_row(w, x, y):
    return sum(((x[i] @ w - y[i]) ** 2 for i in range(len(x))), 0.0 * w[0])


def unless_empty(w, x, y):
    return np.mean(np.squeeze(x @ w - y) ** 2) if len(x) else np.sum(w**2)


def by_parameter(w, x, y):
    return loss(w, x, y) if w[0] > 0 else np.sum(np.sin(x @ w))


def by_data(w, x, y):
    return loss(w, x, y) if bool(y[0] > 0) else np.sum(np.sin(x @ w))


@pytest.mark.parametrize("fn", [row_by_row, unless_empty, by_parameter])
def test_a_function_that_one_trace_cannot_serve(client, fn):
    shards = [(X[a:b], Y[a:b]) for a, b in [(0, 3), (3, 3), (3, 4), (4, 7)]]
    counted, traces = counting(fn)
    f = sharded_value_and_grad(counted, client.scatter(shards, hash=False), client)
    for _ in range(2):
        traces.clear()
        is_the_sum(f(W), fn, W, shards)
        is_the_sum(f(-W), fn, -W, shards)
    assert not traces


def test_a_branch_on_the_data(client):
    shards = [(X[:5], np.abs(Y[:5])), (X[5:10], -np.abs(Y[5:10])), (X[10:], -np.abs(Y[10:]))]
    is_the_sum(sharded_value_and_grad(by_data, shards, client)(W), by_data, W, shards)
    with pytest.raises(gf.GradfuseError, match=r"(?s)test_distributed.py.*shard 0.*stays on its worker.*np.where"):
        sharded_value_and_grad(by_data, client.scatter(shards, hash=False), client)(W)


def test_endless_paths_warn_and_stay_right(client):
    f = sharded_value_and_grad(lambda w, x: len(range(int(w[0]))) * np.sum(x @ w), [X], client)
    with pytest.warns(RuntimeWarning, match="more than 8 paths"):
        for k in range(10):
            close(f(np.full(3, k + 0.5))[1], k * X.sum(0))


def test_captured_values_are_followed_and_shards_are_copied(client):
    settings, x = {"scale": 1.0}, X.copy()
    f = sharded_value_and_grad(lambda w, x: settings["scale"] * np.sum(x @ w), [x[:9], x[9:]], client)
    x[:] = 0
    f(W)[1][:] = 0
    close(f(W)[1], X.sum(0))
    settings["scale"] = 3.0
    close(f(W)[1], 3 * X.sum(0))


def test_options(client):
    is_least_squares(sharded_value_and_grad(loss, cut(7), client, memory_budget="1MiB", optimize=False)(W))
    with pytest.raises(gf.GradfuseError, match="budget of 1 bytes cannot be met"):
        sharded_value_and_grad(loss, cut(7), client, memory_budget=1)(W)


def test_aux_is_summed(client):
    def fn(w, x, y):
        return loss(w, x, y), {"rows": len(x), "any": np.any(y > 0)}

    (value, aux), gradient = sharded_value_and_grad(fn, cut(20, 45), client, has_aux=True)(W)
    is_least_squares((value, gradient))
    assert aux == {"rows": 60, "any": 3}
    with pytest.raises(ValueError, match="shard 1: its aux cannot be added to that of shard 0"):
        sharded_value_and_grad(lambda w, x, y: (loss(w, x, y), y), cut(1), client, has_aux=True)(W)


def test_the_sum_is_by_halves_wherever_the_shards_are(client):
    def by_halves(terms):
        half = (len(terms) + 1) // 2
        return terms[0] if len(terms) == 1 else by_halves(terms[:half]) + by_halves(terms[half:])

    rows = list(np.random.default_rng(1).standard_normal((21, 50)))
    expected, workers = by_halves(rows), list(client.nthreads())
    assert not np.array_equal(expected, sum(rows))
    together = client.scatter(rows, workers=workers[:1], hash=False)
    alternating = [client.scatter(row, workers=[workers[i % 2]], hash=False) for i, row in enumerate(rows)]
    for shards in rows, together, alternating:
        np.testing.assert_array_equal(sharded_value_and_grad(np.dot, shards, client)(np.ones(50))[1], expected)


def test_a_step_moves_only_parameters_and_gradients_and_leaves_nothing(client):
    def spy():
        from gradfuse.runtime import modules

        modules.execute = mock.Mock(wraps=modules.execute)

    def loads():
        from gradfuse.runtime import modules

        return modules.execute.call_count

    def sent():
        return sum(client.run(lambda dask_worker: dask_worker.transfer_outgoing_bytes_total).values())

    gc.collect()
    eventually(lambda: not keys(client))
    client.run(spy)
    w, steps = np.ones(20_000), 10
    shards = [dask.delayed(np.full)((50 + i, w.size), float(i)) for i in range(4)]
    with sharded_value_and_grad(lambda w, x: np.sum(x @ w), shards, client) as f:
        f(w)
        eventually(lambda: sum(stored(client)) == 4 + 2 + 1)  # the shards, the loaded modules and their source
        held, before = keys(client), sent()
        tracemalloc.start()  # the scheduler is in this process too
        for _ in range(steps):
            assert f(w)[1][0] == 51 + 2 * 52 + 3 * 53
        gc.collect()
        kept = tracemalloc.take_snapshot()
        tracemalloc.stop()
        assert sum(trace.size for trace in kept.traces if 1 <= trace.size / w.nbytes < 2) < steps / 2 * w.nbytes
        # At most: the parameters once, three gradients, and the total. One shard is 50 times as large.
        assert sent() - before < steps * 5.5 * w.nbytes
        assert list(client.run(loads).values()) == [1, 1]
        eventually(lambda: keys(client) <= held)
    eventually(lambda: not keys(client))
    eventually(lambda: not any(stored(client)))
    assert client.status == "running"


def test_shards_never_reach_the_client(client):
    shards = [client.submit(np.full, (200_000 + i, 3), 1.0, pure=False) for i in range(2)]
    gf.compile(lambda w, x: np.sum(x[1:] @ w), W, gf.spec(("n", 3)))  # imports what compiling needs
    tracemalloc.start()
    gradient = sharded_value_and_grad(lambda w, x: np.sum(x @ w), shards, client)(W)[1]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert list(gradient) == [400_001] * 3
    assert peak < 200_000 * 3 * 8


def test_many_threads_can_call(client):
    f = sharded_value_and_grad(lambda w, x: np.sum(x @ w**2), [X[:9], X[9:]], client)
    with ThreadPoolExecutor(4) as pool:
        for k, (_, gradient) in enumerate(pool.map(f, [k * W for k in range(4)])):
            close(gradient, 2 * k * W * X.sum(0))


def test_an_error_on_a_worker_names_the_lowest_shard_and_keeps_its_type(client):
    shards = [(np.array(index),) for index in ([0, 1], [2], [5], [7])]
    f = sharded_value_and_grad(lambda w, index: np.sum(w[index]), shards, client)
    with pytest.raises(IndexError, match="^shard 2: index 5"):
        f(W)
    close(f(np.ones(8))[1], [1, 1, 1, 0, 0, 1, 0, 1])
    with pytest.raises(np.linalg.LinAlgError, match="^shard 1: Singular"):
        sharded_value_and_grad(lambda w, a: np.linalg.solve(a, w)[0], [np.eye(3), np.ones((3, 3))], client)(W)


def test_an_error_in_making_a_shard(client, tmp_path):
    with pytest.raises(FileNotFoundError, match="shard 1: No such file"):
        sharded_value_and_grad(loss, [(X, Y), dask.delayed(np.load)(tmp_path / "missing.npy")], client)
    with pytest.raises(gf.GradfuseError, match=r"shard 1: member \[1\] is a ndarray.*numeric"):
        sharded_value_and_grad(loss, [(X, Y), (X, dask.delayed(np.array)(["a"]))], client)
    with pytest.raises(gf.GradfuseError, match="shard 1: .*shapes"):
        sharded_value_and_grad(loss, [(X, Y), (X, Y[:7])], client)(W)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((3, cut()), {}, "a function is needed"),
        ((loss, []), {}, "no shards"),
        ((loss, X), {}, "shards cannot be a ndarray"),
        ((loss, dask.delayed(list)()), {}, "shards cannot be a Delayed"),
        ((loss, [({"x": dask.delayed(X)},)]), {}, r'shard 0: a dict holds a future.*\["x"\]'),
        ((loss, [(X, Y), (X, Y.astype(np.float16))]), {}, r"shard 1: member \[1\] has dtype float16"),
        ((loss, (da.from_array(X), da.from_array(Y[1:]))), {}, "member 1 has 59 rows"),
        ((loss, (da.from_array(X), Y)), {}, "member 1 has as many rows"),
        ((loss, cut()), {"client": "somewhere"}, "must be a Dask Client"),
        ((loss, cut()), {"argnums": 1}, "no option argnums"),
        ((loss, cut()), {"backend": "other"}, "no backend"),
    ],
)
def test_bad_input(client, arguments, options, message):
    with pytest.raises(gf.GradfuseError, match=message):
        sharded_value_and_grad(*arguments, **{"client": client} | options)


def test_bad_calls(client):
    with pytest.raises(gf.GradfuseError, match="scalar"):
        sharded_value_and_grad(np.dot, [X.T], client)(W)
    with sharded_value_and_grad(loss, cut(7), client) as f:
        with pytest.raises(gf.GradfuseError, match="w holds int64"):
            f(np.arange(3))
        with pytest.raises(gf.GradfuseError, match="cannot be traced"):
            gf.grad(lambda w: f(w)[0])(W)
    with pytest.raises(gf.GradfuseError, match="is closed"):
        f(W)


def test_the_client_of_the_futures_or_the_default_one_is_used(client):
    futures = client.scatter(cut(7), hash=False)
    with Client(client.cluster) as default:
        with sharded_value_and_grad(loss, cut(7)) as f:
            assert f.client is default
            is_least_squares(f(W))
        assert default.status == "running"
        assert sharded_value_and_grad(loss, futures).client is client
        with pytest.raises(gf.GradfuseError, match="shard 0: its future belongs to another client"):
            sharded_value_and_grad(loss, futures, default)
        f = sharded_value_and_grad(loss, cut(7))
    with pytest.raises(gf.GradfuseError, match="client is closed"):
        f(W)


def test_the_example(client, capsys):
    example = runpy.run_path(str(Path(__file__).parents[3] / "examples" / "sharded_fit.py"))
    assert example["main"](client)
    assert "L-BFGS" in capsys.readouterr().err


def test_every_worker_is_killed_in_mid_run(client):
    x = X.copy()
    forms = [(x[:9], Y[:9]), (x[9:], Y[9:])], SHARDS["delayed"](client), SHARDS["unequal chunks"](client)
    functions = [sharded_value_and_grad(loss, shards, client) for shards in forms]
    before = [f(W) for f in functions]
    first, second = sorted(client.nthreads())
    only_copy = [cut(7)[0], client.scatter([cut(7)[1]], workers=[first], hash=False)[0]]
    fragile = sharded_value_and_grad(loss, only_copy, client)
    derived = sharded_value_and_grad(loss, [dask.delayed(tuple)(only_copy[1])], client)
    unseeded = sharded_value_and_grad(np.dot, [dask.delayed(lambda: np.random.default_rng().random(3))()], client)
    is_least_squares(fragile(W))
    unseeded(W)
    x[:] = 0

    for worker in first, second:
        die_in_the_next_step(client, worker)
    for f, expected in zip(functions, before):
        np.testing.assert_equal(f(W), expected)
        is_least_squares(expected)
    assert not {first, second} & client.nthreads().keys()
    with pytest.raises(gf.GradfuseError, match="shard 1: the data is gone"):
        fragile(W)
    with pytest.raises(gf.GradfuseError, match="shard 0: gave up .* was lost"):
        derived(W)
    with pytest.raises(gf.GradfuseError, match="^shard 0: .*gave other data"):
        unseeded(W)


def test_a_new_worker_takes_shards_and_is_killed_with_no_nanny(client, monkeypatch, tmp_path):
    monkeypatch.setattr(placement, "_LOOK_SECONDS", 0)
    f = sharded_value_and_grad(loss, cut(*range(10, 60, 10)), client)
    expected, known = f(W), client.nthreads().keys()
    command = ["-m", "distributed.cli.dask_worker", client.scheduler.address, "--no-nanny", "--no-dashboard"]
    command += ["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0", "--nthreads", "1"]
    with subprocess.Popen([sys.executable, *command], cwd=tmp_path, stderr=subprocess.DEVNULL) as process:
        try:
            eventually(lambda: len(client.nthreads()) == 3)
            [new] = client.nthreads().keys() - known
            np.testing.assert_equal(f(W), expected)
            client.amm.stop()  # it would drop the spare copies
            replicated = client.scatter(cut(7), broadcast=True, hash=False)
            g = sharded_value_and_grad(loss, replicated, client)
            tied = client.submit(tuple, cut(7)[1], workers=[new])
            stranded = sharded_value_and_grad(loss, [cut(7)[0], tied], client)
            die_in_the_next_step(client, new)
            np.testing.assert_equal(f(W), expected)
            assert process.wait(120) == -9
        finally:
            process.kill()
    is_least_squares(g(W))
    client.amm.start()
    with (
        mock.patch.object(link, "_patience", lambda: 0.1),
        pytest.raises(gf.GradfuseError, match="shard 1: no worker is left that may compute it"),
    ):
        stranded(W)


def test_a_cluster_with_no_worker_is_an_error_until_it_has_one():
    cluster = LocalCluster(n_workers=1, threads_per_worker=1, processes=False, protocol="tcp", **ON_LOOPBACK)
    with cluster, Client(cluster, set_as_default=False) as client:
        f = sharded_value_and_grad(loss, cut(7), client)
        expected = f(W)
        cluster.scale(0)
        eventually(lambda: not client.nthreads() and not cluster.workers)
        with (
            mock.patch.object(link, "_patience", lambda: 0.1),
            pytest.raises(gf.GradfuseError, match="no worker for 0.1 seconds"),
        ):
            f(W)
        cluster.scale(1)
        np.testing.assert_equal(f(W), expected)


SCRIPT = """
import gc, numpy as np, psutil
from gradfuse.distributed import sharded_value_and_grad

print("started")
me = psutil.Process()

def listening():
    found = [c for p in (me, *me.children()) for c in p.net_connections() if c.status == "LISTEN"]
    return {c.laddr.ip for c in found}

def make():
    return sharded_value_and_grad(lambda w, x: w * np.sum(x), [np.ones(5)])

with make() as f:
    assert f(2.0) == (10, 5) and listening() == {"127.0.0.1"}
    me.children()[0].kill()
    assert f(2.0) == (10, 5)
assert not me.children() and not listening()
f = make()
del f
gc.collect()
assert not me.children() and not listening()
f = make()
print(me.children()[0].pid)
"""


def test_a_script_with_no_client_and_no_main_guard(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    started, pid = done.stdout.split()
    assert started == "started" and not psutil.pid_exists(int(pid))
    assert "Traceback" not in done.stderr


def test_importing_without_dask_names_the_extra(tmp_path):
    code = "import gradfuse\ntry:\n    import gradfuse.distributed\nexcept ImportError as error:\n    print(error)"
    assert 'pip install ".[distributed]"' in python(code, tmp_path, blocked=["dask", "distributed"])


def test_the_native_back_end(client):
    sharded = sharded_value_and_grad(loss, cut(7, 30, 41), client=client, backend="native")
    is_least_squares(sharded(W))
    is_least_squares(sharded(W))
