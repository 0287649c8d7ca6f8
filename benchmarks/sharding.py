"""What a sharded step costs beyond its work, and from how much work more machines pay.

The function does next to nothing, so a sharded step is nearly all overhead. With W
equal workers, a step that takes T in one process takes T / W + overhead, which is less once
T > overhead * W / (W - 1).
"""

import argparse
import statistics
import time

import numpy as np
from distributed import Client, LocalCluster

import gradfuse as gf
from gradfuse.distributed import sharded_value_and_grad

SHARDS = 2, 8, 32
PARAMETERS = 100, 10_000, 1_000_000
SECONDS = 2.0  # for each timing


def loss(w, x):
    return np.sum(x) * (w @ w)


def median_seconds(call):
    call()
    times, end = [], time.perf_counter() + SECONDS
    while len(times) < 3 or (time.perf_counter() < end and len(times) < 200):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def measure(client, count, size):
    """The seconds of a step in one process, and on the cluster."""
    rng = np.random.default_rng(0)
    w, shards = rng.standard_normal(size), [(rng.random(8),) for _ in range(count)]
    compiled = gf.compile(loss, w, *shards[0])

    def alone():
        value, gradient = compiled.value_and_grad(w, *shards[0])
        for shard in shards[1:]:
            term, slope = compiled.value_and_grad(w, *shard)
            value += term
            gradient += slope
        return value, gradient

    with sharded_value_and_grad(loss, shards, client) as sharded:
        np.testing.assert_allclose(sharded(w)[1], alone()[1], rtol=1e-10)
        return median_seconds(alone), median_seconds(lambda: sharded(w))


def report(client):
    workers = len(client.nthreads())
    print(f"{workers} workers, float64 parameters, median times\n")
    print(f"| Shards | Parameters | One process | Sharded | Overhead | {workers} workers pay from |")
    print("|--:|--:|--:|--:|--:|--:|")
    for count in SHARDS:
        for size in PARAMETERS:
            alone, sharded = measure(client, count, size)
            busy = min(workers, count)
            overhead = sharded - alone / busy
            cells = [f"{1e3 * seconds:.2f} ms" for seconds in (alone, sharded, overhead)]
            pays = f"{1e3 * overhead * busy / (busy - 1):.0f} ms" if busy > 1 else "never"
            print(f"| {count} | {size:,} | {' | '.join(cells)} | {pays} |", flush=True)
    print("\nThe last column is the time of a step in one process, above which the sharded step is quicker.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scheduler", help="the address of your own cluster; by default, two local processes")
    address = parser.parse_args().scheduler
    if address:
        with Client(address) as client:
            report(client)
        return
    local = LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)
    with local, Client(local) as client:
        report(client)


if __name__ == "__main__":
    main()
