"""Set-up, time and peak memory of sparse derivatives at two sizes, each in a process of its own."""

import multiprocessing
import os
import resource
import tempfile
import time
import timeit

import numpy as np
from patterns import MODELS

import gradfuse as gf

TEN_TIMES = {
    "brusselator": (202,),
    "collocation": (20_000,),
    "bundle": (300, 20_000, 100_000),
    "minimal_surface": (316,),
    "random_effects": (30_000, 120_000),
}


def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measure(name, sizes):
    """Entries, seconds to the first matrix, seconds for a call, and MiB beyond what a tiny problem takes."""
    kind, fn, x = MODELS[name](*sizes)
    with tempfile.TemporaryDirectory() as os.environ["GRADFUSE_CACHE_DIR"]:
        gf.jacobian(np.sin, sparse=True, backend="native")(np.ones(3))
        before, began, derivative = peak(), time.perf_counter(), getattr(gf, kind)(fn, sparse=True, backend="native")
        entries, ready = derivative(x).nnz, time.perf_counter() - began
        return entries, ready, min(timeit.repeat(lambda: derivative(x), number=1, repeat=30)), peak() - before


if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for name, larger in TEN_TIMES.items():
            for sizes in (), larger:
                entries, ready, call, memory = pool.apply(measure, (name, sizes))
                print(
                    f"{name:16}{entries:11,} entries, ready in {ready:5.2f} s, {call * 1e3:7.2f} ms, {memory:5.0f} MiB"
                )
