"""Ordinary programs and edge cases, unmodified, through the compiled, saved and eager modes."""

import copy

import numpy as np
import pytest
from corpus import edge_cases, field_programs, programs

import gradfuse as gf
from gradfuse.compiler.tracing.trees import flatten

PROGRAMS = programs.PROGRAMS | field_programs.PROGRAMS
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def modes(fn, args, folder):
    compiled = gf.compile(fn, *copy.deepcopy(args))
    compiled.save(folder / "module.py")
    return compiled.value_and_grad, gf.load(folder / "module.py").value_and_grad, gf.eager.value_and_grad(fn)


def moved(params, direction, step):
    leaves, tree = flatten(params)
    return tree.build((type(x)(x + step * d) if np.isscalar(x) else x + step * d for x, d in zip(leaves, direction)))


@pytest.mark.parametrize("name", PROGRAMS)
def test_program(name, tmp_path):
    fn, (params, *data) = PROGRAMS[name]()
    compiled, saved, eager = modes(fn, (params, *data), tmp_path)
    rng = np.random.default_rng(0)
    nudge, *directions = ([rng.uniform(-1, 1, np.shape(x)) for x in flatten(params)[0]] for _ in range(4))
    # A saved module holds one path, so only the others are sure to serve the second point.
    for point, runs in (params, [compiled, saved, eager]), (moved(params, nudge, 8e-4), [compiled]):
        slopes = [(fn(moved(point, d, 1e-6), *data) - fn(moved(point, d, -1e-6), *data)) / 2e-6 for d in directions]
        for run in runs:
            value, gradient = run(point, *data)
            np.testing.assert_allclose(value, fn(point, *data), rtol=1e-9)
            assert flatten(gradient)[1] == flatten(point)[1]
            found = [sum(map(np.vdot, flatten(gradient)[0], d)) for d in directions]
            np.testing.assert_allclose(found, slopes, rtol=0, atol=1e-6 * np.abs(slopes).max())


@pytest.mark.parametrize("name", edge_cases.CASES)
def test_edge_case(name, tmp_path):
    fn, args, expected = edge_cases.CASES[name]()
    rtol, atol = (1e-5, 1e-6) if np.asarray(expected).dtype == np.float32 else (1e-9, 1e-12)
    for run in modes(fn, args, tmp_path):
        np.testing.assert_allclose(np.asarray(run(*args)[1]), expected, rtol=rtol, atol=atol, strict=True)
