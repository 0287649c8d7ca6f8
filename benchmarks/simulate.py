"""Time a file of models as an optimiser calls them: each call is at another point.

    python benchmarks/simulate.py benchmarks/loops.py [--systems native,numba] [--models garch,orbit] [--json out.json]

`native` and `numpy` are gradfuse's back ends on the model as it stands, and `jax` is its form in JAX; these
give the value and the gradient, which are held against the plain function and its differences at two points.
`plain` and `numba` give the value alone. "ready" is a cold compile and a first call at each of eight points.
Peers: pip install jax diffrax optimistix numba.
"""

import argparse
import importlib
import inspect
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np


def prepare(system, build):
    """A function of the point, and the length of its generated Python."""
    fn, (start, *data) = build()
    if system == "plain":
        return lambda p: fn(p, *data), None
    if system == "numba":
        compiled = build(importlib.import_module("numba").njit)[0]
        return lambda p: compiled(p, *data), None
    if system == "jax":
        jax = sys.modules["jax"]
        if "np" in inspect.signature(build).parameters:
            fn = build(jax.numpy, importlib.import_module("jax.scipy"))[0]
        else:
            fn = getattr(importlib.import_module(f"{build.__module__}_in_jax"), build.__name__)
        both, data = jax.jit(jax.value_and_grad(fn)), jax.device_put(data)
        return lambda p: jax.block_until_ready(both(p, *data)), None
    f = importlib.import_module("gradfuse").compile(fn, start, *data, backend=system)
    return lambda p: f.value_and_grad(p, *data), f.source.count("\n")


def warm_up(system):
    """Pay for imports, and for what a system builds once on a machine."""
    if system == "jax":
        importlib.import_module("loops_in_jax").robust_fit(np.ones(3), np.ones(2), np.ones(2))
    elif system == "numba":
        importlib.import_module("numba").njit(lambda x: x + 1)(1.0)
    elif system != "plain":
        importlib.import_module("gradfuse").compile(np.sum, np.ones(3), backend=system).grad(np.ones(3))


def fault(fn, point, data, value, gradient):
    if not np.isclose(value, fn(point, *data), rtol=1e-5, atol=0):
        return "wrong value"
    direction = np.random.default_rng(1).standard_normal(point.shape) * np.abs(point)
    terms = np.asarray(gradient) * direction
    for h in (1e-5, 1e-7, 1e-3):  # a small step avoids kinks, and a large one a solver's noise
        expected = (fn(point + h * direction, *data) - fn(point - h * direction, *data)) / (2 * h)
        if abs(terms.sum() - expected) <= 1e-4 * np.linalg.norm(terms):
            return None
    return "wrong gradient"


def measure(system, build):
    fn, (start, *data) = build()
    rng = np.random.default_rng(0)
    points = [start * (1 + 0.01 * rng.uniform(-1, 1, start.shape)) for _ in range(8)]
    warm_up(system)
    began = time.perf_counter()
    call, lines = prepare(system, build)
    results = [call(point) for point in points[: 1 if system == "plain" else None]]
    ready = time.perf_counter() - began
    if system not in ("plain", "numba"):
        for point, result in zip(points[-2:], results[-2:]):
            if error := fault(fn, point, data, *result):
                return {"error": error}
    times, began = [], time.perf_counter()
    while len(times) < 2 or time.perf_counter() - began < 1:
        point, before = points[len(times) % 8], time.perf_counter()
        call(point)
        times.append(time.perf_counter() - before)
    return {"ready": ready, "call": statistics.median(times), "lines": lines}


def in_fresh_process(system, model, options):
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, __file__, options.file, "--one", system, model]
        env = os.environ | {"GRADFUSE_CACHE_DIR": cache}
        try:
            done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=options.timeout)
        except subprocess.TimeoutExpired:
            return {"error": f"over {options.timeout:g} s"}
    if done.returncode:
        errors = [line for line in done.stderr.splitlines() if "Error" in line and not line.startswith(" ")]
        return {"error": (errors or [f"exit {done.returncode}"])[-1][:160]}
    return json.loads(done.stdout.splitlines()[-1])


def summarise(results, systems):
    for ours in (s for s in ("native", "numpy") if s in systems):
        right = [row for row in results.values() if "call" in row[ours]]
        words = [f"{ours}: {len(right)} of {len(results)} right"]
        if right:
            ready = [row[ours]["ready"] for row in right]
            words.append(f"ready in {statistics.median(ready):.1f} s (longest {max(ready):.1f})")
        for peer in ("jax", "numba", "plain"):
            if ratios := [row[peer]["call"] / row[ours]["call"] for row in right if "call" in row.get(peer, ())]:
                words.append(f"{statistics.geometric_mean(ratios):.2f}x {peer}'s speed (worst {min(ratios):.2f}x)")
        print("; ".join(words))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file")
    parser.add_argument("--systems", default="native,numpy,jax,numba,plain")
    parser.add_argument("--models", help="default: all in the file")
    parser.add_argument("--timeout", type=float, default=120)
    parser.add_argument("--json")
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    sys.path.append(str(Path(options.file).resolve().parent))
    models = importlib.import_module(Path(options.file).stem).MODELS
    if options.one:
        print(json.dumps(measure(options.one[0], models[options.one[1]])))
        return
    systems, results = options.systems.split(","), {}
    for model in options.models.split(",") if options.models else models:
        results[model] = {}
        for system in systems:
            if system == "numba" and "jit" not in inspect.signature(models[model]).parameters:
                continue
            r = results[model][system] = in_fresh_process(system, model, options)
            figure = r.get("error") or f"{r['call'] * 1e6:12,.0f} us   ready in {r['ready']:6.2f} s"
            print(f"{model:18}{system:8}{figure}" + (f"   {r['lines']} lines" if r.get("lines") else ""), flush=True)
    summarise(results, systems)
    if options.json:
        Path(options.json).write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
