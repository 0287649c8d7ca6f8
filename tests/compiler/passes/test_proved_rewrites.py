"""SymPy proves the rewrites: a small graph before and after one, as formulas, differs by 0."""

import functools

import numpy as np
import pytest
import sympy as sp
from proving import is_zero, outputs

import gradfuse as gf
from gradfuse.compiler import tuning
from gradfuse.compiler.autodiff import adjoint
from gradfuse.compiler.ir import BACKWARD, FORWARD
from gradfuse.compiler.ir.verifier import verify
from gradfuse.compiler.ops.basic import CONSTANT, GUARD, STOP_GRADIENT, Data
from gradfuse.compiler.ops.contract import CONTRACT
from gradfuse.compiler.ops.elementwise import (
    ABSORBING_DIVIDE,
    ABSORBING_MULTIPLY,
    CAST,
    COMPLEX,
    IMAG,
    MULTIPLY,
    NEGATIVE,
    REAL,
    for_ufunc,
)
from gradfuse.compiler.ops.indexing import GATHER, PUT_SLICE, SLICE, WHOLE, Span
from gradfuse.compiler.ops.moving import PUT_AT, SLICE_AT, At
from gradfuse.compiler.ops.reduce import SUM
from gradfuse.compiler.ops.shape import BROADCAST, CONCATENATE, CONTIGUOUS, RESHAPE, ROLL, STACK, TRANSPOSE
from gradfuse.compiler.passes import builder
from gradfuse.compiler.passes.cleanup import dce
from gradfuse.compiler.passes.regroup import regroup
from gradfuse.compiler.passes.simplify import simplify
from gradfuse.compiler.passes.stabilise import stabilise
from gradfuse.compiler.tracing.define import asarray
from gradfuse.compiler.tracing.program import argument_names, trace_program

# A case's parameters say what it takes. The position i is 1.
SHAPES = {"s": (), "u": (2,), "v": (3,), "w": (3,), "a": (2, 3), "b": (2, 3), "c": (3, 2), "t": (2, 3, 2), "m": (9, 2)}
F32, F64 = np.dtype("float32"), np.dtype("float64")
ROW, TAIL, FIRST = (At(), WHOLE), (Span(1),), (0, WHOLE)


def spread(x, *shape):
    return BROADCAST(asarray(x), shape=shape)


def put(x, value, index, add=False):
    return PUT_SLICE(x, value, index=index, add=add)


def put_row(x, value, i, add=False):
    return PUT_AT(x, value, i, index=ROW, add=add)


def row(x, i):
    return SLICE_AT(x, i, index=ROW)


# By the rule that must fire, with a case for each way in which it can.
RULES = {
    "_compute_before_broadcasting": [lambda v: np.exp(spread(v, 2, 3)), lambda v, s: spread(s, 2, 3) / v],
    "_add": [lambda v: v + 0.0, lambda v, w: v + -w, lambda v, w: -w + v, lambda v: v + -2.0],
    "_subtract": [lambda v: v - 0.0, lambda v, w: v - -w],
    "_negative": [lambda v: NEGATIVE(-v)],
    "_multiply": [lambda v: 1 * v, lambda v: v * -1, lambda v: -v * 3, lambda v: v * v],
    "_divide": [lambda v: v / 1, lambda v: v / -8],
    "_nothing_to_absorb": [
        lambda v: ABSORBING_MULTIPLY(np.float64(3), v),
        lambda v: ABSORBING_MULTIPLY(v, np.float64(3), both=True),
        lambda v: ABSORBING_DIVIDE(np.float64(3), v),
        lambda v: ABSORBING_DIVIDE(v, np.float64(3)),
    ],
    "_power": [lambda s, p=p: s**p for p in (0.5, *range(-16, 17))],
    "_table_of_powers": [
        lambda v: v[:, None] ** np.arange(4),
        lambda v: v ** np.arange(5, 0, -2)[:, None],
        lambda a: a[:, None] ** np.array([[3], [0], [1]]),
    ],
    "_conjugate": [lambda v: for_ufunc(np.conjugate)(v)],
    "_rejoined": [lambda v, w: COMPLEX(REAL(z := np.exp(v + 1j * w)), IMAG(z))],
    "_where": [
        lambda v, w: np.where(w > 0, v, v),
        lambda v, a: np.where(True, v, a),
        lambda v, a: np.where(False, a, v),
    ],
    "_cast": [
        lambda v: CAST(v, dtype=F64),
        lambda v: CAST(CAST(v > 0, dtype=F32), dtype=F64),
        lambda v: CAST(CAST(CAST(v, dtype=F32), dtype=F64), dtype=F32),
    ],
    "_sum": [
        lambda v: SUM(v[None], axes=(0,)),
        lambda a: SUM(RESHAPE(a, shape=(2, 1, 3)), axes=(1, 2)),
        lambda t: SUM(t, axes=(0, 2)),
        lambda v: SUM(spread(v, 4, 2, 3), axes=(0, 2)),
    ],
    "_contract": [
        lambda a, b: CONTRACT(a.T, b, spec="ij,jk->ik"),
        lambda t, a: CONTRACT(a, t.transpose(1, 2, 0), spec="ij,jkl->ikl"),
        lambda v, c: CONTRACT(spread(v, 2, 3), c, spec="ij,jk->ik"),
        lambda u, c: CONTRACT(spread(u[:, None], 2, 3), c, spec="ij,jk->ik"),
        lambda a, u: CONTRACT(a, u, spec="ij,k->jki"),
    ],
    "_of_a_filled_array": [lambda s: spread(s, 2, 3).T, lambda s: ROLL(spread(s, 3), shift=1, axis=0)],
    "_reshape": [
        lambda a: RESHAPE(RESHAPE(a, shape=(6,)), shape=(3, 2)),
        lambda v: RESHAPE(spread(v, 2, 3), shape=(2, 1, 3)),
        lambda a: RESHAPE(a, shape=(2, 3)),
    ],
    "_transpose": [
        lambda v: v[None].T,
        lambda t: TRANSPOSE(TRANSPOSE(t, axes=(1, 2, 0)), axes=(1, 0, 2)),
        lambda v: spread(v, 2, 3).T,
        lambda a: TRANSPOSE(RESHAPE(a, shape=(2, 1, 3)), axes=(2, 0, 1)),
    ],
    "_broadcast": [lambda v: spread(spread(v, 2, 3), 2, 2, 3), lambda v: spread(v, 1, 3)],
    "_contiguous": [lambda a: CONTIGUOUS(a), lambda a: CONTIGUOUS(RESHAPE(a.T, shape=(3, 1, 2)))],
    "_concatenate": [lambda a: CONCATENATE(a, axis=1)],
    "_gather": [lambda t: GATHER(t, np.int64(-1), axis=1)],
    "_slice": [
        lambda v: SLICE(v, index=(WHOLE,)),
        lambda a, v, w: put(put(a, v, FIRST), w, (1, WHOLE))[0],
        lambda v: spread(v, 2, 3)[1, 1:],
        lambda v, w: STACK(v, w)[1, ::-1],
        lambda m: SLICE(SLICE(m, index=(Span(7, 0, -2), WHOLE)), index=(Span(1), 1)),
    ],
    "_put_slice": [
        lambda v, s: put(v, spread(s, 2), TAIL),
        lambda v, w: put(v, w, (WHOLE,)),
        lambda v, w: put(v, w, (WHOLE,), add=True),
        lambda u: put(spread(0.0, 3), u, TAIL, add=True),
        lambda v: put(v, SLICE(v, index=TAIL), TAIL),
        lambda v, u, s: put(put(v, u, TAIL), s, TAIL),
        lambda v, u: put(v, SLICE(v, index=TAIL) + u, TAIL),
        lambda a, u: put(a, put(a[0], u, TAIL, add=True), FIRST),
    ],
    "_known_positions": [
        lambda a: row(a, np.int64(1)),
        lambda a, v: put_row(a, v, np.int64(1), add=True),
        lambda m, i: SLICE_AT(m, np.int64(2), i, index=(At(3, 2), At())),
    ],
    "_slice_of_moving_slice": [lambda a, i: row(a, i)[1:]],
    "_slice_at": [lambda a, s, i: row(put_row(a, s, i), i)],
    "_put_at": [
        lambda a, s, i: put_row(a, spread(s, 3), i),
        lambda a, i: put_row(a, row(a, i), i),
        lambda a, v, i: put_row(put_row(a, np.float64(0), i), v, i, add=True),
        lambda a, v, i: put_row(a, row(a, i) + v, i),
        lambda a, u, i: put_row(a, put(row(a, i), u, TAIL), i),
    ],
    "_rows_of_one_array": [
        lambda m: STACK(*[m[k] for k in (8, 6, 4, 2, 0)]),
        lambda m, u: STACK(u, *[m[k] for k in range(4)], u),
        lambda m: CONCATENATE(*[m[k][:, None] for k in range(1, 6)], axis=1),
    ],
}


def traced(fn, backward=True):
    """A case's graph and arguments. Rewrites have more freedom in the backward pass, so by default it counts as one."""
    count = fn.__code__.co_argcount - len(fn.__defaults__ or ())
    specs, arguments = [], []
    for name in argument_names(fn, count):
        specs.append(gf.spec((), int) if name == "i" else gf.spec(SHAPES[name]))
        arguments.append(np.array(1) if name == "i" else sp.symarray(name, SHAPES[name], real=True))
    graph = trace_program(fn, specs, {}, None, False).graph

    def marked(_, node):
        return node.tagged(node.in_phase(BACKWARD if backward else FORWARD)) if node.inputs else None

    return graph.rewritten(marked), arguments


def equal(before, after, arguments):
    verify(after)
    assert [node.type for node in before.outputs] == [node.type for node in after.outputs]
    return all(is_zero(a - b) for a, b in zip(outputs(before, arguments), outputs(after, arguments), strict=True))


def listing(graph):
    return [(node.op, node.shape) for node in dce(graph).nodes]


@pytest.fixture
def fired(monkeypatch):
    """The names of the rules that have rewritten something."""
    names = set()

    def spy(rule, b, node):
        result = rule(b, node)
        names.update([rule.__name__] if result is not None else [])
        return result

    spies = {op: [functools.partial(spy, rule) for rule in rules] for op, rules in builder._RULES.items()}
    monkeypatch.setattr(builder, "_RULES", spies)
    monkeypatch.setattr(tuning, "SPLIT_SUM_ELEMENTS", 1)
    return names


@pytest.mark.parametrize(("rule", "i"), [(rule, i) for rule, cases in RULES.items() for i in range(len(cases))])
def test_rule(rule, i, fired):
    graph, arguments = traced(RULES[rule][i])
    assert equal(graph, simplify(graph), arguments)
    assert rule in fired


def test_a_guard_goes_only_if_it_holds(fired):
    for found in True, False:
        guard = GUARD.node(CONSTANT.of(found), expected=Data(True), message="")
        assert (builder.Builder().simplified(guard) is not guard) == found
    assert fired == {"_guard"}


def test_every_rule_has_a_proof():
    assert {rule.__name__ for rules in builder._RULES.values() for rule in rules} == {*RULES, "_guard"}


def test_a_wrong_rewrite_is_not_proved(monkeypatch):
    monkeypatch.setitem(builder._RULES, MULTIPLY, [lambda b, node: b.make(NEGATIVE, node.inputs[0])])
    graph, arguments = traced(lambda v, w: v * w)
    assert not equal(graph, simplify(graph), arguments)


AS_WRITTEN = [
    lambda a, b: (a * b).sum(1),
    lambda a, v: (a * v).sum(1),
    lambda a: np.square(a).sum(),
    lambda a, t: CONTRACT(a, t, spec="ij,ijk->ik").sum(0),
]
REGROUPED = [
    lambda a, v, s: a * 2 * v * s * 3,
    lambda a, u, s: (s * a * u[:, None]).sum(1),
    lambda a, b, v: (-(a * v * b)).sum(0),
    lambda t, u, v: (t * u * v[:, None]).sum((1, 2)),
    lambda u, v: (u[:, None] * v).sum(),
    lambda a, v: a / v,
    lambda a, b, s: (3 * s * a / b).sum(),
    lambda a, s: (2 * s / a * 3).sum(0),
    lambda a, b, v: -(a * v) + b,
    lambda a, v, s: CONTRACT(a * s * 2, -v, spec="ij,j->i") * 5,
    lambda a, b: ((p := 2 * a * b).sum(0), p.sum(1)),
]


@pytest.mark.parametrize("i", range(len(AS_WRITTEN + REGROUPED)))
def test_regroup(i):
    free = i >= len(AS_WRITTEN)
    graph, arguments = traced((AS_WRITTEN + REGROUPED)[i], backward=free)
    after = regroup(graph, {0} if free else None)
    assert listing(after) != listing(graph)
    assert equal(graph, after, arguments)


def log_sum_exp(v):
    top = v.max()
    return np.log(np.exp(v - top).sum()) + top


def softmax_by_rows(a):
    terms = np.exp(a - a.max(1, keepdims=True))
    return (terms / terms.sum(1, keepdims=True))[:, 0].sum()


def log_softmax(v):
    shifted = v - v.max()
    return (shifted - np.log(np.exp(shifted).sum()))[1]


def signs_and_products(u):
    top = u.max()
    up, down = np.exp(-top + u), np.exp(top - u)
    return ((up + -up * (up * down)) * down).sum()


def gradient(graph):
    return adjoint.differentiate(graph, graph.inputs, {0: None})[0]


def any_shift(formula):
    """The proof holds whatever the shift is, and however it would share its cotangent among the elements."""

    def symbol(part):
        return sp.Symbol(f"<{part}>", real=True)

    def weighted(mask):
        (value, condition), rest = mask.args
        assert rest.args == (0, True)
        return symbol(condition) * any_shift(value)

    if isinstance(formula, sp.Max):
        return symbol(formula)
    if isinstance(formula, sp.Piecewise):
        return weighted(formula)
    return formula.func(*map(any_shift, formula.args)) if formula.args else formula


@pytest.mark.parametrize("fn", [log_sum_exp, softmax_by_rows, log_softmax, signs_and_products])
def test_no_gradient_is_lost_with_a_stabilising_shift(fn):
    graph, arguments = traced(fn, backward=False)
    after = stabilise(graph)
    assert any(node.op is STOP_GRADIENT for node in after.nodes)
    for a, b in zip(outputs(gradient(graph), arguments), outputs(gradient(after), arguments), strict=True):
        assert is_zero(any_shift(a) - any_shift(b))


def test_a_shift_that_does_not_cancel_keeps_its_gradient():
    graph, _ = traced(lambda v: np.log(np.exp(v - v.max()).sum()), backward=False)
    assert listing(stabilise(graph)) == listing(graph)
