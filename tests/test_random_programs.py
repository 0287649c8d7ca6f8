"""Random programs give the same values and gradients in NumPy, eagerly, and compiled with and without the passes.

GRADFUSE_FUZZ_PROGRAMS sets how many are tried, and GRADFUSE_FUZZ_SEED which.
"""

import os

import many_programs
import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from random_checks import failure, shrink
from random_programs import generate

from gradfuse.compiler.tracing import table

PROGRAMS = int(os.environ.get("GRADFUSE_FUZZ_PROGRAMS", "100"))
SEED = int(os.environ.get("GRADFUSE_FUZZ_SEED", "0"))


@seed(SEED)
@settings(
    max_examples=PROGRAMS,
    database=None,
    deadline=None,
    phases=[Phase.generate],  # a nearby number is no simpler a program, so `shrink` does that job
    suppress_health_check=list(HealthCheck),
)
@given(st.integers(0, 2**32))
def test_random_program(number):
    program = generate(f"{SEED}/{number}")
    if (error := failure(program)) is not None:
        program = shrink(program, type(error))
        raise AssertionError(f"this program fails:\n{program}") from failure(program)


@pytest.mark.parametrize("backend", ["numpy", "native"])
def test_many_programs(backend):
    tally = many_programs.run(range(6), [backend])[backend]
    assert (tally["wrong"], tally["agreed"] + tally["refused"]) == (0, 6)
    assert tally["agreed"] > 3


def test_a_wrong_program_is_counted(monkeypatch):
    monkeypatch.setitem(table.ENTRIES, id(np.sum), (np.sum, lambda a, *args, **kwargs: a.sum(*args, **kwargs) + 1))
    assert many_programs.run(range(3), ["numpy"])["numpy"]["wrong"] > 0
