"""Run random programs of branches and loops against plain Python, and count those that agree or are wrong.

Each is compiled at one point, and called at others. Values and exceptions are held against the plain function, and
gradients against the eager tape and central differences. What Python still decides or unrolls is counted too.
"""

import argparse
import collections
import os
import random
import re
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
from flow_programs import generate, smaller

import gradfuse as gf

ARGNUMS = (0, 1)
POINTS = 4
STEP = 1e-6
EXTRAS = ("saved", "saved", "unoptimised", "budget", "hvp", None)
# What cannot be traced once: a short loop, a tuple, and lists whose items have no fixed place.
CALLED_FOR = re.compile(
    r"it has only \d steps|it stops in its first step|it computes only constants|only Python can run over its items|"
    r"what it appends differs in size|an array whose size only it knows"
)


class Unsuitable(Exception):
    """The plain program is in error, or raises at every point."""


class FellBack(Exception):
    """Python decides or unrolls something, and nothing in the program calls for that."""


def outcome(fn, *args):
    """The value, or what one of the program's own statements raises."""
    try:
        return fn(*args)
    except (ValueError, AssertionError) as error:
        if type(error) is AssertionError or str(error) == "too far":
            return error
        raise


class Point:
    def __init__(self, fn, args):
        self.fn, self.args, rng = fn, args, np.random.default_rng(0)
        self.directions = [rng.uniform(-1, 1, arg.shape) for arg in args[:2]]
        try:
            self.value, *near = (outcome(fn, *self.moved(h * STEP)) for h in (0, 1, -1, 2, -2))
        except Exception as error:
            raise Unsuitable(repr(error)) from error
        self.raises = isinstance(self.value, Exception)
        self.is_steady = all(isinstance(value, Exception) == self.raises for value in near)
        if self.is_steady and not self.raises:  # and neither at a jump, nor in chaos
            self.slope, wider = (near[0] - near[1]) / (2 * STEP), (near[2] - near[3]) / (4 * STEP)
            bend = abs(near[0] + near[1] - 2 * self.value)
            self.is_steady = abs(self.slope - wider) < 1e-6 and bend < 1e-8 and abs(self.value) < 1e3
        self.gradients = None

    def moved(self, h):
        return *(arg + h * direction for arg, direction in zip(self.args, self.directions)), self.args[2]

    def check_value(self, value, label):
        assert not isinstance(value, Exception), f"{label}: raises {value!r}"
        np.testing.assert_allclose(value, self.value, rtol=1e-9, atol=1e-9, err_msg=label)

    def check_gradients(self, gradients, label):
        slope = sum(np.sum(gradient * direction) for gradient, direction in zip(gradients, self.directions))
        np.testing.assert_allclose(slope, self.slope, rtol=1e-5, atol=1e-5, err_msg=f"{label}: against differences")
        for actual, expected in zip(gradients, self.gradients or ()):
            np.testing.assert_allclose(actual, expected, rtol=1e-7, atol=1e-8, err_msg=f"{label}: against the tape")

    def check_eager(self):
        value, gradients = gf.eager.value_and_grad(self.fn, ARGNUMS)(*self.args)
        self.check_value(value, "eager")
        self.check_gradients(gradients, "eager")
        self.gradients = gradients

    def check(self, f, label):
        if self.raises:
            for call in f.value, f.value_and_grad, f.forward:
                found = outcome(call, *self.args)
                assert repr(found) == repr(self.value), f"{label}: {found!r} should be {self.value!r}"
            return
        self.check_value(f.value(*self.args), f"{label} value")
        value, gradients = f.value_and_grad(*self.args)
        self.check_value(value, f"{label} value_and_grad")
        self.check_gradients(gradients, f"{label} value_and_grad")
        value, saved = f.forward(*self.args)
        self.check_value(value, f"{label} forward")
        for _ in range(2):
            self.check_gradients(f.backward(saved, 1.0), f"{label} backward")

    def check_hvp(self, f, backend):
        ends = [f.grad(*(self.args[0] + h * self.directions[0], *self.args[1:]))[0] for h in (STEP, -STEP)]
        found = gf.hvp(self.fn, backend=backend)(self.args[0], self.directions[0], *self.args[1:])
        np.testing.assert_allclose(found, (ends[0] - ends[1]) / (2 * STEP), rtol=1e-4, atol=1e-4, err_msg="hvp")


def check(program, backend="numpy"):
    """Raises `FellBack` only if all else is right."""
    try:
        fn = program.function()
    except SyntaxError as error:
        raise Unsuitable from error
    points = [point for number in range(POINTS) if (point := Point(fn, program.point(number))).is_steady]
    if not (returning := [point for point in points if not point.raises]):
        raise Unsuitable
    returning[-1].check_eager()
    examples, extra = returning[0].args, random.Random(str(program.seed)).choice(EXTRAS)
    if program.named:
        examples = examples[0], gf.spec(("n",)), gf.spec(("n",), "int64")

    def compiled(label, **options):
        f = gf.compile(fn, *examples, argnums=ARGNUMS, backend=backend, **options)
        for point in points:
            try:
                point.check(f, label)
            except ValueError as error:
                if type(error).__name__ != "PathError" or not f.stats.guards or point is returning[0]:
                    raise
        return f

    try:
        f = compiled("compiled")
    except gf.GradfuseError as error:
        if program.named and (CALLED_FOR.search(error.cause) or program.shares):
            raise Unsuitable from error
        raise
    notes = [note for note in (*f.stats.guards, *f.stats.unrolled) if not CALLED_FOR.search(note.reason)]
    if extra == "saved" and not f.stats.guards:
        with tempfile.TemporaryDirectory() as folder:
            f.save(path := Path(folder, "saved.py"))
            saved = gf.load(path)
            for point in points:
                point.check(saved, "saved")
    elif extra == "unoptimised":
        compiled(extra, optimize=False)
    elif extra == "budget" and not program.named:
        try:
            compiled(extra, memory_budget="24KiB")
        except gf.GradfuseError as error:
            if "budget" not in error.cause:
                raise
    elif extra == "hvp":
        returning[0].check_hvp(f, backend)
    if notes and not program.shares:
        raise FellBack(f"{notes[0].reason} ({notes[0].line})")


def failure(program, backend):
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        try:
            check(program, backend)
        except Exception as error:
            return error
    return None


def kind_of(error):
    return type(error), re.sub(r"<.*?>|[-\d.]+", "", str(error).strip())[:24]


def shrink(program, backend):
    """Drop each statement that the program's failure does not need."""
    kind, passed = kind_of(failure(program, backend)), 0
    while rest := list(smaller(program))[passed:]:
        if kind_of(failure(rest[0], backend)) == kind:
            program = rest[0]
        else:
            passed += 1
    return program


def run(seeds, backend):
    tally = collections.Counter(agreed=0, wrong=0)
    for seed in seeds:
        error = failure(generate(seed), backend)
        word = {type(None): "agreed", Unsuitable: "unsuitable", FellBack: "agreed, but fell back"}.get(type(error))
        tally[word or "wrong"] += 1
        if error is not None and type(error) is not Unsuitable:
            print(f"seed {seed}: {type(error).__name__}: {' '.join(str(error).split())[:240]}", flush=True)
    return tally


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--backend", choices=["numpy", "native"], default="numpy")
    parser.add_argument("--shrink", type=int, nargs="+", metavar="SEED", help="print the least that fails of these")
    options, start = parser.parse_args(), time.time()
    with tempfile.TemporaryDirectory() as cache:
        os.environ.setdefault("GRADFUSE_CACHE_DIR", cache)
        for seed in options.shrink or ():
            program = shrink(generate(seed), options.backend)
            print(program, repr(failure(program, options.backend)), flush=True)
        if options.shrink:
            return 0
        tally = run(range(options.first, options.first + options.count), options.backend)
    print(f"{time.time() - start:.0f} s: {', '.join(f'{count} {word}' for word, count in tally.items())}")
    return int(tally["wrong"] > 0)


if __name__ == "__main__":
    sys.exit(main())
