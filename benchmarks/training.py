"""Time one Adam step of the demo's MLP (loss, gradient and update), with one process for each system.

    python training.py --systems gradfuse-native,torch-fused,jax-jit

Needs scikit-learn, and the peers: pip install jax torch. Each system starts from the same parameters, is handed the
same batches as its own kind of array, and must reach the parameters of gradfuse's eager tape after the first epoch.
A figure is the best of several means over whole epochs, in interleaved rounds of fresh processes.
"""

import argparse
import functools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from compare import CACHE_VARIABLES, seconds_per_call

import gradfuse as gf

sys.path.append(str(Path(__file__).resolve().parents[1] / "examples"))
import digits  # noqa: E402

TOLERANCE = 1e-3  # of the distance that the parameters have moved

# A system takes (params, batches), and returns a function that trains for one more epoch and gives the parameters.


def gradfuse_system(params, batches, backend):
    state = digits.ADAM.init(params)
    step = gf.compile(digits.step, params, state, *batches[0], argnums=None, backend=backend)

    def epoch():
        nonlocal params, state
        for x, labels in batches:
            params, state, _ = step(params, state, x, labels)
        return params

    return epoch


def torch_system(params, batches, compiled=False, **adam):
    import torch
    from torch.nn.functional import cross_entropy, linear

    params = {name: torch.tensor(array, requires_grad=True) for name, array in params.items()}
    batches = [(torch.tensor(x), torch.tensor(labels)) for x, labels in batches]
    opt = torch.optim.Adam(params.values(), digits.RATE, **adam)

    def loss(x, labels):
        hidden = torch.tanh(linear(x, params["w1"], params["b1"]))
        return cross_entropy(linear(hidden, params["w2"], params["b2"]), labels)

    loss, update = (torch.compile(loss), torch.compile(opt.step)) if compiled else (loss, opt.step)

    def epoch():
        for x, labels in batches:
            opt.zero_grad()
            loss(x, labels).backward()
            update()
        return {name: tensor.detach().numpy() for name, tensor in params.items()}

    return epoch


def jax_system(params, batches, donate=False):
    import jax
    import jax.numpy as jnp

    def loss(params, x, labels):
        hidden = jnp.tanh(x @ params["w1"].T + params["b1"])
        log_p = jax.nn.log_softmax(hidden @ params["w2"].T + params["b2"])
        return -jnp.take_along_axis(log_p, labels[:, None], 1).mean()

    @functools.partial(jax.jit, donate_argnums=(0, 1) if donate else ())
    def step(params, state, x, labels):
        value, grads = jax.value_and_grad(loss)(params, x, labels)
        count, means, squares = state
        count += 1
        means = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, means, grads)
        squares = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, squares, grads)

        def moved(p, m, v):
            return p - digits.RATE / (1 - 0.9**count) * m / (jnp.sqrt(v / (1 - 0.999**count)) + 1e-8)

        return jax.tree.map(moved, params, means, squares), (count, means, squares), value

    params, batches = jax.tree.map(jnp.array, (params, batches))
    state = jnp.int32(0), jax.tree.map(jnp.zeros_like, params), jax.tree.map(jnp.zeros_like, params)

    def epoch():
        nonlocal params, state
        for x, labels in batches:
            params, state, _ = step(params, state, x, labels)
        return jax.block_until_ready(params)

    return epoch


SYSTEMS = {
    "gradfuse-native": functools.partial(gradfuse_system, backend="native"),
    "gradfuse-numpy": functools.partial(gradfuse_system, backend="numpy"),
    "torch-fused": functools.partial(torch_system, fused=True),
    "torch-foreach": functools.partial(torch_system, foreach=True),
    "torch-compile": functools.partial(torch_system, compiled=True),
    "jax-jit": jax_system,
    "jax-jit-donate": functools.partial(jax_system, donate=True),
}


def disagreement(start, batches, found):
    """How far `found` is from where an epoch on the eager tape leads, relative to the length of that move."""
    params, state = start, digits.ADAM.init(start)
    for batch in batches:
        _, grads = gf.eager.value_and_grad(digits.loss)(params, *batch)
        params, state = digits.ADAM.update(params, grads, state)
    norm = np.linalg.norm
    return float(np.max([norm(np.array(found[k]) - params[k]) / norm(params[k] - start[k]) for k in params]))


def measure(system, seconds):
    images, labels = digits.data()
    starts = range(0, len(images) - digits.BATCH + 1, digits.BATCH)
    batches = [(images[i : i + digits.BATCH], labels[i : i + digits.BATCH]) for i in starts]
    params = digits.initial(np.random.default_rng(0))
    start = time.perf_counter()
    epoch = SYSTEMS[system](params, batches)
    trained = epoch()
    first = time.perf_counter() - start
    if not (difference := disagreement(params, batches, trained)) < TOLERANCE:
        return {"error": f"wrong parameters, relative error {difference:.1e}"}
    return {"first": first, "difference": difference, "step": seconds_per_call(epoch, seconds) / len(batches)}


def in_fresh_process(system, cache, options):
    command = [sys.executable, __file__, "--one", system, "--seconds", str(options.seconds)]
    env = os.environ | dict.fromkeys(CACHE_VARIABLES, cache)
    try:
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=options.timeout)
    except subprocess.TimeoutExpired:
        return {"error": f"over {options.timeout:g} s"}
    if done.returncode:
        return {"error": (done.stderr.strip().splitlines() or [f"exit {done.returncode}"])[-1][:100]}
    return json.loads(done.stdout.splitlines()[-1])


def race(systems, options):
    with tempfile.TemporaryDirectory() as cache:
        results = {system: in_fresh_process(system, cache, options) for system in systems}
        for system in [system for system in systems if "step" in results[system]] * (options.rounds - 1):
            again = in_fresh_process(system, cache, options)
            results[system]["step"] = min(results[system]["step"], again.get("step", float("inf")))
    return results


def report(results):
    times = {system: result["step"] for system, result in results.items() if "step" in result}
    base = next(iter(times), None)
    for system, result in results.items():
        figure = result.get("error") or (
            f"{1e6 * result['step']:8.1f} us   {result['step'] / times[base]:6.2f}x the time of {base}   "
            f"import, compile and first epoch {result['first']:5.1f} s   parameters within {result['difference']:.0e}"
        )
        print(f"{system:17}{figure}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--systems", default=",".join(SYSTEMS), help="ratios are to the first; default: %(default)s")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=1.5, help="rough time spent timing one figure")
    parser.add_argument("--timeout", type=float, default=240)
    parser.add_argument("--one", help=argparse.SUPPRESS)
    options = parser.parse_args()
    systems = options.systems.split(",")
    if unknown := set(systems) - set(SYSTEMS):
        parser.error(f"no system is called {' or '.join(sorted(unknown))}; choose from {', '.join(SYSTEMS)}")
    if options.one:
        print(json.dumps(measure(options.one, options.seconds)))
    else:
        report(race(systems, options))


if __name__ == "__main__":
    main()
