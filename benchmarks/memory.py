"""Time against memory under a budget, beside hand-placed square-root checkpoints; and a very long loop.

    python benchmarks/memory.py --plot docs/memory.png

Memory is tracemalloc's peak over one call, less the results. Times are medians over interleaved rounds.
"""

import argparse
import math
import statistics
import time
import tracemalloc

import numpy as np
from models import MODELS, loss_of
from systems import leaves
from workloads import diffusion

import gradfuse as gf

FRACTIONS = 0.6, 0.4, 0.25, 0.15
MIB = 2**20


def measured_peak(f, *args):
    tracemalloc.start()
    try:
        result = f.value_and_grad(*args)
        return tracemalloc.get_traced_memory()[1] - sum(np.asarray(leaf).nbytes for leaf in leaves(result))
    finally:
        tracemalloc.stop()


def seconds(calls, rounds):
    times = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            start = time.perf_counter()
            call()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(found) for name, found in times.items()}


def compare(name, fn, args, versions, rounds):
    """Print a row for each version, and return its (MiB, ms)."""
    calls = {label: lambda f=f: f.value_and_grad(*args) for label, f in versions.items()}
    times = seconds(calls | {"forward": lambda: fn(*args)}, rounds)
    reference, points = leaves(versions["no budget"].grad(*args)), {}
    print(f"{name}: one plain forward pass takes {1e3 * times['forward']:.0f} ms")
    for label, f in versions.items():
        peak, extra = measured_peak(f, *args), (times[label] - times["no budget"]) / times["forward"]
        gap = max(np.abs(g - r).max() / np.abs(r).max() for g, r in zip(leaves(f.grad(*args)), reference))
        print(
            f"  {label:18} peak {peak / MIB:8.2f} MiB  stats {f.stats.peak_bytes / MIB:8.2f} MiB"
            f"  {1e3 * times[label]:6.0f} ms  {extra:+.2f} forward passes (estimate {f.stats.recompute_cost:.2f})"
            f"  gradient differs by {gap:.0e}"
        )
        points[label] = peak / MIB, 1e3 * times[label]
    return points


def deep_model(name, fractions, rounds):
    layer, *args = MODELS[name]()
    loss = loss_of(layer)
    versions = {"no budget": gf.compile(loss, *args)}
    full = measured_peak(versions["no budget"], *args)
    for fraction in fractions:
        try:
            versions[f"{int(fraction * full) / MIB:.2f} MiB, {fraction:.0%}"] = gf.compile(
                loss, *args, memory_budget=int(fraction * full)
            )
        except gf.GradfuseError as error:
            print(f"{name} at {fraction:.0%}: {error.cause}")
    versions["square root"] = gf.compile(loss_of(layer, round(math.sqrt(len(args[0]))), gf.checkpoint), *args)
    return compare(name, loss, args, versions, rounds)


def long_loop():
    fn, (log_k, u0, _, target) = diffusion()
    args = log_k, u0, np.full(10_000, 0.01), target
    start = time.perf_counter()
    budgeted = gf.compile(fn, *args, memory_budget="4MiB")
    print(f"10,000 steps compile in {time.perf_counter() - start:.1f} s, to {budgeted.source.count(chr(10))} lines")
    compare("diffusion", fn, args, {"no budget": gf.compile(fn, *args), "4 MiB": budgeted}, rounds=3)
    for steps in 100, 10**4, 10**6:
        start = time.perf_counter()
        gf.compile(lambda u, n=steps: gf.scan(lambda v, _: (v + 0.01 * np.sin(v), None), u, length=n)[0].sum(), u0)
        print(f"gf.scan of {steps:,} steps compiles in {1e3 * (time.perf_counter() - start):.0f} ms")


def plot(results, path):
    import matplotlib.pyplot as plt

    figure, panels = plt.subplots(1, len(results), figsize=(11, 3.2), layout="constrained")
    for panel, (name, points) in zip(panels, results.items()):
        by_hand = points.pop("square root")
        panel.plot(*zip(*points.values()), "o-", label="memory_budget")
        panel.plot(*by_hand, "s", label="square-root checkpoints, by hand")
        panel.set(
            title=name, xlabel="measured peak (MiB)", xlim=0, ylim=(0, 1.15 * max(ms for _, ms in points.values()))
        )
    panels[0].set_ylabel("value and gradient (ms)")
    panels[0].legend(loc="lower left")
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--plot", help="write the chart here; needs matplotlib")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    results = {name: deep_model(name, FRACTIONS if options.plot else [0.25], options.rounds) for name in MODELS}
    long_loop()
    if options.plot:
        plot(results, options.plot)


if __name__ == "__main__":
    main()
