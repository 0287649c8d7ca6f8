import os

import pytest

# The arrays in these tests are small, and BLAS's spinning threads would only slow the other test process.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def pytest_addoption(parser):
    parser.addoption("--update", action="store_true", help="rewrite the files that are generated from the code")


@pytest.fixture
def matches_file(request):
    """Assert that a file holds this text. With --update, write it first."""

    def check(path, text):
        if request.config.getoption("--update"):
            path.write_text(text, encoding="utf-8")
        assert path.read_text(encoding="utf-8") == text, "if the change is meant, run `make docs`"

    return check
