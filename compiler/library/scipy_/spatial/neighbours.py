"""`KDTree`. SciPy's tree finds the neighbours in each call, and their distances are then computed from the points."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import spatial

from gradfuse.compiler.errors import unhandled
from gradfuse.compiler.ir import Array
from gradfuse.compiler.library.foreign import searched
from gradfuse.compiler.library.scipy_._stand_in import StandIn
from gradfuse.compiler.tracing import table
from gradfuse.compiler.tracing.define import asarray, implements
from gradfuse.compiler.tracing.trace import current


@functools.lru_cache(maxsize=4)
def kd_tree(data: bytes, width: int, box: bytes) -> Any:
    """Most calls search the same points."""
    import scipy.spatial

    return scipy.spatial.KDTree(np.frombuffer(data).reshape(-1, width), boxsize=np.frombuffer(box) if box else None)


def nearest(data: Any, box: Any, x: Any, k: Any, eps: float, p: float, bound: Any) -> Any:
    return kd_tree(data.tobytes(), data.shape[1], box.tobytes()).query(x, k, eps, p, bound)[1]


def pairs_within(data: Any, box: Any, r: Any, p: float, eps: float) -> Any:
    return kd_tree(data.tobytes(), data.shape[1], box.tobytes()).query_pairs(r, p, eps, "ndarray")


@dataclass(frozen=True, eq=False)
class Tree(StandIn):
    data: Array
    box: Array  # empty, unless space is periodic

    _noun, _advice = "a KDTree", "Use query() or query_pairs(), or take distances with scipy.spatial.distance.cdist."
    n = property(lambda self: self.data.shape[0])
    m = property(lambda self: self.data.shape[1])

    def _is(self, cls: type) -> bool:
        return issubclass(spatial.KDTree, cls)

    def query(
        self, x: Any, k: Any = 1, eps: float = 0.0, p: float = 2.0, distance_upper_bound: Any = np.inf, workers: int = 1
    ) -> tuple[Array, Array]:
        x = asarray(x, float)
        found = searched(nearest, self.data, self.box, x, k, eps, p, distance_upper_bound)
        gaps = self.data[np.minimum(found, self.n - 1)] - (x[..., None, :] if found.ndim == x.ndim else x)
        gaps = gaps - self.box * np.rint(gaps / self.box) if self.box.size else gaps
        return np.where(found < self.n, np.linalg.norm(gaps, p, -1), np.inf)[()], found

    def query_pairs(self, r: Any, p: float = 2.0, eps: float = 0.0, output_type: str = "set") -> Any:
        found = searched(pairs_within, self.data, self.box, r, p, eps, varying=True)
        return found if output_type == "ndarray" else set(map(tuple, current().decide(found.node).tolist()))

    def query_ball_point(self, *args: object, **kwargs: object) -> None:
        raise unhandled("KDTree.query_ball_point", "traced values, as the lengths of its lists depend on them")


@implements(spatial.KDTree, spatial.cKDTree)
def tree(data: Array, leafsize: int = 10, *, boxsize: Any = None, **shape_of_the_tree: bool) -> Tree:
    box = np.zeros(0) if boxsize is None else np.broadcast_to(asarray(boxsize, float), data.shape[1:])
    return Tree(data.astype(float), asarray(box))


def _of_plain(name: str, plain: Any, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(tree(plain.data, boxsize=plain.boxsize), name)(*args, **kwargs)


for _cls in spatial.KDTree, spatial.cKDTree:
    for _name in "query", "query_pairs", "query_ball_point":
        table.register(getattr(_cls, _name), functools.partial(_of_plain, _name))
