"""Hard points of image transforms, rotations, and sparse matrices of traced values."""

import numpy as np
import pytest
import scipy.sparse as sp
from helpers import X, agrees, close
from scipy import ndimage
from scipy.spatial.transform import Rotation

import gradfuse as gf

IMAGE = np.random.default_rng(0).uniform(1, 2, (5, 7))


@pytest.mark.parametrize("reshape", [False, True])
def test_rotated_edges_fall_as_in_scipy(reshape):
    def turned(x, angle):
        return ndimage.rotate(x, angle, reshape=reshape, order=1)

    compiled = gf.compile(turned, IMAGE, np.array(10.0), argnums=None)
    for angle in np.arange(-90.0, 361, 45 if reshape else 15):
        close(compiled(IMAGE, np.array(angle)), turned(IMAGE, angle))


def test_sheared_edges_fall_as_in_scipy():
    def sheared(x, matrix):
        return ndimage.affine_transform(x, matrix, order=1)

    compiled = gf.compile(sheared, IMAGE, np.eye(2, 3), argnums=None)
    for matrix in np.random.default_rng(0).integers(-9, 10, (200, 2, 3)) / 10:
        close(compiled(IMAGE, matrix), sheared(IMAGE, matrix))


@pytest.mark.parametrize("size", [0, 1e-200, 3e-4, 1e-3])
def test_small_rotations(size):
    def loss(v):
        r = Rotation.from_rotvec(v)
        return r.apply(X) @ X[::-1] + r.as_rotvec() @ X + r.magnitude() ** 2

    agrees(loss, size * X)


def test_from_an_orthogonal_matrix():
    agrees(lambda m: Rotation.from_matrix(m).as_rotvec() @ X, Rotation.from_rotvec(X).as_matrix())


def test_stand_ins_pass_type_tests():
    agrees(lambda x: x.sum() * isinstance(Rotation.from_rotvec(x), Rotation) * sp.issparse(sp.diags(x)), X)


def test_captured_operands_are_followed():
    A = sp.csr_array(np.eye(3))
    gradient = gf.grad(lambda x: np.sum((sp.diags(x) + A) @ x))
    gradient(X)
    A.data[0] = 7
    close(gradient(X), 2 * X + [7, 1, 1])


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: Rotation.from_rotvec(x).reduce(),
        lambda x: Rotation.from_rotvec(x).mean(),
        lambda x: sp.diags(x) > 0,
        lambda x: sp.diags(x).todense() * x,
        lambda x: np.exp(sp.diags(x).todense()),
        lambda x: np.dot(sp.diags(x), x),
    ],
)
def test_refusals(fn):
    with pytest.raises(gf.GradfuseError, match="of traced values does not support"):
        gf.compile(fn, X, argnums=None)


def test_index_outside_the_matrix():
    compiled = gf.compile(lambda x, at: sp.coo_array((x, (at, at)), shape=(3, 3)).toarray().sum(), X, np.arange(3))
    with pytest.raises(ValueError, match="negative"):
        compiled(X, np.array([0, 1, -1]))
