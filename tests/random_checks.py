"""Holding gradfuse's results for a random program against plain NumPy."""

import contextlib
import dataclasses
import re
import warnings

import numpy as np
import pytest
from random_programs import LARGEST, Rejected, Run

import gradfuse as gf
from gradfuse.compiler import tuning
from gradfuse.compiler.ir.verifier import verify
from gradfuse.compiler.tracing.captured.watch import Watch
from gradfuse.compiler.tracing.tracer import Tracer
from gradfuse.runtime.compiled import Compiled
from gradfuse.runtime.variant import Options, Variant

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
        self.program, self.args = program, program.fresh_arguments()
        self.single = Run(program).single
        self.tolerance = 2e-4 if self.single else 1e-11
        self.loss, self.aux = self.fn(*program.fresh_arguments())
        value, self.gradients = gf.eager.value_and_grad(self.fn, ARGNUMS, has_aux=True)(*self.args)
        self.check_value(value, "eager")
        for gradient, argument in zip(self.gradients, map(np.asarray, self.args)):
            assert (gradient.dtype, gradient.shape) == (argument.dtype, argument.shape)

    @property
    def fn(self):
        """A new one each time, since a plain call changes what it captures."""
        return self.program.function()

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
        self.check_call(f.value_and_grad(*self.args), f"{label} value_and_grad")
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

    def check_call(self, result, label):
        (loss, aux), gradients = result
        self.check_value((loss, aux), label)
        self.check_gradients(gradients, label)
        self.check_unshared([*aux, *gradients], label)

    def check_differences(self, step=1e-6):
        if self.program.family != "smooth" or self.single:
            return
        rng = np.random.default_rng(0)
        directions = [rng.uniform(-1, 1, gradient.shape) for gradient in self.gradients]

        def difference(h):
            ends = self.program.fresh_arguments(), self.program.fresh_arguments()
            for i, direction in enumerate(directions):
                for end, shift in zip(ends, (h * direction, -h * direction)):
                    end[i] += shift if isinstance(end[i], np.ndarray) else float(shift)  # which keeps its kind
            return (self.fn(*ends[0])[0] - self.fn(*ends[1])[0]) / (2 * h)

        terms = np.concatenate([np.ravel(g * direction) for g, direction in zip(self.gradients, directions)])
        estimate = difference(step)
        bound = 1e-6 * (1 + abs(terms).sum() + abs(self.loss) / 100) + abs(difference(4 * step) - estimate)
        assert abs(terms.sum() - estimate) <= bound, f"the slope is {terms.sum()}, and differences give {estimate}"


@contextlib.contextmanager
def settings(small_thresholds):
    with pytest.MonkeyPatch.context() as patch, np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        for name, value in SMALL_THRESHOLDS.items() if small_thresholds else ():
            patch.setattr(tuning, name, value)
        yield


def check_following(comparison):
    """One lazy function serves the program's arguments, and then those of its sibling."""
    fn, sibling = comparison.fn, comparison.program.sibling()
    both = gf.value_and_grad(fn, ARGNUMS, has_aux=True)
    comparison.check_call(both(*comparison.args), "lazy")
    held = fn.__globals__["held"]
    left = [*vars(held).values(), *vars(held.state).values(), *held.table.values(), *held.log]
    assert not any(isinstance(value, Tracer) for value in left), "a stand-in was left in a captured object"
    if str(sibling) == str(comparison.program):
        return
    try:
        other = Comparison(sibling)
    except Rejected:
        return
    fn.__globals__["held"] = other.fn.__globals__["held"]
    other.check_call(both(*other.args), "lazy, with other layouts and kinds of scalar")


def check(program):
    with settings(program.small_thresholds):
        comparison = Comparison(program)
        comparison.check_differences()
        for label, optimize in ("unoptimised", False), ("optimised", True):
            comparison.check_compiled(compile_verified(comparison.fn, comparison.args, optimize), label)
        check_following(comparison)
        if program.named_size:
            check_named_size(program, comparison)


def failure(program, check=check):
    try:
        check(program)
    except Exception as error:
        return None if isinstance(error, gf.GradfuseError) and REFUSED.search(str(error)) else error
    return None


def shrink(program, kind, check=check):
    """Drop each line, and each returned value, that an error of this kind does not need."""
    for field in ("returned", "lines", "lines"):
        for i in reversed(range(len(getattr(program, field)))):
            items = getattr(program, field)
            smaller = dataclasses.replace(program, **{field: items[:i] + items[i + 1 :]})
            try:
                run = Run(smaller)
            except Rejected:
                continue
            complete = run.operands().keys() >= set(smaller.returned) and isinstance(run.values["loss"], np.floating)
            if complete and type(failure(smaller, check)) is kind:
                program = smaller
    return program
