"""The files that users hand in: arrays, a saved module's constants, and their own code."""

import io
import pickle
import subprocess
import sys
import zipfile

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gradfuse as gf
from gradfuse import cli
from gradfuse.runtime import array_files

X = np.arange(1.0, 41.0)
MODEL = "import numpy as np\n\ndef loss(x):\n    return np.sum((x['w'] if isinstance(x, dict) else x) ** 2)\n"


def written(save, *args, **kwargs):
    save(file := io.BytesIO(), *args, **kwargs)
    return file.getvalue()


def zipped(name, data):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr(name, data)
    return file.getvalue()


NPY, NPZ = written(np.save, X), written(np.savez, w=X)
BAD = {
    "is empty": b"",
    "truncated: it has 440 of its 448 bytes": NPY[:-8],
    "truncated: it ends inside its header": NPY[:30],
    "truncated: it starts as an .npz": NPZ[:-30],
    "member 'w' is truncated": zipped("w.npy", NPY[:-8]),
    "is a pickle": pickle.dumps(X),
    "it holds pickled Python objects": written(np.save, {"w": X}),
    "member 'w' holds pickled Python objects": written(np.savez, w={"w": X}),
    "not in NumPy's .npy or .npz format: it starts with b'1.0,2.0": b"1.0,2.0,3.0\n",
    "not an .npz, as it holds 'archive/data.pkl'": zipped("archive/data.pkl", b"x"),
    "damaged header": NPY.replace(b"'shape': (", b"'shape': ["),
    "damaged: Bad CRC": NPZ.replace(X.tobytes(), X[::-1].tobytes()),
}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "FILES.PY").write_text(MODEL)
    yield tmp_path
    sys.modules.pop("FILES", None)


@pytest.fixture(scope="module")
def weighted():
    return gf.compile(lambda x: np.sum(X * x**2), X)


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_file_has_its_own_cause(cause, folder, weighted, capsys):
    weighted.save("module.py")
    (folder / "module.npz").write_bytes(BAD[cause])
    assert cli.main(["show", "FILES.PY:loss", "--arg", "module.npz"]) == 1
    with pytest.raises(gf.GradfuseError) as caught:
        gf.load("module.py")
    for message in capsys.readouterr().err, str(caught.value):
        assert "module.npz: " in message and cause in message


def test_every_prefix_of_a_file_is_called_truncated(folder):
    for data in NPY, written(np.savez_compressed, w=X):
        for length in range(2, len(data), 3):
            (folder / "x.npy").write_bytes(data[:length])
            with pytest.raises(gf.GradfuseError, match="truncated"):
                array_files.read("x.npy")


def test_one_array_in_place_of_the_constants(folder, weighted):
    weighted.save("module.py")
    (folder / "module.npz").write_bytes(NPY)
    with pytest.raises(gf.GradfuseError, match="one array"):
        gf.load("module.py")
    with pytest.raises(gf.GradfuseError, match="holds something else"):
        weighted.save("module.py")


@pytest.mark.parametrize("name", ["X.NPY", "X.NPZ"])
def test_the_other_byte_order_and_upper_case_just_work(name, folder, capsys):
    swapped = X[:2].astype(X.dtype.newbyteorder())
    (folder / name).write_bytes(written(np.save, swapped) if name == "X.NPY" else written(np.savez, w=swapped))
    assert cli.main(["check", "FILES.PY:loss", "--arg", name]) == 0
    assert f"{np.hypot(2, 4):.3g}" in capsys.readouterr().out


def test_constants_in_the_other_byte_order(folder, weighted):
    weighted.save("MODULE.PY")
    with np.load("MODULE.npz") as file:
        swapped = {name: array.astype(array.dtype.newbyteorder()) for name, array in file.items()}
    np.savez("MODULE.npz", **swapped)
    assert_allclose(gf.load("MODULE.PY").grad(X), 2 * X**2)


def test_a_loaded_function_goes_to_another_process(folder, weighted):
    weighted.save("module.py")
    loaded = gf.load("module.py")
    sent = pickle.dumps((loaded.value, loaded.grad, loaded.value_and_grad, loaded.forward, loaded.backward, X))
    (folder / "module.py").unlink()
    code = (
        "import pickle, sys; value, grad, both, forward, backward, x = pickle.load(sys.stdin.buffer); "
        "pickle.dump((value(x), grad(x), both(x)[1], backward(forward(x)[1], 1.0)), sys.stdout.buffer)"
    )
    output = subprocess.run([sys.executable, "-c", code], input=sent, stdout=subprocess.PIPE, check=True).stdout
    value, *gradients = pickle.loads(output)
    assert_allclose(value, np.sum(X**3))
    assert_allclose(gradients, [2 * X**2] * 3)


def test_a_module_that_an_editor_has_saved_again_loads(folder, weighted):
    weighted.save("module.py")
    (folder / "module.py").write_text(weighted.source.replace("\n", " \n"), encoding="utf-8-sig", newline="\r\n")
    assert_allclose(gf.load("module.py").grad(X), 2 * X**2)
