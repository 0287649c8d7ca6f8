"""Handing SciPy's BLAS and LAPACK to the C runtime. Saved modules get copies of these functions."""

from __future__ import annotations

import contextlib
import ctypes
import types
import warnings

from gradfuse.compiler.versions import scipy_too_old


def blas_thread_controls(user: str) -> tuple[int, int]:
    """The addresses of the functions that get and set the threads of the BLAS that the library `user` links to.

    threadpoolctl knows the BLAS and its symbols. C calls them itself, as it runs without Python's lock.
    """
    with contextlib.suppress(ImportError):  # then BLAS keeps its own threads
        import threadpoolctl

        library = ctypes.CDLL(user)
        for controller in threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers:
            for getter in getattr(controller, "check_symbols", ()):
                setter = getter.replace("get_num_", "set_num_").replace("Get_Max_", "Set_Num_")
                if setter != getter and hasattr(library, getter) and hasattr(library, setter):
                    get, put = (ctypes.cast(library[name], ctypes.c_void_p).value or 0 for name in (getter, setter))
                    return get, put
    return 0, 0


def link_blas(runtime: types.ModuleType) -> None:
    """Without it, products use gradfuse's own kernel, and factorisations leave the call to NumPy."""
    try:
        import scipy
        from scipy.linalg import cython_blas, cython_lapack
    except ImportError:
        return
    if not (cause := scipy_too_old(scipy.__version__)) and not runtime.has_blas():
        capsules = cython_blas.__pyx_capi__ | cython_lapack.__pyx_capi__
        try:
            runtime.link_blas(capsules, *blas_thread_controls(cython_blas.__file__))
        except TypeError as error:
            cause = str(error)
    if cause:
        message = f"{cause}, so native code does without its BLAS and LAPACK, which is slower"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
