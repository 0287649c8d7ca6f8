"""The time of a cold native compile and a first call, for large functions.

    python benchmarks/build_time.py [--operations 100000] [training] [vectors] [scalars]

`training` is one Adam step of the 12-block transformer of models.py. The others are random lines of elementwise code
that cannot be rolled, on 16 numbers and on one, with that many operations before the gradient's. Each runs with an
empty cache, after a small function has paid for the imports and the runtime.
"""

import argparse
import os
import runpy
import tempfile
import time
from pathlib import Path

import models
import numpy as np
from compile_time import source

import gradfuse as gf

OPERATIONS_IN_A_LINE = 3.125


def training(options, folder):
    layer, params, x = models.transformer()
    adam, both = gf.optim.adam(1e-3), gf.value_and_grad(models.loss_of(layer))

    def step(params, state, x):
        value, gradient = both(params, x)
        return *adam.update(params, gradient, state), value

    args = params, adam.init(params), x
    return lambda: gf.compile(step, *args, argnums=None, backend="native"), args


def unrolled(x, options, folder):
    path = folder / "model.py"
    path.write_text(source("loop", round(options.operations / OPERATIONS_IN_A_LINE)))
    fn = runpy.run_path(path, {"np": np})["f"]
    return lambda: gf.compile(fn, x, backend="native"), (x,)


CASES = {
    "training": training,
    "vectors": lambda *given: unrolled(np.linspace(0.1, 0.9, 16), *given),
    "scalars": lambda *given: unrolled(np.float64(0.5), *given),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", default=CASES)
    parser.add_argument("--operations", type=int, default=100_000)
    options = parser.parse_args()
    for name in options.cases:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["GRADFUSE_CACHE_DIR"] = folder
            gf.compile(np.sum, np.ones(3), backend="native")
            build, args = CASES[name](options, Path(folder))
            start, children = time.perf_counter(), os.times().children_user
            f = build()
            (f if name == "training" else f.grad)(*args)
            seconds, compiler = time.perf_counter() - start, os.times().children_user - children
        assert not f.stats.numpy_calls, f.stats.numpy_calls
        print(f"{name:9}{seconds:6.1f} s   {len(f.graph):,} nodes   C compiler {compiler:.1f} s of processor time")


if __name__ == "__main__":
    main()
