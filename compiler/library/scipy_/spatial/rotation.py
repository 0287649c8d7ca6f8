"""`Rotation`, as unit quaternions with the scalar last. Like SciPy's, they are always float64."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import scipy
from scipy.spatial.transform import Rotation, Slerp

from gradfuse.compiler.errors import BadTypeError, ShapeError
from gradfuse.compiler.ir import Array
from gradfuse.compiler.library._require import require
from gradfuse.compiler.library.scipy_._stand_in import StandIn
from gradfuse.compiler.ops.basic import STOP_GRADIENT
from gradfuse.compiler.ops.elementwise import NORM_ROOT
from gradfuse.compiler.tracing import table
from gradfuse.compiler.tracing.define import as_axes, asarray, implements, is_traced
from gradfuse.compiler.tracing.python import hooks

_SMALL = 1e-6  # below this squared angle, three terms of a series are exact
_LOCKED = 1e-7  # how near the middle angle may come to its limits
_ORTHOGONALISES = np.lib.NumpyVersion(scipy.__version__) >= "1.15.0"


def _checked(value: object, *last: int) -> Array:
    hooks.note_arguments(value)
    x = asarray(value, np.float64)
    if x.shape[-len(last) :] != last:
        raise ShapeError(f"a rotation needs an array whose shape ends in {last} here, not {x.shape}")
    return x


def _squared(v: Array) -> Array:
    return np.sum(v * v, -1, keepdims=True)


def _unit(q: Array) -> Array:
    return q / np.sqrt(_squared(q))


def _compose(p: Array, q: Array) -> Array:
    u, a, v, b = p[..., :3], p[..., 3:], q[..., :3], q[..., 3:]
    return np.concatenate([a * v + b * u + np.cross(u, v), a * b - np.sum(u * v, -1, keepdims=True)], -1)


def _matrix(rows: list[list[Array]]) -> Array:
    return np.stack([np.stack(row, -1) for row in rows], -2)


class TracedRotation(StandIn):
    __slots__ = ("_quat",)
    _noun, _advice = "a Rotation", "Work with its as_matrix(), as_quat() or as_rotvec()."

    def __init__(self, quat: Array) -> None:
        self._quat = quat

    def _is(self, cls: type) -> bool:
        return issubclass(Rotation, cls)

    single = property(lambda self: self._quat.ndim == 1)
    shape = property(lambda self: self._quat.shape[:-1])

    def as_quat(self, canonical: bool = False, *, scalar_first: bool = False) -> Array:
        q = self._quat
        if canonical:  # the first of w, x, y and z that is not 0 is positive
            q = np.where(np.sum(np.sign(q) * np.array([4, 2, 1, 8]), -1, keepdims=True) < 0, -q, q)
        return np.roll(q, 1, -1) if scalar_first else q.copy()

    def as_matrix(self) -> Array:
        x, y, z, w = np.moveaxis(self._quat, -1, 0)
        return _matrix(
            [
                [x * x - y * y - z * z + w * w, 2 * (x * y - z * w), 2 * (x * z + y * w)],
                [2 * (x * y + z * w), y * y - x * x - z * z + w * w, 2 * (y * z - x * w)],
                [2 * (x * z - y * w), 2 * (y * z + x * w), z * z - x * x - y * y + w * w],
            ]
        )

    def as_rotvec(self, degrees: bool = False) -> Array:
        q = self.as_quat(canonical=True)
        v, square = q[..., :3], _squared(q[..., :3])
        sine = np.sqrt(np.where(square < _SMALL, 1, square))
        series = 1 + square * (1 / 6 + square * (3 / 40))
        rotvec = 2 * v * np.where(square < _SMALL, series, np.arctan2(sine, q[..., 3:]) / sine)
        return np.rad2deg(rotvec) if degrees else rotvec

    def as_mrp(self) -> Array:
        q = np.where(self._quat[..., 3:] < 0, -self._quat, self._quat)
        return q[..., :3] / (1 + q[..., 3:])

    def as_euler(self, seq: str, degrees: bool = False, *, suppress_warnings: bool = False) -> Array:
        """By the method of Bernardes and Viollet (2022), which works on the quaternion."""
        Rotation.identity().as_euler(seq, suppress_warnings=True)  # checks the sequence
        order = 1 if seq.islower() else -1
        i, j, last = ("xyz".index(axis) for axis in seq.lower()[::order])
        k, hand = 3 - i - j, 1 if (j - i) % 3 == 1 else -1
        a, b, c, d = self._quat[..., 3], self._quat[..., i], self._quat[..., j], hand * self._quat[..., k]
        if last == k:  # a quarter turn makes the last axis the first again
            a, b, c, d = a - c, b + d, c + a, d - b
        tilt = 2 * np.arctan2(np.hypot(c, d), np.hypot(a, b))
        require(~(abs(tilt - np.pi / 2) >= np.pi / 2 - _LOCKED), "Euler angles have no derivative in gimbal lock")
        mean, gap = np.arctan2(b, a), np.arctan2(d, c)
        found = [mean - gap, tilt - np.pi / 2, hand * (mean + gap)] if last == k else [mean - gap, tilt, mean + gap]
        angles = np.stack(found[::order], -1)
        angles = angles - np.where(abs(angles) > np.pi, np.sign(angles) * (2 * np.pi), 0)
        return np.rad2deg(angles) if degrees else angles

    def __pow__(self, n: object, modulus: None = None) -> TracedRotation:  # type: ignore[override]
        if not is_traced(n) and n in (1, -1):  # these keep the sign of the quaternion
            return self if n == 1 else self.inv()
        return TracedRotation(_of_rotvec(asarray(n) * self.as_rotvec()))

    def as_davenport(self, axes: Any, order: str, degrees: bool = False, *, suppress_warnings: bool = False) -> Array:
        """Euler angles in the frame of the first two axes, after a turn that takes the third to the first."""
        Rotation.identity().as_davenport(axes, order, suppress_warnings=True)  # checks the arguments
        step = 1 if order in ("e", "extrinsic") else -1
        first, second, third = (np.asarray(axes, float) / np.linalg.norm(axes, axis=-1, keepdims=True))[::step]
        offset = np.arctan2(third @ np.cross(first, second), third @ first)
        sign = -1 if offset < 0 else 1
        frame = Rotation.from_matrix(np.transpose([first, sign * second, sign * np.cross(first, second)]))
        turned = _traced(frame.inv() * Rotation.from_rotvec(offset * second)) * self * frame
        angles = ((turned.as_euler("xyx") - [0, abs(offset), 0]) * [1, sign, 1])[..., ::step]
        return np.rad2deg(angles) if degrees else angles

    def mean(self, weights: Any = None, axis: Any = None) -> TracedRotation:
        w = np.ones(self.shape) if weights is None else asarray(weights, np.float64)
        require(w >= 0, "the weights must not be negative")
        axes = as_axes(axis, len(self.shape))
        return _principal(np.sum(w[..., None, None] * self._quat[..., None] * self._quat[..., None, :], axes))

    def approx_equal(self, other: Any, atol: float | None = None, degrees: bool = False) -> Array:
        limit = 1e-8 if atol is None else np.deg2rad(atol) if degrees else atol
        return (self * _traced(other).inv()).magnitude() < limit

    def reduce(self, left: Any = None, right: Any = None, return_indices: bool = False) -> Any:
        """The smallest of the rotations `left[i] * self * right[j]`."""
        lefts, rights = (np.eye(4)[3:] if x is None else np.atleast_2d(_traced(x)._quat) for x in (left, right))
        before, middle, after = np.broadcast_arrays(lefts[:, None], self._quat[..., None, None, :], rights)
        options = _compose(_compose(before, middle), after).reshape(*self.shape, -1, 4)
        best = np.argmax(abs(options[..., 3]), -1)
        found = TracedRotation(np.take_along_axis(options, best[..., None, None], -2)[..., 0, :])
        places = (None if x is None else i for x, i in zip((left, right), np.divmod(best, len(rights))))
        return (found, *places) if return_indices else found

    def magnitude(self) -> Array:
        return 2 * np.arctan2(NORM_ROOT(np.sum(self._quat[..., :3] ** 2, -1)), abs(self._quat[..., 3]))

    def apply(self, vectors: Any, inverse: bool = False) -> Array:
        matrix, points = (self.inv() if inverse else self).as_matrix(), _checked(vectors, 3)
        return points @ matrix.T if self.single else (matrix @ points[..., None])[..., 0].copy()

    def inv(self) -> TracedRotation:
        return TracedRotation(self._quat * np.array([-1.0, -1.0, -1.0, 1.0]))

    def __mul__(self, other: object) -> TracedRotation:
        return TracedRotation(_unit(_compose(self._quat, _traced(other)._quat)))

    def __rmul__(self, other: object) -> TracedRotation:
        return _traced(other) * self

    def __bool__(self) -> bool:  # type: ignore[override]
        return True

    def __len__(self) -> int:
        if self.single:
            raise BadTypeError("a single rotation has no length and no items")
        return len(self._quat)

    def __getitem__(self, index: Any) -> TracedRotation:
        return TracedRotation(self._quat[np.arange(len(self), like=self._quat)[index]])

    def __iter__(self) -> Iterator[TracedRotation]:
        return map(self.__getitem__, range(len(self)))


def _principal(matrix: Array) -> TracedRotation:
    """The quaternion that makes a quadratic form largest."""
    return TracedRotation(np.linalg.eigh(matrix)[1][..., -1])


def _traced(rotation: Any) -> TracedRotation:
    if isinstance(rotation, TracedRotation):
        return rotation
    if not isinstance(rotation, Rotation):
        raise BadTypeError("a rotation can be composed only with a rotation", "Use .apply() to rotate vectors.")
    hooks.note_arguments(rotation)
    return TracedRotation(asarray(rotation.as_quat()))


def _constructor(body: Callable[..., Array]) -> None:
    """Register a function that gives quaternions. Before SciPy 1.17 these are class methods."""
    theirs = getattr(Rotation, body.__name__)
    skipped = int(hasattr(theirs, "__func__"))
    table.register(getattr(theirs, "__func__", theirs), lambda *a, **k: TracedRotation(body(*a[skipped:], **k)))


@_constructor
def from_quat(quat: Any, *, scalar_first: bool = False) -> Array:
    q = _checked(quat, 4)
    require(_squared(q) != 0, "a quaternion of length 0 is not a rotation")
    return _unit(np.roll(q, -1, -1) if scalar_first else q)


@_constructor
def from_mrp(mrp: Any) -> Array:
    v = _checked(mrp, 3)
    return np.concatenate([2 * v, 1 - _squared(v)], -1) / (1 + _squared(v))


@_constructor
def from_rotvec(rotvec: Any, degrees: bool = False) -> Array:
    return _of_rotvec(np.deg2rad(_checked(rotvec, 3)) if degrees else _checked(rotvec, 3))


def _of_rotvec(v: Array) -> Array:
    square = _squared(v)
    small = square < _SMALL
    angle = np.sqrt(np.where(small, 1, square))
    scale = np.where(small, 0.5 + square * (square / 3840 - 1 / 48), np.sin(angle / 2) / angle)
    return np.concatenate([scale * v, np.where(small, 1 + square * (square / 384 - 1 / 8), np.cos(angle / 2))], -1)


@_constructor
def from_euler(seq: str, angles: Any, degrees: bool = False) -> Array:
    angles = asarray(angles, np.float64)
    # SciPy checks the arguments, and says what a vector of angles about one axis means: that varies with its version.
    shape = Rotation.from_euler(seq, np.zeros(tuple(map(operator.index, angles.shape)))).as_quat().shape[:-1]
    half = (np.deg2rad(angles) if degrees else angles).reshape(*shape, len(seq), 1) / 2
    units = np.eye(4)
    turns = np.sin(half) * units[["xyz".index(axis) for axis in seq.lower()]] + np.cos(half) * units[3]
    steps = list(np.moveaxis(turns, -2, 0))
    return functools.reduce(_compose, steps if seq.isupper() else steps[::-1])


def _nearest_orthogonal(matrix: Array) -> Array:
    """By the scaled Newton iteration: an SVD has no derivative where singular values are equal, as they are here."""
    x = matrix
    for _ in range(9):
        other = np.linalg.inv(x).mT
        scale = (np.sum(other**2, (-2, -1), keepdims=True) / np.sum(x**2, (-2, -1), keepdims=True)) ** 0.25
        x = (scale * x + other / scale) / 2
    # SciPy leaves a matrix alone that is nearly orthogonal, but any step away from it is projected back.
    close = np.all(np.isclose(matrix @ matrix.mT, np.eye(3), atol=1e-12), (-2, -1), keepdims=True)
    return x + STOP_GRADIENT(np.where(close, matrix - x, 0))


@_constructor
def from_matrix(matrix: Any, *, assume_valid: bool = False) -> Array:
    m = _checked(matrix, 3, 3)
    if _ORTHOGONALISES and not assume_valid:
        require(~(np.linalg.det(m) <= 0), "the determinant of a rotation matrix must be positive")
        m = _nearest_orthogonal(m)
    (a, b, c), (d, e, f), (g, h, i) = np.moveaxis(m, (-2, -1), (0, 1))
    # Each row is a multiple of the quaternion. The one with the largest diagonal element cancels least.
    rows = _matrix(
        [
            [1 + a - e - i, b + d, c + g, h - f],
            [b + d, 1 - a + e - i, f + h, c - g],
            [c + g, f + h, 1 - a - e + i, d - b],
            [h - f, c - g, d - b, 1 + a + e + i],
        ]
    )
    best = np.argmax(np.stack([a, e, i, a + e + i], -1), -1)
    return _unit(np.take_along_axis(rows, best[..., None, None], -2)[..., 0, :])


@_constructor
def from_davenport(axes: Any, order: str, angles: Any, degrees: bool = False) -> Array:
    axes, angles = np.atleast_2d(_checked(axes, 3)), np.atleast_1d(asarray(angles, np.float64))
    require(order in ("e", "extrinsic", "i", "intrinsic"), "the order must be extrinsic or intrinsic")
    turns = _of_rotvec(_unit(axes) * (np.deg2rad(angles) if degrees else angles)[..., None])
    return functools.reduce(_compose, list(np.moveaxis(turns, -2, 0))[:: 1 if order[0] == "i" else -1])


@implements(Rotation.align_vectors)
def align_vectors(a: Array, b: Array, weights: Array | None = None) -> tuple[TracedRotation, Array]:
    """By Davenport's method, which needs one eigenvector, and so holds where singular values are equal."""
    a, b = np.atleast_2d(_checked(a, 3)), np.atleast_2d(_checked(b, 3))
    w = np.ones(a.shape[:1]) if weights is None else weights.reshape(-1)
    require(a.shape == b.shape and w.shape == a.shape[:1], "the vectors and the weights must be as many")
    require((w >= 0) & np.isfinite(w), "the weights must be finite, and not negative")
    if a.shape[0] == 1:  # the shortest way
        u, v = _unit(b[0]), _unit(a[0])
        require(u @ v > -1 + 1e-14, "opposite vectors have no shortest rotation between them")
        best = TracedRotation(_unit(np.append(np.cross(u, v), 1 + u @ v)))
    else:
        outer, twist = (w[:, None] * a).T @ b, w @ np.cross(b, a)
        top = np.column_stack([outer + outer.T - np.trace(outer) * np.eye(3), twist])
        best = _principal(np.vstack([top, np.append(twist, np.trace(outer))]))
    return best, NORM_ROOT(w @ np.sum((a - best.apply(b)) ** 2, -1))


@_constructor
def concatenate(rotations: Any) -> Array:
    if isinstance(rotations, TracedRotation):
        return rotations._quat
    return np.concatenate([np.atleast_2d(_traced(rotation)._quat) for rotation in rotations])


@implements(Rotation.apply)
def apply(self: Any, vectors: Array, inverse: bool = False) -> Array:
    return _traced(self).apply(vectors, inverse)


for _name in "mean", "approx_equal", "reduce", "__pow__", "__mul__":
    table.register(getattr(Rotation, _name), lambda self, *a, _name=_name, **k: getattr(_traced(self), _name)(*a, **k))


@implements(Rotation.__getitem__)
def getitem(self: Any, indexer: Any) -> TracedRotation:
    return _traced(self)[indexer]


def _slerp(times: Array, starts: TracedRotation, turns: Array, at: object) -> TracedRotation:
    t = asarray(at, np.float64)
    require(t.ndim < 2, "the times must be a number or a vector")
    require((t >= times[0]) & (t <= times[-1]), "a time lies outside the range of the interpolation")
    piece = np.searchsorted(times[1:-1], t)
    share = (t - times[piece]) / (times[piece + 1] - times[piece])
    return starts[piece] * TracedRotation(_of_rotvec(turns[piece] * share[..., None]))


@implements(Slerp)
def slerp(times: Array, rotations: Any) -> Callable[[Array], TracedRotation]:
    keys = _traced(rotations)
    require(times.shape == keys.shape and len(keys) > 1, "Slerp needs two rotations or more, and a time for each")
    require(np.diff(times) > 0, "the times must be strictly increasing")
    return functools.partial(_slerp, times.copy(), keys[:-1], (keys[:-1].inv() * keys[1:]).as_rotvec())


table.register(
    Slerp.__call__, lambda f, times: _slerp(asarray(f.times), _traced(f.rotations), asarray(f.rotvecs), times)
)
