"""The oldest NumPy and SciPy that gradfuse follows, where no installer need have enforced that."""

from __future__ import annotations

import contextlib
import re
import sys
import warnings
from collections.abc import Iterator

from gradfuse.compiler.errors import GradfuseError

OLDEST_NUMPY, OLDEST_SCIPY = "2.1.2", "1.17"  # as in pyproject.toml


def scipy_too_old(version: str) -> str:
    """What is wrong with this version, if anything. Saved modules get a copy of this."""
    if [int(part) for part in re.findall(r"\d+", version)[:2]] >= [1, 17]:
        return ""
    return f"gradfuse needs SciPy 1.17 or newer, and this is SciPy {version}"


@contextlib.contextmanager
def covering(module: str) -> Iterator[None]:
    """Around the import of the traced forms of a library's module. An old SciPy is named, whether they load or not."""
    cause = scipy_too_old(sys.modules["scipy"].__version__) if module.startswith("scipy.") else ""
    remedy = "Run `pip install --upgrade scipy`."
    try:
        yield
    except (AttributeError, ImportError) as error:
        if not cause:
            raise
        raise GradfuseError(f"{module} cannot be traced: {cause}", remedy) from error
    if cause:
        warnings.warn(f"{cause}, whose results may differ from the compiled ones. {remedy}", RuntimeWarning, 1)
