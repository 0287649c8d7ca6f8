"""Traced values and named sizes in strings, sets and dicts."""

import logging
import string

import numpy as np
import pytest
from helpers import X, close

import gradfuse as gf

NAMES = {"c1": 2.0, "c2": 5.0}
SPELLINGS = [
    lambda k: f"c{k}",
    lambda k: f"c{k:d}",
    lambda k: "c" + str(k),
    lambda k: "c" + repr(int(k)),
    lambda k: "c%d" % k,  # noqa: UP031
    lambda k: "%s%s" % ("c", k),  # noqa: UP031
    lambda k: "c%(k)s" % {"k": k},  # noqa: UP031
    lambda k: "c{}".format(k),  # noqa: UP032
    lambda k: "".join(map(str, ["c", k])),
    lambda k: "c" + str([int(k)])[1],
    lambda k: string.Template("c$k").substitute(k=k),
]


@pytest.mark.parametrize("spell", SPELLINGS)
def test_a_traced_integer_in_a_string_is_a_decision(spell):
    f = gf.compile(lambda x: NAMES.get(spell(np.argmax(x)), 1.0) * x.sum(), X)
    close([f.grad(X)[0], f.grad(-X)[0]], [5, 2])


def test_a_string_that_is_both_printed_and_used():
    def fn(x):
        key = f"c{np.argmax(x)}"
        print(key)
        return NAMES[key] * x.sum()

    f = gf.compile(fn, X)
    close([f.grad(X)[0], f.grad(-X)[0]], [5, 2])


@pytest.mark.parametrize(
    "read",
    [
        lambda n: {3: 2.0}.get(n, 1.0),
        lambda n: n in {2, 3},
        lambda n: len({n, 3}),
        lambda n: [3, 3].count(n),
        lambda n: {(3,): 2.0}.get((n,), 1.0),
        lambda n: NAMES.get(f"c{n - 1}", 1.0),
        lambda n: NAMES.get("c%d" % (n - 1), 1.0),  # noqa: UP031
        lambda n: len(str((n,))),
    ],
)
def test_sizes_as_keys(read):
    with pytest.raises(gf.GradfuseError, match=r"test_text.py:\d+: a concrete size"):
        gf.compile(lambda x: read(len(x)) * x.sum(), gf.spec("n"))
    f = gf.compile(lambda x: read(len(x[x > 0])) * x.sum(), X)
    close([f.grad(X)[0], f.grad(X**2)[0]], [read(2), read(3)])


def test_the_text_of_a_float_is_no_key():
    with pytest.raises(gf.GradfuseError, match="text of a traced float"):
        gf.grad(lambda x: {"0.5": 2.0}.get(f"{x[0]:.1f}", 1.0) * x.sum())(X)


def say(words):
    print(words)


@pytest.mark.parametrize("example", [X, gf.spec("n")])
def test_messages_need_no_values(example, capsys, caplog):
    logger = logging.getLogger("model")

    def fn(x):
        k, total = np.argmax(x), x.sum()
        print(k, len(x), x.shape, f"{k:3d} of {len(x)}: {total:.2f}", "%d %f" % (k, total))  # noqa: UP031
        message = f"best {k}"
        message += " of " + str(len(x))
        say(message)
        logger.warning("best %d of %d: %.3f", k, len(x), total)
        logger.log(logging.ERROR, f"best {k}")
        return total

    f = gf.compile(fn, example)
    assert "guard" not in str(f.graph)
    assert "best <traced i64[]> of " in capsys.readouterr().out
    assert [message[:20] for message in caplog.messages] == ["best <traced i64[]> ", "best <traced i64[]>"]


@pytest.mark.parametrize("bounds", [None, {"n": 8}])
def test_a_table_cut_to_a_named_size(bounds):
    table = np.arange(8.0)
    f = gf.compile(lambda x: x @ table[: len(x)] + np.sum(x * table[1 : len(x) + 1]), gf.spec("n"), max_sizes=bounds)
    close(f.grad(X), [1, 3, 5])
    close(f.grad(np.ones(7)), 2 * np.arange(7) + 1)
    with pytest.raises(ValueError):
        f.grad(np.ones(9))
