"""One of two gloo processes, for backend_cases.py: `ranks.py store rank`."""

import os
import sys

import numpy as np
import pytest
import torch
from backend_cases import LABELS, PARAMS, X, assert_close, mlp, tensors, training
from torch import distributed

import gradfuse as gf
from gradfuse import optim

rank = int(sys.argv[2])
distributed.init_process_group("gloo", init_method=sys.argv[1], rank=rank, world_size=2)
options, mine = {"backend": "torch", "all_reduce": True}, (X[rank::2], LABELS[rank::2])

# The gradient is that of the whole batch, and a bucket starts before the last product.
f, whole = gf.compile(mlp, PARAMS, *mine, **options), gf.grad(mlp)(PARAMS, X, LABELS)
with torch.profiler.profile() as profile:
    assert_close(f.grad(PARAMS, *mine), whole)
names = [event.name for event in sorted(profile.events(), key=lambda event: event.time_range.start)]
assert "aten::mm" in names[names.index("c10d::allreduce_") :]
assert_close(f.backward(f.forward(PARAMS, *mine)[1], 1.0), whole)
assert_close(torch.compile(f.grad, fullgraph=True, backend="aot_eager")(*tensors((PARAMS, *mine))), whole)

# So it is where it is a constant of each rank's, and where the ranks take other paths.
assert_close(gf.grad(lambda w: w * (1.0 + rank), **options)(1.0), np.float64(1.5))
uneven = gf.grad(lambda p, n: p[0] * p[1] ** 2 if len(str(n)) > 1 else p[0] ** 2 * p[1], **options)
assert_close(uneven([2.0, 3.0], np.int64(10 * rank)), [np.float64(10.5), np.float64(8)])

# An overflow on one rank makes both skip the step.
opt = optim.loss_scaled(optim.sgd(0.1), 8.0)
step, state = training(mlp, opt), opt.init(PARAMS)
g = gf.compile(step, PARAMS, state, *mine, argnums=None, **options)
assert_close(g(PARAMS, state, *mine), step(PARAMS, state, X, LABELS))
params, state = g(PARAMS, state, mine[0] * np.float32(np.inf if rank else 1), mine[1])
assert_close(params, PARAMS, 0)
assert (state["skipped"], state["scale"]) == (1, 4)

distributed.barrier()
if rank:
    os._exit(7)
with pytest.raises(RuntimeError, match="[Cc]onnection"):
    f.grad(PARAMS, *mine)
print("the other rank's end was an error")
