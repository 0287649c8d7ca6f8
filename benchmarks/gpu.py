"""Value and gradient of three networks on a GPU: the PyTorch back end beside torch.compile and jax.jit.

    python benchmarks/gpu.py [--device cuda] [--workloads mlp_large,convnet] [--graphs]

It needs builds of PyTorch and JAX that can use the device. Every system computes in float32, and its gradient is first
held against central differences. --graphs also replays each of PyTorch's forms as a CUDA graph.
"""

import argparse
import functools
import os

import torch
from compare import gradient_error, seconds_per_call
from systems import gradfuse_torch, jax_jit, pytorch, tree_map
from workloads import WORKLOADS

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch needs room too
os.environ.setdefault("JAX_DEFAULT_MATMUL_PRECISION", "highest")  # as PyTorch's products are


def as_graph(call):
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            call()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        result = call()
    return lambda: graph.replay() or result


def waited(call, device):
    def run():
        result = call()
        if device != "cpu":
            torch.accelerator.synchronize()
        return result

    return run


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--workloads", default="mlp_large,convnet,transformer")
    parser.add_argument("--graphs", action="store_true")
    options = parser.parse_args()
    device = options.device
    os.environ["JAX_PLATFORMS"] = device.partition(":")[0]
    systems = {
        "gradfuse": functools.partial(gradfuse_torch, device=device),
        "gradfuse, torch.compile": functools.partial(gradfuse_torch, compiled=True, device=device),
        "torch.compile": functools.partial(pytorch, compiled=True, device=device),
    }
    if options.graphs:
        systems |= {f"{name}, graph": lambda build, make=make: as_graph(make(build)) for name, make in systems.items()}
    for workload in options.workloads.split(","):
        times = {}
        for name, make in (systems | {"jax.jit": jax_jit}).items():
            call = waited(make(WORKLOADS[workload]), device)
            gradient = tree_map(lambda g: g.cpu() if torch.is_tensor(g) else g, call()[1])
            assert gradient_error(WORKLOADS[workload], gradient) < 2e-3, f"{name} is wrong on {workload}"
            times[name] = seconds_per_call(call, 1.0)
            print(f"{workload:14}{name:32}{times[name] * 1e6:12,.1f} us", flush=True)
        ours, peers = (min(t for name, t in times.items() if ("gradfuse" in name) == own) for own in (True, False))
        print(f"{workload:14}{'against the faster peer':32}{peers / ours:12.2f}x\n")


if __name__ == "__main__":
    main()
