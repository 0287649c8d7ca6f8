"""Random programs on large arrays give the same values and gradients in C as in NumPy.

GRADFUSE_FUZZ_PROGRAMS sets how many are tried, and GRADFUSE_FUZZ_SEED which.
"""

import os
import re

import numpy as np
import pytest
from large_programs import ARGNUMS, generate
from native_helpers import assert_alike, in_c, native

import gradfuse as gf

PROGRAMS = int(os.environ.get("GRADFUSE_FUZZ_PROGRAMS", "4"))
SEED = int(os.environ.get("GRADFUSE_FUZZ_SEED", "0"))
OPTIONS = {"argnums": ARGNUMS, "has_aux": True}


def under_budget(fn, specs, peak_bytes, **options):
    """Compiled for half the memory, or else for the least that will do."""
    try:
        return native(fn, *specs, memory_budget=peak_bytes // 2, **options)
    except gf.GradfuseError as error:
        smallest = re.search(r"smallest that can is (\d+) bytes", str(error))
        if smallest is None and "budget" not in str(error):
            raise
    return native(fn, *specs, memory_budget=int(smallest[1]), **options) if smallest else native(fn, *specs, **options)


def check(program):
    fn, specs, lengths = program.function(), program.specs(), range(1 + program.named)
    options = OPTIONS | ({"max_sizes": {"n": max(program.lengths)}} if program.named else {})
    try:
        reference = gf.compile(fn, *specs, **options)
    except gf.GradfuseError:
        if not program.named:
            raise
        specs, lengths, options = program.arguments(), [0], OPTIONS  # many programs hold for one size only
        reference = gf.compile(fn, *specs, **options)
    f = native(fn, *specs, **options)
    assert f.c_source and not any(call.startswith(("all of", "everything")) for call in f.stats.numpy_calls)
    if program.budgeted:
        f = under_budget(fn, specs, f.stats.peak_bytes, **options)
    tolerance = 1e-3 if "float32" in program.dtype + program.source() else 1e-9
    for which in lengths:
        args = program.arguments(which)
        with np.errstate(all="ignore"):
            expected, gradients = fn(*program.arguments(which)), reference.grad(*args)[0]
        # A loss of many terms may cancel, so its error goes by their number.
        loose = tolerance * 100 / max(min(abs(expected[0]), 100), 1)
        result, found = in_c(f.value_and_grad, *args)
        halfway, saved = in_c(f.forward, *args)
        for label, (loss, aux) in {"value_and_grad": result, "value": in_c(f.value, *args), "forward": halfway}.items():
            assert_alike(loss, expected[0], loose, f"the loss of {label}")
            assert_alike(aux, expected[1], tolerance, f"the other results of {label}")
        assert_alike(found, gradients, tolerance, "value_and_grad")
        assert_alike(in_c(f.backward, saved, np.ones_like(expected[0])[()]), gradients, tolerance, "backward")
        assert_alike(in_c(f.value_and_grad, *args), (result, found), 0, "a second call")
        assert_alike(args, program.arguments(which), 0, "the arguments afterwards")


@pytest.mark.parametrize("number", range(PROGRAMS))
def test_large_program(number):
    program = generate(SEED * 100_000 + number)
    try:
        check(program)
    except Exception as error:
        raise AssertionError(f"this program fails:\n{program}") from error
