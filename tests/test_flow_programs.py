"""Random programs of branches and loops agree with plain Python, at points that take other paths.

GRADFUSE_FUZZ_PROGRAMS sets how many are tried, and GRADFUSE_FUZZ_SEED which.
"""

import os

import numpy as np
import pytest
from flow_checks import Unsuitable, failure, run, shrink
from flow_programs import generate

from gradfuse.compiler.tracing import table

PROGRAMS = int(os.environ.get("GRADFUSE_FUZZ_PROGRAMS", "10"))
SEED = int(os.environ.get("GRADFUSE_FUZZ_SEED", "0"))


@pytest.mark.parametrize("number", range(PROGRAMS))
def test_random_program(number):
    program = generate(f"{SEED}/{number}")
    if isinstance(error := failure(program, "numpy"), Unsuitable):
        pytest.skip("the program has no steady point, or needs its length")
    if error is not None:
        raise AssertionError(f"this program fails:\n{shrink(program, 'numpy')}") from error


def test_a_wrong_program_is_counted(monkeypatch):
    monkeypatch.setitem(table.ENTRIES, id(np.sum), (np.sum, lambda a, *args, **kwargs: a.sum(*args, **kwargs) + 1))
    assert run(range(1), "numpy")["wrong"] == 1
