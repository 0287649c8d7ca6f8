"""Every row of the op table, against NumPy for the value and central differences for the derivatives."""

import os
import re
import warnings

import numpy as np
import pytest
from exported import Library
from op_table import all_cases

import gradfuse as gf

CASES = list(all_cases())
STEP = 1e-6


def leaves(result):
    return [leaf for part in result for leaf in leaves(part)] if isinstance(result, tuple | list) else [result]


def copies(args):
    return [a.copy("K") if isinstance(a, np.ndarray) else a for a in args]


def projected(fn, expected):
    """`fn` with a scalar made of all its results, with weights that tell every element apart."""
    rng = np.random.default_rng(1)
    weights = [rng.uniform(0.5, 1.5, np.shape(e)) * (1 - 0.7j if np.iscomplexobj(e) else 1) for e in expected]

    def loss(*args):
        results = leaves(fn(*args))
        return sum(np.sum(np.real(r * w)) for r, w in zip(results, weights, strict=True)), results

    return loss


def moved(args, argnums, direction, step):
    args = copies(args)
    for position, d in zip(argnums, direction):
        args[position] = np.asarray(args[position] + step * d)
    return args


def inner(gradient, direction):
    return sum(np.sum(g * d) for g, d in zip(gradient, direction, strict=True))


def assert_values(results, expected, tolerance):
    for found, wanted in zip(results, expected, strict=True):
        scale = np.max(np.abs(np.nan_to_num(wanted + 0.0, posinf=0, neginf=0)), initial=1.0)
        np.testing.assert_allclose(found, wanted, rtol=tolerance, atol=tolerance * scale, strict=True)


def assert_transforms(case, loss, reference, direction, apart, curvature):
    """Forward mode over reverse mode, batched, on two rows. In the second, every cotangent is exactly 0."""
    args, argnums = case.arguments(), case.argnums

    def objective(xs, weight):
        given = dict(enumerate(copies(args))) | dict(zip(argnums, xs))
        value = loss(*given.values())[0]
        total = weight * value + (value - gf.stop_gradient(value)) ** 2 / 2
        return np.stack([total])[0], value  # an index discards, so the products are those that absorb

    def on_row(xs, weight):
        return gf.jvp(lambda xs: gf.grad(objective, has_aux=True)(xs, weight), [xs], [direction])

    rows, weights = [args, moved(args, argnums, apart, 1e-4)], np.array([1.0, 0.0])
    stacked = [np.stack([row[i] for row in rows]) for i in argnums]
    with warnings.catch_warnings():  # forward mode cannot tell that the loss ignores an SVD's arbitrary vectors
        warnings.filterwarnings("ignore", ".*picks arbitrarily")
        (gradients, values), (products, slopes) = gf.vmap(on_row, optimize=False)(stacked, weights)
    for k, (row, weight) in enumerate(zip(rows, weights)):
        (value, _), gradient = reference(*row)
        slope, tolerance = inner(gradient, direction), 1e-9 * case.tolerance
        assert_values([values[k], slopes[k]], [value, slope], tolerance)
        assert_values([g[k] for g in gradients], [weight * g for g in gradient], tolerance)
        assert_values(
            [p[k] for p in products], [weight * c + slope * g for c, g in zip(curvature, gradient)], tolerance
        )


@pytest.mark.parametrize("case", [case for _, case in CASES], ids=[name for name, _ in CASES])
def test_op(case):
    args, argnums = case.arguments(), case.argnums
    expected = leaves(case.fn(*copies(args)))
    loss = projected(case.fn, expected)
    options = {"argnums": argnums, "has_aux": True}
    eager = gf.eager.value_and_grad(loss, **options)
    runs = [eager, *(gf.compile(loss, *args, optimize=flag, **options).value_and_grad for flag in (False, True))]
    rng = np.random.default_rng(2)
    directions = [[rng.standard_normal(args[i].shape) for i in argnums] for _ in range(2)]
    slopes = [
        (loss(*moved(args, argnums, d, STEP))[0] - loss(*moved(args, argnums, d, -STEP))[0]) / (2 * STEP)
        for d in directions
    ]
    for run in runs:
        given = copies(args)
        (_, results), gradient = run(*given)
        assert_values(results, expected, 1e-11 * case.tolerance)
        assert [(g.shape, g.dtype) for g in gradient] == [(args[i].shape, args[i].dtype) for i in argnums]
        size = 1 + np.sqrt(inner(gradient, gradient))
        np.testing.assert_allclose(
            [inner(gradient, d) for d in directions], slopes, rtol=0, atol=1e-6 * size * case.tolerance
        )
        np.testing.assert_equal(given, args)

    # Derivative rules are NumPy code too, so they must have derivatives of their own.
    first, second = directions
    _, curvature = gf.eager.value_and_grad(lambda *xs: inner(eager(*xs)[1], first), argnums)(*args)
    ends = [inner(runs[-1](*moved(args, argnums, second, step))[1], first) for step in (STEP, -STEP)]
    bound = 1e-5 * (size + np.sqrt(inner(curvature, curvature))) * case.tolerance
    np.testing.assert_allclose(inner(curvature, second), (ends[0] - ends[1]) / (2 * STEP), rtol=0, atol=bound)

    assert_transforms(case, loss, runs[-1], first, second, curvature)

    if case.single:
        args = case.arguments(np.float32)
        (_, results), single = gf.compile(loss, *args, **options).value_and_grad(*args)
        assert_values(results, leaves(case.fn(*copies(args))), 2e-5 * case.tolerance)
        assert_values(single, [g.astype(np.float32) for g in gradient], 2e-4 * case.tolerance)


@pytest.mark.parametrize("number", range(0, len(CASES), int(os.environ.get("GRADFUSE_EXPORT_EVERY", 41))))
def test_op_exported(number, tmp_path):
    """`make test-export` runs every row."""
    name, case = CASES[number]
    args = case.arguments()
    f = gf.compile(projected(case.fn, leaves(case.fn(*copies(args)))), *args, argnums=case.argnums, has_aux=True)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "in exported C")
            library = Library(f, tmp_path, ["gcc", "g++"][number % 2], [f"-O{number % 3}"])
    except (gf.GradfuseError, RuntimeWarning) as error:
        assert re.search("in exported C|size of this result", str(error))
        pytest.skip(f"{name} has no one value in exported C")
    library.assert_agrees(f, *args, tolerance=1e-9 * case.tolerance)
