"""The time of value and gradient as a wheel and as exported C, beside the native back end's.

    python benchmarks/exports.py [workload ...]

The C is built with `-O3 -march=native`, has one thread, and is called from a loop in C. A time is the least of
alternating rounds.
"""

import ctypes
import importlib
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path

import numpy as np
from workloads import WORKLOADS

import gradfuse as gf
from gradfuse.compiler.tracing import trees

NAMES = "rosenbrock", "logistic", "mlp_small", "gmm", "diffusion"
ROUNDS, SECONDS = 15, 0.03


def wheel_of(f, name, folder):
    wheel = f.export_wheel(folder, name)
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", folder / "site", wheel], check=True
    )
    sys.path.append(str(folder / "site"))
    return importlib.import_module(name)


def c_loop(f, name, folder, args):
    """A function that calls the exported C so many times, and the arrays that it fills."""
    given = [np.array(x, order="C") for x in trees.flatten(args)[0]]
    results = [np.zeros_like(x, order="C") for x in trees.flatten(f.value_and_grad(*args))[0]]
    words = [f"a[{i}]" if x.ndim or i >= len(given) else repr(x.item()) for i, x in enumerate(given + results)]
    (folder / "loop.c").write_text(f"""
        #include <stdlib.h>
        #include "{name}.h"
        void loop(void **a, int count) {{
            size_t bytes = {name}_workspace_bytes();
            static void *workspace;
            if (!workspace) workspace = malloc(bytes);
            while (count--) if ({name}_value_and_grad({", ".join(words)}, workspace, bytes)) abort();
        }}""")
    sources = f.export_c(folder, name), folder / "loop.c"
    subprocess.run(
        ["cc", "-O3", "-march=native", "-shared", "-fPIC", *sources, "-lm", "-o", folder / "loop.so"], check=True
    )
    library, arrays = ctypes.CDLL(str(folder / "loop.so")), given + results
    return lambda count: library.loop((ctypes.c_void_p * len(arrays))(*(x.ctypes.data for x in arrays)), count), results


def microseconds(name, folder):
    fn, args = WORKLOADS[name]()
    f = gf.compile(fn, *args, backend="native")
    wheel, (loop, results) = wheel_of(f, name, folder), c_loop(f, name, folder, args)
    loop(1)
    for found in results, trees.flatten(wheel.value_and_grad(*args))[0]:
        for x, wanted in zip(found, trees.flatten(f.value_and_grad(*args))[0], strict=True):
            np.testing.assert_allclose(x, wanted, atol=1e-4 * np.abs(wanted).max())
    count = 1 + int(SECONDS / timeit.timeit(lambda: f.value_and_grad(*args), number=1))
    timers = [
        lambda: timeit.timeit(lambda: f.value_and_grad(*args), number=count),
        lambda: timeit.timeit(lambda: wheel.value_and_grad(*args), number=count),
        lambda: timeit.timeit(lambda: loop(count), number=1),
    ]
    return np.min([[timer() for timer in timers] for _ in range(ROUNDS)], axis=0) / count * 1e6


def main():
    print(f"{'microseconds':14}{'native':>10}{'wheel':>10}{'C':>10}")
    for name in sys.argv[1:] or NAMES:
        with tempfile.TemporaryDirectory() as folder:
            print(f"{name:14}" + "".join(f"{time:10.2f}" for time in microseconds(name, Path(folder))), flush=True)


if __name__ == "__main__":
    main()
