"""Differentiate each of `library_calls` in a process of its own, and say how it went.

    python tests/libraries/survey.py [package or package:call ...]

A call is right if its value is the plain function's, and its gradient that of central differences, at two points. A
refusal is clear if it comes within seconds, at the call's own line, and speaks of nothing private. Fails if less than
90% are right, or if any is wrong, hung or obscure.
"""

import collections
import multiprocessing
import re
import sys
import time
import warnings

import library_calls
import more_calls
import numpy as np
from library_calls import P

import gradfuse as gf

PACKAGES = library_calls.PACKAGES | {f"{name}+": make for name, make in more_calls.PACKAGES.items()}
HUNG_AFTER, QUICK = 60, 10  # seconds


def objective(call):
    def weighted(p):
        result = np.ravel(np.asarray(call(p)))
        return result @ np.cos(np.arange(result.size))

    return weighted


def differences(fn, p, step=1e-6):
    return np.array([(fn(p + step * e) - fn(p - step * e)) / (2 * step) for e in np.eye(p.size)])


def compare(call, **options):
    """Raises an AssertionError unless the call is right."""
    fn = objective(call)
    both = gf.value_and_grad(fn, **options)
    for p in (P, 1.07 * P):
        value, gradient = both(p)
        expected = differences(fn, p)
        assert np.isfinite(expected).all() and expected.any(), "the call itself is no test"
        np.testing.assert_allclose(value, fn(p), rtol=1e-8, atol=1e-12)
        np.testing.assert_allclose(gradient, expected, rtol=1e-4, atol=1e-6 * np.abs(expected).max())


def verdict(call):
    began = time.perf_counter()
    try:
        compare(call)
    except gf.GradfuseError as error:
        text = " ".join(str(error).split())
        is_private = re.search(r"\b_[A-Za-z]\w+", error.cause + " " + error.callee)
        is_vague = re.match(r"\w+Error: |a traced value was converted", error.cause) and not error.callee
        is_clear = error.origin.file.endswith("_calls.py") and not (is_private or is_vague)
        is_clear = is_clear and time.perf_counter() - began < QUICK
        return "refused" if is_clear else "obscure", text
    except Exception as error:
        is_ours = (
            isinstance(error, AssertionError) and error.__traceback__.tb_next is not None and "Not equal" in str(error)
        )
        return "wrong" if is_ours else "obscure", f"{type(error).__name__}: {' '.join(str(error).split())}"
    return "right", ""


def apart(call):
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    process = context.Process(target=lambda: theirs.send(verdict(call)))
    process.start()
    theirs.close()
    try:
        return ours.recv() if ours.poll(HUNG_AFTER) else ("hung", "")
    except EOFError:
        return "obscure", "the process died"
    finally:
        process.kill()
        process.join()


def main(wanted):
    warnings.simplefilter("ignore")
    counts = collections.Counter()
    for package, make in PACKAGES.items():
        if wanted and package not in {name.partition(":")[0] for name in wanted}:
            continue
        for name, call in make().items():
            if not wanted or {package, f"{package}:{name}"} & set(wanted):
                call(P)  # as a user would have, and so that what it imports is loaded once
                began = time.perf_counter()
                outcome, detail = apart(call)
                counts[outcome] += 1
                print(f"{outcome:8}{time.perf_counter() - began:5.1f} s  {package}:{name}  {detail[:400]}", flush=True)
    print(", ".join(f"{count} {outcome}" for outcome, count in counts.most_common()), "of", counts.total())
    return counts["right"] < 0.9 * counts.total() or counts["right"] + counts["refused"] < counts.total()


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
