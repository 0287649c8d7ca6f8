"""Keywords, layouts and odd shapes mean what they mean in NumPy."""

import numpy as np
import pytest
from helpers import close, differences
from op_table import all_cases

import gradfuse as gf
from gradfuse.compiler.tracing import program, trees
from gradfuse.compiler.tracing.cells import order_of
from gradfuse.compiler.tracing.trace import Trace

X = np.array([0.1, 0.25, 0.7, 0.4, 0.55, 0.32])


def weighted(a):
    return np.sum(a * np.arange(1.0, np.size(a) + 1).reshape(np.shape(a)))


def doubled_through(view, a):
    """`a` after a write to what may be a view of it."""
    view(a)[...] *= 2
    return a


def into(shape, dtype, call):
    out = np.zeros(shape, dtype)
    returned = call(out)
    returned *= 2
    return out


def assigned(target, key, value):
    target[key] = value
    return target


def added_at(target, key, value):
    np.add.at(target, key, value)
    return target


def top(x):
    return x[x == x.max()]


EXPRESSIONS = """
    m.ravel("f"); m.flatten("f"); x.reshape(2, 3, order="f"); np.ravel(m.T, "k"); m.T.ravel("a"); m.ravel(b"F")
    np.array(m, order="f").ravel("K"); m.copy("f").ravel("K"); m.astype(float, order="f").ravel("K")
    np.zeros_like(m, order="f").ravel("K") + x; (m + np.ones((2, 3), order="f")).ravel("K")
    np.add(m, 1, order="f").ravel("K"); np.add(m.T, 1, order="C").ravel("K"); np.add(m.T, 1, order="A").ravel("K")
    x.reshape(3, 2, 1)[:, :, [0, 0]].copy().transpose(1, 0, 2).ravel("K"); m.T[::2].ravel("K"); m.T[::2].ravel("A")
    m.reshape(3, 2, order="F", copy=True).ravel("K"); np.copy(m.T).ravel("K"); np.array(m.T, order="A").ravel("K")
    x[np.ravel_multi_index((np.argsort(x[:2]), [0, 2]), (2, 3), order="f")]

    doubled_through(np.ravel, np.concatenate([m.T, m.T])); doubled_through(np.ravel, np.concatenate([m, m], 1))
    doubled_through(np.ravel, np.hstack([m.T, np.ones((3, 2))])); doubled_through(np.ravel, np.stack([m.T, m.T]))
    doubled_through(np.ravel, np.vstack([m.T, x[:2]])); doubled_through(np.ravel, np.column_stack([m.T, x[:3]]))
    doubled_through(np.ravel, np.append(m.T, m.T, 0)); np.dstack([m.T, m.T]).ravel("K")
    doubled_through(np.ravel, np.where(m.T > 0.3, m.T, 0)); doubled_through(np.ravel, m.T * np.ones((3, 1)))
    doubled_through(np.ravel, np.clip(m.T, 0, 1)); doubled_through(np.ravel, np.sort(m.T, 0))
    doubled_through(np.ravel, m.T @ m); doubled_through(np.ravel, np.cumsum(m.T, 0))
    doubled_through(np.ravel, m.T + m.T.copy()); (m.T[None] * np.ones((2, 1, 1))).ravel("K")

    np.subtract.reduce(x, initial=10.0); np.divide.reduce(m, 1, initial=x[0], keepdims=True)
    np.remainder.reduce(x[:0:-2], initial=2); np.subtract.reduce(m, 0, initial=1, where=m > 0.2)
    np.subtract.reduce(x[:0], initial=x[1]); np.fmax.reduce(m, None, initial=0.5); np.logaddexp.reduce(x, initial=1)

    np.sum(m, 0, None, None, True); m.sum(0, None, None, True); np.max(m, 1, None, True, 0.6); m.mean(1, None, None)
    np.var(m, 1, None, None, 1, True); m.std(1, None, None, 1); np.add.reduce(m, 0, None, None, True, 2.0)
    np.take(x, [7], None, None, "wrap"); np.median(m, 1, None, False, True); np.argmax(m, 1, None) * x[0]
    np.quantile(x, 0.4, None, None, False, "lower"); np.nanmean(m, 0, None, None, True); np.ptp(m, 1, None, True)
    np.zeros_like(x, device="cpu") + x; np.asarray(x, like=None)

    into(3, float, lambda out: np.sum(m, 0, None, out)); into(6, float, lambda out: x.cumsum(0, None, out))
    into((2, 2), float, lambda out: np.dot(m, m.T, out)); into(6, float, lambda out: np.clip(x, 0.2, 0.5, out))
    into((), float, lambda out: np.sum(x, out=out)); into((), float, lambda out: np.add(x[0], 1, out))
    into(2, np.intp, lambda out: np.argmax(m, 1, out)) * x[0]; into((2, 6), float, lambda out: np.exp(x, out))
    into(3, int, lambda out: np.sum(m * 9.7, 0, out=out)) * x[0]; into(2, int, lambda out: (m * 9.7).max(1, out)) * x[0]
    into((), float, lambda out: np.sum((x > 0) * np.float32([1e8, 1, 1, 1, 1, -1e8]), out=out)) * x
    into(6, float, lambda out: np.cumsum((x > 0) * np.float32([1e8, 1, -1e8, 1, 1, 1]), out=out))[2:] * x[0]
    into((6, 6), float, lambda out: np.multiply.outer(x, x, out=out, where=np.eye(6) > 0))
    into((2, 6), int, lambda out: np.clip(x * 9.7, 1, 5, out, casting="unsafe")) * x
    into(6, float, lambda out: np.modf(x * 3, out)[0]); into(12, float, lambda out: np.concatenate([x, x], 0, out))

    np.arange(x[0] + 0.5, 6, 1.5, dtype=int) * x[0]; np.arange(-x[2] - 2, 3, dtype=int) * x[0]
    np.arange(0, x[2] * 4, 0.5, dtype=int) + x[0]; np.arange(np.sum(x > 0.2), dtype=float) * x[0]

    assigned(np.array(x[0]), ..., x[1]); assigned(np.zeros(()), ..., x[1]); assigned(np.zeros(()), (), x[1])
    doubled_through(np.asarray, np.cov(x)); doubled_through(np.asarray, np.tensordot(x, x, 1))
    doubled_through(np.asarray, np.array(x[0])); doubled_through(np.ravel, np.array(x[0]))
    doubled_through(lambda a: a[2, ...], x * 1); doubled_through(np.atleast_2d, np.zeros_like(x[0]) + np.array(x[1]))

    x * top(x); top(x) - m; np.where(x > 0.3, top(x), x); x[x > 0.2] / top(x); np.broadcast_to(top(x), (2, 3))
    assigned(x * 1, slice(2), top(x)); assigned(x * 1, [0, 3], top(x)); assigned(x * 1, x < 0.35, top(x))
    added_at(x * 1, [0, 0], top(x)); top(x).item() * x; x * (2 if top(x) > 0 else 3); np.full(3, top(x))
    m[np.flatnonzero(x[:2] > 0.2), [0, 2]]; np.clip(x, 0, top(x) - 0.2); np.broadcast_arrays(x, top(x))[1]

    doubled_through(lambda a: np.array(a, copy=np._CopyMode.IF_NEEDED), x * 1)
    doubled_through(lambda a: np.array(a, copy=np._CopyMode.ALWAYS), x * 1)
    doubled_through(lambda a: np.asarray(a, copy=np._CopyMode.NEVER), x * 1)
    doubled_through(lambda a: np.nan_to_num(a, copy=np._CopyMode.IF_NEEDED), x * 1)
"""
GROUPS = [[form.strip() for form in group.strip().replace("\n", ";").split(";")] for group in EXPRESSIONS.split("\n\n")]


def function(forms, folder):
    """A function with a source file, whose result has an item for each expression."""
    items = "".join(f"        weighted({form}),\n" for form in forms)
    (path := folder / "model.py").write_text(f"def f(x):\n    m = x.reshape(2, 3)\n    return np.array([\n{items}])")
    exec(compile(path.read_text(), path, "exec"), namespace := dict(globals()))
    return namespace["f"]


@pytest.mark.parametrize("form", [form for group in GROUPS for form in group])
def test_as_numpy(form, tmp_path):
    fn = function([form], tmp_path)
    value, gradient = gf.value_and_grad(lambda x: fn(x)[0])(X)
    close(value, fn(X)[0])
    close(gradient, differences(lambda x: fn(x)[0], X), 1e-6)


def test_as_numpy_in_c(tmp_path):
    fn = function([form for group in GROUPS for form in group[:2]], tmp_path)
    (_, values), gradient = gf.value_and_grad(lambda x: (sum(y := fn(x)), y), has_aux=True, backend="native")(X)
    close(values, fn(X))
    close(gradient, differences(lambda x: sum(fn(x)), X), 1e-6)


@pytest.mark.parametrize(
    ("form", "cause"),
    [
        ("np.sum(m, 0, out=np.zeros((2, 3)))", "out= has shape"),
        ("np.sum(m, 0, keepdims=True, out=np.zeros(3))", "out= has shape"),
        ("np.exp(x[None], out=np.zeros(6))", "out= has shape"),
        ("np.exp(x, out=np.zeros(6, int))", "cannot be stored"),
        ("m.ravel('G')", "order cannot be"),
        ("np.array(m.T, order='C', copy=False)", "needs a copy"),
        ("np.subtract.reduce(m, None)", "not reorderable"),
        ("x * x[x > 0.5]", "broadcast"),
    ],
)
def test_refused_as_in_numpy(form, cause, tmp_path):
    fn = function([form], tmp_path)
    with pytest.raises((TypeError, ValueError)):
        fn(X)
    with pytest.raises(gf.GradfuseError, match=f"(?s)model.py.*{cause}|{cause}.*model.py"):
        gf.compile(fn, X)


def test_a_mask_that_selects_one_element_and_then_all():
    def fn(x):
        return np.sum(x * top(x))

    both = gf.value_and_grad(fn)
    for x in X, np.ones(6), X[::-1]:
        close(both(x)[0], fn(x))


@pytest.mark.parametrize("view", [np.ravel, np.ascontiguousarray])
def test_an_argument_that_lies_otherwise_is_right_or_refused(view):
    def fn(a):
        return weighted(doubled_through(view, a))

    both = gf.value_and_grad(fn)
    for make in lambda: X.reshape(2, 3) * 1, lambda: X.reshape(3, 2).T * 1:
        close(both(make())[0], fn(make()))
    for make in lambda: np.ones((2, 6))[:, :3], lambda: np.ones(6)[::2]:
        both(make().copy())
        with pytest.raises(gf.GradfuseError, match="may or may not share memory"):
            both(make())


def test_what_is_computed_from_a_strided_argument_is_dense():
    def fn(a):
        return weighted(doubled_through(np.ravel, a * 2)) + weighted(doubled_through(np.ravel, a.T * 2))

    a = np.arange(12.0).reshape(2, 6)[:, :3]
    close(gf.value_and_grad(fn)(a)[0], fn(a))


def traced_results(fn, args):
    with Trace(eager=True).active() as trace:
        given = [program.traced_leaf(trace, trace.constant(a), a) if isinstance(a, np.ndarray) else a for a in args]
        return trees.flatten(program.call_routed(fn, given, {}))[0]


@pytest.mark.parametrize("family", ["shapes", "grids", "indexing", "products", "padding", "scipy_linalg"])
def test_results_lie_as_numpys_do_or_are_known_not_to_be_known(family):
    for name, case in all_cases():
        for order in "CF" if name.startswith(f"{family}-") else "":
            args = [a.copy(order) if isinstance(a, np.ndarray) else a for a in case.arguments()]
            for ours, real in zip(traced_results(case.fn, args), trees.flatten(case.fn(*args))[0]):
                if np.ndim(real) > 1 and real.size and hasattr(ours, "_view") and ours._view.order() is not None:
                    orders = ours._view.order(), order_of(real.shape, real.strides)
                    one, other = ([a for a in axes or range(real.ndim) if real.shape[a] > 1] for axes in orders)
                    assert one == other, (name, order)
