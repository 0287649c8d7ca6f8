"""NumPy, SciPy and Python's builtins as ordinary functions over the primitives.

Importing this registers every module here, and in `numpy_`. A module in `scipy_` is named after the SciPy
subpackage that it covers, and is imported only once the user has imported that. So is `pandas_`.
"""

import importlib
import pkgutil

from gradfuse.compiler.library import numpy_, scipy_
from gradfuse.compiler.tracing import table

for _package in __name__, numpy_.__name__:
    for _module in pkgutil.iter_modules(importlib.import_module(_package).__path__):
        importlib.import_module(f"{_package}.{_module.name}")
for _module in pkgutil.iter_modules(scipy_.__path__):
    table.PENDING[f"scipy.{_module.name}"] = f"{scipy_.__name__}.{_module.name}"
table.PENDING["pandas"] = f"{__name__}.pandas_.calls"
