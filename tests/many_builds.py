"""Compiles many different native functions in one process, and fails unless its mappings and memory stay flat.

`make soak` runs this. It reads /proc, so it needs Linux.
"""

import argparse
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import gradfuse as gf

BATCH = 100
# The collector frees builds in bursts, so some slack is needed. A build that stayed would take 5 mappings.
SLACK = {"mappings": 500, "open files": 2, "threads": 2, "KiB": 8 * 1024}


def usage():
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return {
        "mappings": len(Path("/proc/self/maps").read_text().splitlines()),
        "open files": len(os.listdir("/proc/self/fd")),
        "threads": int(status["Threads"]),
        "KiB": int(status["VmRSS"].split()[0]),
    }


def build(number):
    """The factor is in the C, so no two builds are the same."""
    factor, x = number + 0.5, np.ones(1)
    f = gf.compile(lambda x: factor * x[0], x, backend="native")
    assert not f.stats.numpy_calls and repr(factor) in f.c_source
    value, gradient = f.value_and_grad(x)
    assert value == gradient[0] == factor


def run(count, threads):
    """Whether the last quarter of the builds peaks no higher than the first, but for the slack."""
    start, samples = time.monotonic(), []
    with ThreadPoolExecutor(threads) as pool:
        for done in range(0, count, BATCH):
            end = min(done + BATCH, count)
            list(pool.map(build, range(done, end)))
            samples.append(usage())
            figures = ", ".join(f"{amount:,} {name}" for name, amount in samples[-1].items())
            print(f"{end:,} builds in {time.monotonic() - start:.0f} s: {figures}", flush=True)
    quarter = max(len(samples) // 4, 1)
    growth = {
        name: max(s[name] for s in samples[-quarter:]) - max(s[name] for s in samples[:quarter]) for name in SLACK
    }
    for name, amount in growth.items():
        print(f"{name}: {amount:+,}, of {SLACK[name]:,} allowed")
    return all(growth[name] <= SLACK[name] for name in SLACK)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int)
    parser.add_argument("--threads", type=int, default=2, help="how many builds run at once")
    given = parser.parse_args()
    if given.count < 2 * BATCH:
        parser.error(f"growth shows only over {2 * BATCH} builds or more")
    with tempfile.TemporaryDirectory() as cache:
        # Unoptimised builds are quicker, and the small cache is evicting throughout.
        os.environ.update(GRADFUSE_CACHE_DIR=cache, GRADFUSE_CACHE_SIZE="1000000", GRADFUSE_CFLAGS="-O0 -pipe")
        flat = run(given.count, given.threads)
    print("flat" if flat else "NOT FLAT")
    sys.exit(not flat)
