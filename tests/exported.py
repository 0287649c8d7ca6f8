"""Exported C, built as a user would build it and called through ctypes."""

import ctypes
import re
import subprocess

import numpy as np

from gradfuse.compiler.tracing import trees

STRICT = ["-Wall", "-Wextra", "-Werror", "-pedantic"]
COMPILERS = {"gcc": ["gcc", "-std=c11"], "clang": ["clang", "-std=c11"], "g++": ["g++", "-x", "c++"]}


def build(command, **options):
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr[:3000]
    return done.stdout


class StatusError(Exception):
    pass


class Library:
    """Every call runs in a workspace of exactly the size that the export asks for, with a fence after it."""

    def __init__(self, f, folder, compiler="gcc", flags=("-O1",), name="model"):
        source, self.name = f.export_c(folder, name), name
        self.header, self.source = source.with_suffix(".h").read_text(), source.read_text()
        path = folder / f"{name}-{len(list(folder.glob('*.so')))}.so"
        build([*COMPILERS[compiler], *STRICT, "-shared", "-fPIC", source, "-x", "none", *flags, "-lm", "-o", path])
        self.library = ctypes.CDLL(str(path))
        self.statuses = re.findall(rf"{name.upper()}_(\w+) = \d", self.header)

    def workspace_bytes(self, *sizes):
        function = self.library[f"{self.name}_workspace_bytes"]
        function.restype = ctypes.c_size_t
        return function(*map(ctypes.c_int64, sizes))

    def call(self, function, args, like, sizes=(), workspace="enough"):
        """The results, as arrays of the types of the leaves of `like`. A `workspace` of None is a null pointer."""
        given = [np.array(leaf, order="C") for leaf in trees.flatten(args)[0]]
        results = [np.full(np.shape(x), 7, np.asarray(x).dtype) for x in trees.flatten(like)[0]]
        size = self.workspace_bytes(*sizes) if workspace == "enough" else workspace or 0
        memory = np.full(size + 65, 0xA5, np.uint8)
        passed = [x.ctypes if x.ndim or x.dtype.kind == "c" else np.ctypeslib.as_ctypes_type(x.dtype)(x) for x in given]
        passed += [
            *(x.ctypes for x in results),
            None if workspace is None else memory[1:].ctypes,
            ctypes.c_size_t(size),
        ]
        status = self.library[f"{self.name}_{function}"](*map(ctypes.c_int64, sizes), *passed)
        assert (memory[size + 1 :] == 0xA5).all() and memory[0] == 0xA5
        if status:
            raise StatusError(self.statuses[status])
        return results

    def assert_agrees(self, f, *args, sizes=(), tolerance=1e-9, **options):
        for function in ["value", *["value_and_grad"] * ("_value_and_grad(" in self.header)]:
            expected = getattr(f, function)(*args)
            for found, wanted in zip(self.call(function, args, expected, sizes, **options), trees.flatten(expected)[0]):
                scale = np.max(np.abs(np.nan_to_num(wanted + 0.0, posinf=0, neginf=0)), initial=1e-3)
                np.testing.assert_allclose(found, wanted, rtol=tolerance, atol=tolerance * scale)
