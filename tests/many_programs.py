"""Run many seeded random programs against plain NumPy, and count those that agree, are refused, or are wrong.

Values are held against the plain function. Gradients are held against the eager tape, and that against central
differences where the program is smooth. To spare the C compiler, the native back end takes programs in batches.
"""

import argparse
import collections
import os
import sys
import tempfile
import time

import numpy as np
from native_helpers import numpy_forms
from random_checks import ARGNUMS, REFUSED, Comparison, check_following, settings
from random_programs import generate

import gradfuse as gf

ROUND = 200  # programs between two lines of progress
BATCH = 25


def verdict(seed, backend, error):
    if error is None:
        return "agreed"
    word = "refused" if isinstance(error, gf.GradfuseError) else "wrong"
    if word == "wrong" or not REFUSED.search(str(error)):
        print(f"seed {seed}, {backend}: {word}: {type(error).__name__}: {' '.join(str(error).split())[:300]}")
    return word


def error_of(check, *args):
    try:
        check(*args)
    except Exception as error:
        return error
    return None


def compiled_together(comparisons):
    """Each program's `value_and_grad`, from one native function; and whether C gave that call up to NumPy."""
    functions = [comparison.fn for comparison in comparisons]

    def together(differentiated, others):
        results = [fn(*first, *rest) for fn, first, rest in zip(functions, differentiated, others)]
        return sum([np.float64(loss) for loss, _ in results]), results

    args = [tuple(c.args[: len(ARGNUMS)]) for c in comparisons], [c.args[len(ARGNUMS) :] for c in comparisons]
    f = gf.compile(together, *args, has_aux=True, backend="native")
    with numpy_forms() as called:
        (_, results), gradients = f.value_and_grad(*args)
    return list(zip(results, gradients)), bool(called)


def run_native(batch, tally):
    """A batch that fails as a whole, or that does not run in C, is halved."""
    try:
        results, left = compiled_together(list(batch.values()))
    except Exception as error:
        results, left = error, True
    if left and len(batch) > 1:
        for half in list(batch)[::2], list(batch)[1::2]:
            run_native({seed: batch[seed] for seed in half}, tally)
        return
    for i, (seed, comparison) in enumerate(batch.items()):
        error = results if isinstance(results, Exception) else error_of(comparison.check_call, results[i], "native")
        tally[verdict(seed, "native", error)] += 1
        tally["of them left to NumPy by C"] += left and error is None


def run_round(seeds, tallies):
    groups = collections.defaultdict(dict)
    for seed in seeds:
        program = generate(seed)
        with settings(program.small_thresholds):
            try:
                comparison = Comparison(program)
                comparison.check_differences()
            except Exception as error:  # both back ends start from this trace
                word = verdict(seed, "tracing", error)
                for tally in tallies.values():
                    tally[word] += 1
                continue
            if "numpy" in tallies:
                tallies["numpy"][verdict(seed, "numpy", error_of(check_following, comparison))] += 1
        # One inf or NaN sends the whole batch through `forward` and `backward`.
        finite = all(np.isfinite(array).all() for array in (comparison.loss, *comparison.gradients))
        groups[program.small_thresholds, finite][seed] = comparison
    for (small_thresholds, _), group in groups.items() if "native" in tallies else ():
        count = -(-len(group) // BATCH)
        for start in range(count):
            with settings(small_thresholds):
                run_native(dict(list(group.items())[start::count]), tallies["native"])


def run(seeds, backends):
    tallies, start = {backend: collections.Counter(agreed=0, refused=0, wrong=0) for backend in backends}, time.time()
    for first in range(0, len(seeds), ROUND):
        run_round(part := seeds[first : first + ROUND], tallies)
        counts = (f"{name}: {', '.join(f'{n} {word}' for word, n in tally.items())}" for name, tally in tallies.items())
        print(f"seeds {seeds[0]} to {part[-1]}, {time.time() - start:.0f} s; {'; '.join(counts)}", flush=True)
    return tallies


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--backend", choices=["numpy", "native", "both"], default="both")
    parser.add_argument("--show", action="store_true", help="print the programs, and run none")
    options = parser.parse_args()
    seeds = range(options.first, options.first + options.count)
    if options.show:
        print(*map(generate, seeds), sep="\n")
        return 0
    with tempfile.TemporaryDirectory() as cache:
        os.environ.setdefault("GRADFUSE_CACHE_DIR", cache)
        tallies = run(seeds, ["numpy", "native"] if options.backend == "both" else [options.backend])
    return int(any(tally["wrong"] for tally in tallies.values()))


if __name__ == "__main__":
    sys.exit(main())
