"""What each threshold of compiler/tuning.py is worth: the workloads' times with it halved, and with it doubled.

    python benchmarks/thresholds.py [NAME ...]

Only the workloads whose generated code changes are timed, in turn with their usual form. Each figure is the time
over the usual time, for the workload that moves most. All of it takes about an hour.
"""

import math
import sys
import timeit
from unittest import mock

import more_workloads
import workloads

import gradfuse as gf
from gradfuse.compiler import tuning
from gradfuse.runtime.variant import Variant

BUDGETS = {"diffusion": "2MiB", "lstm": "1MiB", "mlp_large": "5MiB"}
CASES = {name: (*build(), None) for name, build in (workloads.WORKLOADS | more_workloads.WORKLOADS).items()}
CASES |= {f"{name} in {budget}": (*CASES[name][:2], budget) for name, budget in BUDGETS.items()}
ROUNDS, ROUND_SECONDS = 7, 0.02


def compiled(backend):
    """C is built only if it is called."""
    found = {}
    with mock.patch.object(Variant, "_build"):
        for name, (fn, args, budget) in CASES.items():
            try:
                found[name] = gf.compile(fn, *args, backend=backend, memory_budget=budget)
            except gf.GradfuseError:
                print(f"    {name} is refused")
    return found


def code(f):
    return f.c_source or f._first._text.source


def ratio(new, usual, args):
    timers = [timeit.Timer(lambda f=f: f.value_and_grad(*args)) for f in (new, usual)]
    calls = max(1, int(ROUND_SECONDS / [timer.timeit(1) for timer in 2 * timers][-1]))
    ours, theirs = zip(*([timer.timeit(calls) for timer in timers] for _ in range(ROUNDS)))
    return min(ours) / min(theirs)


def main():
    usual = {backend: compiled(backend) for backend in ("numpy", "native")}
    for name in sys.argv[1:] or [name for name in vars(tuning) if name.isupper()]:
        backend, value, words = "native" if name.startswith("C_") else "numpy", getattr(tuning, name), []
        for label, factor in ("halved", 0.5), ("doubled", 2):
            with mock.patch.object(tuning, name, type(value)(value * factor)):
                changed = {key: f for key, f in compiled(backend).items() if code(f) != code(usual[backend][key])}
            ratios = {key: ratio(f, usual[backend][key], CASES[key][1]) for key, f in changed.items()}
            most = max(ratios, key=lambda key: abs(math.log(ratios[key])), default=None)
            words.append(f"{label}, " + (f"{most} {ratios[most]:.2f}x" if most else "the same code"))
        print(f"{name}: {'; '.join(words)}", flush=True)


if __name__ == "__main__":
    main()
