"""What lets the pickles of earlier releases open. They name classes by the modules that held them then."""

import sys
import types

from gradfuse.compiler.backends.numpy import checks, module
from gradfuse.compiler.ir import sizes
from gradfuse.compiler.library.gradfuse_ import custom, ravel
from gradfuse.compiler.tracing import tables, trees
from gradfuse.runtime.eager import tensor
from gradfuse.runtime.tools import checking, diagnosis, profiling
from gradfuse.runtime.tools.diagnosis import search

_MOVED: dict[str, types.ModuleType] = {
    "compiler.codegen.checks": checks,
    "compiler.codegen.module": module,
    "compiler.custom": custom,
    "compiler.ravel": ravel,
    "compiler.sizes": sizes,
    "compiler.tables": tables,
    "compiler.trees": trees,
    "runtime.checking": checking,
    "runtime.diagnosis": diagnosis,
    "runtime.diagnosis.search": search,
    "runtime.profiling": profiling,
    "runtime.tensor": tensor,
}
sys.modules.update({f"gradfuse.{old}": new for old, new in _MOVED.items()})
