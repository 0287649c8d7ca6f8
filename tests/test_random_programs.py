"""Random programs give the same values and gradients in NumPy, eagerly, and compiled with and without the passes.

GRADFUSE_FUZZ_PROGRAMS sets how many are tried, and GRADFUSE_FUZZ_SEED which.
"""

import dataclasses
import os
import re
import warnings

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from random_programs import LARGEST, Rejected, Run, generate

import gradfuse as gf
from gradfuse.compiler import tuning
from gradfuse.compiler.ir.verifier import verify
from gradfuse.compiler.tracing.captured.watch import Watch
from gradfuse.runtime.compiled import Compiled
from gradfuse.runtime.variant import Options, Variant

PROGRAMS = int(os.environ.get("GRADFUSE_FUZZ_PROGRAMS", "100"))
SEED = int(os.environ.get("GRADFUSE_FUZZ_SEED", "0"))

# With these, arrays of a few elements get the treatment that is meant for large ones.
SMALL_THRESHOLDS = {
    "FEWEST_STEPS": 2,
    "FUSED_BYTES": 32,
    "BLOCK_BYTES": 64,
    "BLOCK_MATRIX_BYTES": 64,
    "SHORTEST_RUN": 2,
    "LAID_OUT_ELEMENTS": 4,
    "LONGER_AXIS": 1,
    "REGROUPED_ELEMENTS": 2,
    "STATEMENT_BYTES": 8,
    "DELETED_BYTES": 16,
}
ARGNUMS = (0, 1)
# By design: what depends on an unknown layout, shapes that fit only for this count of a mask, a -1 that wraps,
# an index or mask that misses an empty axis, which NumPy lets pass if the result is empty too; a sum into bools.
REFUSED = re.compile(
    r"may or may not share memory|order='K'|shape.*count|-1 out of bounds for uint8|axis . with size 0|array of bool|"
    r"mask of shape \(0,\)"
)


def compile_verified(fn, args, optimize):
    options = Options(ARGNUMS, has_aux=True, optimize=optimize)
    return Compiled(fn, options, Variant(fn, args, {}, options, Watch(snapshot=True), lambda _, graph: verify(graph)))


def with_named_size(args):
    lengths = np.shape(args[0])[:1]
    return [gf.spec(("n", *x.shape[1:]), x.dtype) if np.ndim(x) and x.shape[:1] == lengths else x for x in args]


def check_named_size(program, comparison):
    """One compilation serves the program's own leading size, and a shorter one."""
    specs = with_named_size(comparison.args)
    if program.family != "smooth" and np.shape(comparison.args[0]) < (4,):
        return  # a named axis that turns out to be empty does not silence a NaN slope, as a known empty one does
    try:
        f = compile_verified(comparison.fn, specs, optimize=True)
    except gf.GradfuseError:  # many programs hold for one size only
        return
    comparison.check_compiled(f, "named size")
    cut = [x if x is spec else x[1:].copy("K") for x, spec in zip(comparison.args, specs)]
    try:
        shorter = Comparison(dataclasses.replace(program, arguments=dict(zip(program.arguments, cut))))
    except (Rejected, gf.GradfuseError):
        return
    shorter.check_compiled(f, "named size, shorter")


class Comparison:
    """One program's reference results: the value from NumPy, and the gradient from the eager tape."""

    def __init__(self, program):
        self.program, self.fn, self.args = program, program.function(), program.fresh_arguments()
        self.single = Run(program).single
        self.tolerance = 2e-4 if self.single else 1e-11
        self.loss, self.aux = self.fn(*program.fresh_arguments())
        value, self.gradients = gf.eager.value_and_grad(self.fn, ARGNUMS, has_aux=True)(*self.args)
        self.check_value(value, "eager")
        for gradient, argument in zip(self.gradients, map(np.asarray, self.args)):
            assert (gradient.dtype, gradient.shape) == (argument.dtype, argument.shape)

    def check_close(self, actual, expected, label, exact=False, summed=False):
        actual, expected = np.asarray(actual), np.asarray(expected)
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), label
        finite = np.isfinite(expected)
        if exact:
            np.testing.assert_array_equal(actual, expected, err_msg=label)
        elif summed and self.program.family == "extreme":  # huge terms may cancel in any order
            assert np.isfinite(actual[finite]).all(), f"{label}: {actual} should be {expected}"
        else:
            actual, expected = actual[finite].astype(float), expected[finite].astype(float)
            bound = self.tolerance * np.max(abs(expected), initial=LARGEST)
            np.testing.assert_allclose(actual, expected, rtol=0, atol=bound, err_msg=label)

    def check_value(self, value, label):
        self.check_close(value[0], self.loss, f"{label}: loss", summed=True)
        for name, actual, expected in zip(self.program.returned, value[1], self.aux, strict=True):
            self.check_close(actual, expected, f"{label}: {name}", exact=self.program.family != "smooth")

    def check_gradients(self, gradients, label):
        for name, actual, expected in zip("xy", gradients, self.gradients, strict=True):
            self.check_close(actual, expected, f"{label}: gradient of {name}", summed=True)

    def check_compiled(self, f, label):
        value = f.value(*self.args)
        self.check_value(value, f"{label} value")
        self.check_unshared([*value[1]], label)
        value, gradients = f.value_and_grad(*self.args)
        self.check_value(value, f"{label} value_and_grad")
        self.check_gradients(gradients, f"{label} value_and_grad")
        self.check_unshared([*value[1], *gradients], label)
        lent = self.program.fresh_arguments()
        value, saved = f.forward(*lent)
        self.check_value(value, f"{label} forward")
        for array in (*lent, *value[1]):  # `saved` owns its data
            if isinstance(array, np.ndarray):
                array[...] = 1
        for _ in range(2):
            self.check_gradients(f.backward(saved, np.ones_like(self.loss)[()]), f"{label} backward")

    def check_unshared(self, results, label):
        for i, result in enumerate(results):
            others = (*self.args, *results[:i])
            assert not any(np.shares_memory(result, other) for other in others), f"{label}: shared memory"
        for given_, original in zip(self.args, self.program.arguments.values()):
            assert np.asarray(given_).tobytes() == np.asarray(original).tobytes(), f"{label}: an argument was changed"

    def check_differences(self, step=1e-6):
        rng = np.random.default_rng(0)
        directions = [rng.uniform(-1, 1, gradient.shape) for gradient in self.gradients]

        def difference(h):
            ends = self.program.fresh_arguments(), self.program.fresh_arguments()
            for i, direction in enumerate(directions):
                ends[0][i] += h * direction
                ends[1][i] -= h * direction
            return (self.fn(*ends[0])[0] - self.fn(*ends[1])[0]) / (2 * h)

        terms = np.concatenate([np.ravel(g * direction) for g, direction in zip(self.gradients, directions)])
        estimate = difference(step)
        bound = 1e-6 * (1 + abs(terms).sum() + abs(self.loss) / 100) + abs(difference(4 * step) - estimate)
        assert abs(terms.sum() - estimate) <= bound, f"the slope is {terms.sum()}, and differences give {estimate}"


def check(program):
    with pytest.MonkeyPatch.context() as patch, np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        for name, value in SMALL_THRESHOLDS.items() if program.small_thresholds else ():
            patch.setattr(tuning, name, value)
        comparison = Comparison(program)
        fn, args = comparison.fn, comparison.args
        if program.family == "smooth" and not comparison.single:
            comparison.check_differences()
        comparison.check_compiled(compile_verified(fn, args, optimize=False), "unoptimised")
        comparison.check_compiled(compile_verified(fn, args, optimize=True), "optimised")
        if program.named_size:
            check_named_size(program, comparison)


def failure(program):
    try:
        check(program)
    except Exception as error:
        return None if isinstance(error, gf.GradfuseError) and REFUSED.search(str(error)) else error
    return None


def shrink(program, kind):
    """Drop each line, and each returned value, that an error of this kind does not need."""
    for field in ("returned", "lines", "lines"):
        for i in reversed(range(len(getattr(program, field)))):
            items = getattr(program, field)
            smaller = dataclasses.replace(program, **{field: items[:i] + items[i + 1 :]})
            try:
                values = Run(smaller).values
            except Rejected:
                continue
            complete = values.keys() >= set(smaller.returned) and isinstance(values["loss"], np.floating)
            if complete and type(failure(smaller)) is kind:
                program = smaller
    return program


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
