"""Sparse Jacobians and Hessians of random programs, against the dense ones: `python tests/sparse_checks.py 500`."""

import collections
import sys
import warnings
from unittest import mock

import flow_programs
import numpy as np
import random_programs

import gradfuse as gf


def _of_arrays(seed):
    """The function, the argument that is differentiated, and some points."""
    program, rng = random_programs.generate(f"sparse/{seed}"), np.random.default_rng(seed)
    args = program.fresh_arguments()
    floats = [i for i, x in enumerate(args) if isinstance(x, np.ndarray) and x.dtype == float and x.size > 1]
    if program.family != "smooth" or not floats:
        return None
    at = floats[0]
    moved = [[*args[:at], args[at] + rng.normal(size=args[at].shape), *args[at + 1 :]] for _ in range(2)]
    return program.function(), at, [args, *moved]


def _of_flow(seed):
    program = flow_programs.generate(seed)
    with mock.patch.object(flow_programs, "END", "return [a, b, s.level, log[-1], u, v, w, s.row, m[::3]]"):
        return program.function(), 1, [program.point(number) for number in (0, 2, 4)]


FAMILIES = {"arrays": _of_arrays, "flow": _of_flow}


def _values(result):
    if isinstance(result, tuple | list):
        return [x for part in result for x in _values(part)]
    return [np.ravel(result)] if np.asarray(result).dtype.kind == "f" else []


def outcome(family, seed, backend="numpy"):
    """Whether the program was "checked" or "unsuitable". A difference is an AssertionError."""
    if (drawn := FAMILIES[family](seed)) is None:
        return "unsuitable"
    fn, at, points = drawn

    def vector(*args):
        return np.concatenate([np.zeros(1), *_values(fn(*args))])

    def scalar(*args):
        return np.sum(np.sin(vector(*args)[1:]))

    with warnings.catch_warnings(action="ignore"):
        for transform, function in (gf.jacobian, vector), (gf.hessian, scalar):
            dense, sparse = transform(function, at), transform(function, at, sparse=True, backend=backend)
            try:
                expected = [dense(*args) for args in points]
            except (gf.GradfuseError, ValueError, IndexError, ArithmeticError, AssertionError):  # the program's own
                return "unsuitable"
            if not np.array_equal(dense(*points[0]), expected[0], equal_nan=True):  # it carries state to its next call
                return "unsuitable"
            for args, whole in zip(points, expected):
                if np.isfinite(whole).all():
                    found = sparse(*args).toarray()
                    scale = 1e-4 * (1e-3 + np.max(abs(whole), initial=0))
                    np.testing.assert_allclose(found, whole.reshape(found.shape), rtol=1e-4, atol=scale)
                    assert np.all(sparse.sparsity(*args).toarray() | (whole.reshape(found.shape) == 0))
    return "checked"


def main(count, first=0):
    tally = collections.Counter()
    for family, seed in ((family, seed) for seed in range(first, first + count) for family in FAMILIES):
        try:
            tally[family, outcome(family, seed)] += 1
        except Exception as error:
            tally[family, "wrong"] += 1
            print(family, seed, repr(error)[:300], flush=True)
    print(dict(tally))
    return any(verdict == "wrong" for _, verdict in tally)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
