"""Rolled loops against the same loops unrolled: the best of interleaved rounds.

    python benchmarks/rolling.py

It switches rolling off through a private setting, since there is no public one.
"""

import time
import timeit
from unittest import mock

from workloads import WORKLOADS

import gradfuse as gf
from gradfuse.compiler import tuning

ROUNDS, CALLS = 60, 3


def main():
    for name in "lstm", "diffusion", "ode":
        fn, args = WORKLOADS[name]()
        versions = {}
        for label, fewest in ("rolled", tuning.FEWEST_STEPS), ("unrolled", 10**9):
            start = time.perf_counter()
            with mock.patch.object(tuning, "FEWEST_STEPS", fewest):
                versions[label] = gf.compile(fn, *args), time.perf_counter() - start, []
        for _ in range(ROUNDS):
            for f, _, times in versions.values():
                times.append(timeit.timeit(lambda f=f, args=args: f.value_and_grad(*args), number=CALLS) / CALLS)
        for label, (f, seconds, times) in versions.items():
            lines = len(f.source.splitlines())
            print(f"{name:10}{label:9}{1e6 * min(times):8.0f} us  {lines:6} lines  compiled in {seconds:.2f} s")


if __name__ == "__main__":
    main()
