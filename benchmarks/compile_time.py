"""The time to compile a long function that cannot be rolled, against the time that JAX takes to trace its gradient.

    python benchmarks/compile_time.py [--steps 3000] [--rounds 5]

Each step is one of eight lines of elementwise code, in a random order. `lines` has them written out one after
another, and `loop` picks each from a list. Every time is taken in a new process, and is the least of the rounds.
"""

import argparse
import random
import runpy
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

STEPS = [
    "np.sin(x) * {c} + x",
    "np.tanh(x + {c})",
    "x * x * {c} - x",
    "np.exp(-x * x) + {c}",
    "x / (1.0 + {c} * x * x)",
    "np.cos(x - {c}) * x",
    "np.log1p(x * x) - {c}",
    "np.sqrt(x * x + {c})",
]


def source(form, steps):
    rng = random.Random(0)
    plan = [(rng.randrange(len(STEPS)), round(rng.uniform(0.1, 0.9), 6)) for _ in range(steps)]
    if form == "lines":
        body = [f"x = {STEPS[kind].format(c=c)}" for kind, c in plan]
        head = ""
    else:
        body = ["for kind, c in PLAN:", "    x = STEPS[kind](x, c)"]
        head = "".join(["STEPS = [\n", *(f"    lambda x, c: {step.format(c='c')},\n" for step in STEPS), "]\n"])
        head += f"PLAN = {plan}\n"
    return head + "def f(x):\n" + "".join(f"    {line}\n" for line in [*body, "return np.sum(x)"])


def seconds(system, path):
    x = np.linspace(0.1, 0.9, 16)
    if system == "jax":
        import jax

        jax.config.update("jax_enable_x64", True)
        jax.make_jaxpr(jax.value_and_grad(lambda x: jax.numpy.sum(x * x)))(x)
        f = runpy.run_path(path, {"np": jax.numpy})["f"]
        start = time.perf_counter()
        jax.make_jaxpr(jax.value_and_grad(f))(x)
    else:
        import gradfuse as gf

        gf.compile(lambda x: np.sum(x * x), x).grad(x)
        f = runpy.run_path(path, {"np": np})["f"]
        start = time.perf_counter()
        gf.compile(f, x).grad(x)
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        print(seconds(*options.one))
        return
    for form in "lines", "loop":
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "model.py")
            path.write_text(source(form, options.steps))
            times = {"gradfuse": [], "jax": []}
            for system in [*times] * options.rounds:
                command = [sys.executable, __file__, "--one", system, path]
                times[system].append(float(subprocess.run(command, capture_output=True, check=True).stdout))
        ours, theirs = map(min, times.values())
        print(f"{form:6} gradfuse {ours:.2f} s   jax.make_jaxpr {theirs:.2f} s   ratio {ours / theirs:.2f}")


if __name__ == "__main__":
    main()
