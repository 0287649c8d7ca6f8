"""Each workload at its own size and at ten times that, on the native back end.

python benchmarks/scaling.py
"""

import inspect
import statistics

import workloads
from compare import seconds_per_call

import gradfuse as gf

# For each workload: the sizes to change in its source, and by how much its arithmetic and its data then grow.
LARGER = {
    "rosenbrock": ({"(10)": "(100)"}, 10, 10),
    "logistic": ({"2000": "20000"}, 10, 10),
    "hierarchical": ({"919": "9190", "(85,": "(850,", "(89,": "(854,"}, 10, 10),
    "mlp_small": ({"xp, 32,": "xp, 320,"}, 10, 10),
    "mlp_large": ({"xp, 256,": "xp, 2560,"}, 10, 10),
    "transformer": ({"= 4, 128": "= 40, 128"}, 10, 10),
    "lstm": ({"normal(50,": "normal(500,"}, 10, 10),
    "convnet": ({"((32, 13": "((320, 13", "(32, 28": "(320, 28", "(6, 32,": "(6, 320,"}, 10, 10),
    "curve_fit": ({"1_000_000": "10_000_000"}, 10, 10),
    "gmm": ({"5000": "50000"}, 10, 10),
    "lennard_jones": ({"(8.0)": "(17.0)", "512": "4913"}, 92, 92),
    "diffusion": ({"full(100,": "full(1000,"}, 10, 10),
    "ode": ({"(200, 2)": "(2000, 2)"}, 10, 10),
    "gaussian_process": ({"300": "3000"}, 1000, 100),
}


def enlarged(build, changes):
    source = inspect.getsource(build)
    for old, new in changes.items():
        assert old in source, f"{build.__name__} has no {old}"
        source = source.replace(old, new)
    names = dict(vars(workloads))
    exec(source, names)
    return names[build.__name__]


def compiled(build):
    """A call, and the bytes that it holds beyond its arguments and results."""
    fn, args = build()
    f = gf.compile(fn, *args, backend="native")
    assert not f.stats.numpy_calls
    return lambda: f.value_and_grad(*args), f.stats.peak_bytes


def main():
    print("| Workload | Arithmetic | Time | Data | Memory |\n|---|--:|--:|--:|--:|")
    for name, (changes, work, data) in LARGER.items():
        build = workloads.WORKLOADS[name]
        (small, memory), (large, more_memory) = compiled(build), compiled(enlarged(build, changes))
        # In turn, since the machine's speed drifts.
        rounds = [seconds_per_call(large, 0.1) / seconds_per_call(small, 0.1) for _ in range(5)]
        time = statistics.median(rounds)
        print(f"| {name} | {work}x | {time:.1f}x | {data}x | {more_memory / memory:.1f}x |", flush=True)


if __name__ == "__main__":
    main()
