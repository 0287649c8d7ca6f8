import os
import random

import pytest

# The arrays in these tests are small, and BLAS's spinning threads would only slow the other test process.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def pytest_addoption(parser):
    parser.addoption("--update", action="store_true", help="rewrite the files that are generated from the code")
    parser.addoption("--native", action="store_true", help="compile everything for the native back end")
    parser.addoption("--torch", action="store_true", help="compile everything for the PyTorch back end")
    parser.addoption("--sample", type=int, help="run this many tests of each file, drawn by GRADFUSE_FUZZ_SEED")


def pytest_collection_modifyitems(config, items):
    if (count := config.getoption("--sample")) is not None:
        files, draw = {}, random.Random(os.environ.get("GRADFUSE_FUZZ_SEED", "0"))
        for item in items:
            files.setdefault(item.path, []).append(item)
        kept = {item for tests in files.values() for item in draw.sample(tests, min(count, len(tests)))}
        config.hook.pytest_deselected(items=[item for item in items if item not in kept])
        items[:] = [item for item in items if item in kept]


@pytest.fixture(autouse=True)
def backend(request, monkeypatch):
    if request.config.getoption("--native"):
        from gradfuse.runtime.variant import Options

        check = Options.__post_init__
        monkeypatch.setattr(Options, "__post_init__", lambda self: (check(self), vars(self).update(backend="native")))
    if request.config.getoption("--torch"):
        _use_torch(monkeypatch)


def _use_torch(monkeypatch):
    """The tests expect NumPy's results, so tensors are converted as they leave a module."""
    import torch

    from gradfuse.compiler.tracing import trees
    from gradfuse.runtime import modules, tensors
    from gradfuse.runtime.variant import Options

    torch.set_num_threads(1)
    check, execute = Options.__post_init__, modules.execute

    def arrays(value):
        if isinstance(value, torch.Tensor):
            return value.numpy()[()]
        if (found := trees.entries(value)) is None:
            return value
        tree = trees.Tree(found[0], type(value), found[1], (trees.LEAF,) * len(found[1]))
        return tree.build(map(arrays, found[2]), example=value)

    def converted(function):
        return lambda *args, **kwargs: arrays(function(*args, **kwargs))

    def converting(*args, **kwargs):
        module = execute(*args, **kwargs)
        for name in ("value", "value_and_grad", "backward") if hasattr(module, "torch") else ():
            setattr(module, name, converted(getattr(module, name)))
        forward = module.forward
        module.forward = lambda *a, **k: (lambda result, saved: (arrays(result), saved))(*forward(*a, **k))
        return module

    monkeypatch.setattr(Options, "__post_init__", lambda self: (check(self), vars(self).update(backend="torch")))
    monkeypatch.setattr(modules, "execute", converting)
    monkeypatch.setattr(tensors, "on_tensors", lambda fn, device: fn)


@pytest.fixture(scope="session", autouse=True)
def _private_build_cache(tmp_path_factory):
    """Keep native builds out of the user's cache, in one folder for all of a run's xdist workers."""
    base = tmp_path_factory.getbasetemp()
    run = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    if not os.environ.get("GRADFUSE_CACHE_DIR"):
        os.environ["GRADFUSE_CACHE_DIR"] = str(run / "gradfuse-cache")


@pytest.fixture
def matches_file(request):
    """Assert that a file holds this text. With --update, write it first."""

    def check(path, text):
        if request.config.getoption("--update"):
            path.write_text(text, encoding="utf-8")
        assert path.read_text(encoding="utf-8") == text, "if the change is meant, run `make docs`"

    return check
