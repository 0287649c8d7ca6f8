from scipy import spatial
from scipy.spatial import distance
from scipy.spatial.distance import cdist, pdist, squareform

from op_table import Case, definite, positive, real

WEIGHTED = ["euclidean", "sqeuclidean", "cityblock", "chebyshev", "cosine", "correlation", "braycurtis", "canberra"]

CASES = [
    Case("cdist", lambda a, b: [cdist(a, b, name) for name in [*WEIGHTED, "seuclidean"]], real(4, 3), real(5, 3)),
    Case("weights", lambda a, b, w: [cdist(a, b, m, w=w) for m in WEIGHTED], real(4, 3), real(2, 3), positive(3)),
    Case(
        "parameters",
        lambda a, b, w, s, p: (
            cdist(a, b, "minkowski", p=3, w=w),
            cdist(a, b, "minkowski", p=p),
            cdist(a, b, "seuclidean", V=w),
            cdist(a, b, "mahalanobis", VI=s),
            spatial.distance_matrix(a, b),
            spatial.distance_matrix(a, b, 1),
            spatial.minkowski_distance(a, b[0], 3),
        ),
        real(4, 3),
        real(2, 3),
        positive(3),
        definite(3, 3),
        positive(),
    ),
    Case(
        "condensed",
        lambda a: (
            squareform(pdist(a)),
            pdist(a, "cosine"),
            pdist(a, "minkowski", p=0.5),
            pdist(a, "seuclidean"),
            squareform(cdist(a, a)),
            squareform(a[:3], checks=False),
        ),
        real(5, 3),
    ),
    Case(
        "vectors",
        lambda u, v, w, s: (
            [getattr(distance, name)(u, v, *weights) for name in WEIGHTED for weights in ([], [w])],
            u * distance.euclidean(u, v),
            distance.minkowski(u, v, 3),
            distance.seuclidean(u, v, w),
            distance.mahalanobis(u, v, s),
        ),
        real(4),
        real(4),
        positive(4),
        definite(4, 4),
    ),
]
