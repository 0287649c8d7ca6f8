import os
import random

import pytest

# The arrays in these tests are small, and BLAS's spinning threads would only slow the other test process.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def pytest_addoption(parser):
    parser.addoption("--update", action="store_true", help="rewrite the files that are generated from the code")
    parser.addoption("--native", action="store_true", help="compile everything for the native back end")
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
