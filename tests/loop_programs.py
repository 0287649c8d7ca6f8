"""Plain Python loops, each a function of an array of `n` rows and three columns. `ROLLED` must become loop nodes."""

import numpy as np

import gradfuse as gf

ROLLED, OTHERS = [], []
TABLE = np.cos(np.arange(300.0)).reshape(100, 3)


def rolls(fn):
    ROLLED.append(fn)
    return fn


def may_not_roll(fn):
    OTHERS.append(fn)
    return fn


@rolls
def stepper(x):
    u = x[:, 0].copy()
    for _ in range(len(x)):
        u[1:-1] += 0.1 * x[0, 1] * (u[2:] - 2 * u[1:-1] + u[:-2])
        u[0] = u[1]
    return np.sum(u**2)


@rolls
def fill_vector(x):
    v = np.zeros(len(x))
    v[0] = x[0, 0]
    for t in range(1, len(x)):
        v[t] = np.tanh(v[t - 1]) + x[t, 1]
    return v @ v


@rolls
def fill_rows(x):
    v = np.ones(x.shape)
    for t in range(1, len(x)):
        v[t] = np.sin(v[t - 1]) * x[t]
    return np.sum(v * x)


@rolls
def fill_columns_backwards(x):
    v = np.ones(x.T.shape)
    for t in reversed(range(len(x) - 1)):
        v[:, t] = np.sin(v[:, t + 1]) * x[t]
    return np.sum(v**2)


@rolls
def fill_several_from_two_back(x):
    a, b = np.ones(len(x)), np.ones(x.shape)
    for t in range(2, len(x)):
        a[t] = 0.5 * a[t - 1] - 0.3 * a[t - 2] * x[t, 0] + b[t - 1, 1]
        b[t] = np.tanh(b[t - 2] * a[t] + b[t - 1] * x[t - 1])
    return a @ a + b.sum()


@rolls
def fill_by_chained_index(x):
    v = np.zeros(x.shape)
    for t in range(1, len(x)):
        v[t][0] = np.sin(v[t - 1][1]) + x[t][0]
        v[t][1] += v[t][0] * x[-t][2]
    return np.sum(v**2)


@rolls
def writes_through_rows(x):
    v = x * 2
    for row in v:
        row *= np.sin(row[0])
    return np.sum(v**2)


@rolls
def rows_of_an_argument(x):
    h = np.zeros(3)
    for row in x:
        h = np.tanh(h @ x[:3] + row)
    return h.sum()


@rolls
def rows_of_a_captured_array(x):
    total = 0.0
    for row in TABLE[: len(x)]:
        total += np.sin(row @ x[0]) ** 2
    return total


@rolls
def enumerate_zip_reversed(x):
    total = 0
    for i, (a, b, c) in enumerate(zip(x, reversed(x), TABLE)):
        total = 0.9 * total + (i + 1) * np.sum(a * b * c)
    return total


@rolls
def append_then_stack(x):
    states, norms, h = [x[0]], [], x[0]
    for row in x:
        h = np.sin(h + row)
        states.append(h)
        norms.append(h @ h)
    return np.sum(np.stack(states, axis=1) ** 2) + np.array(norms) @ x[:, 0]


@rolls
def append_then_sum(x):
    losses = []
    for row in x:
        losses.append(np.sum(np.sin(row) ** 2))
    return sum(losses)


@rolls
def append_then_loop(x):
    states = [x[0]]
    for row in x:
        states.append(np.sin(states[-1] + row))
    total = 0.0
    for state in reversed(states):
        total = 0.5 * total + state @ state
    return total


@rolls
def append_then_concatenate(x):
    parts = []
    for row in x:
        parts.append(np.sin(row))
    return np.sum(np.concatenate(parts) * x.ravel()) + np.sum(np.vstack(parts) ** 2) + np.column_stack(parts)[0, 1]


@rolls
def comprehension(x):
    return np.sum(np.array([np.sin(row) * row[0] for row in x]) ** 2)


@rolls
def generator(x):
    return sum(np.sin(a * b) * c for a, b, c in x)


@rolls
def windows(x):
    out = np.zeros((len(x) - 2, 3))
    for i in range(len(x) - 2):
        out[i] = np.sum(x[i : i + 3] * x[:3], axis=0) + x[i : i + 3 : 2, 0].sum()
    return np.sum(out**2)


@rolls
def varying_constants(x):
    y = x[0]
    for i in range(len(x)):
        y = y + 0.1 * np.cos(0.3 * i) * np.sin(y * i / 9) + TABLE[i] / (i + 1)
    return y @ y


@rolls
def dynamic_programming(x):
    n = len(x)
    d = np.zeros((n + 1, n + 1))
    for i in range(1, n + 1):
        for j in range(1, n + 1):
            d[i, j] = (
                (x[i - 1, 0] - x[j - 1, 1]) ** 2 + 0.3 * np.logaddexp(d[i - 1, j], d[i, j - 1]) - d[i - 1, j - 1] / 9
            )
    return d[n, n]


@rolls
def pair_forces(x):
    forces = np.zeros(x.shape)
    for i in range(len(x)):
        for j in range(len(x)):
            d = np.sin(x[i, 0] - x[j, 1])
            forces[i] += d
            forces[j][1] -= d * d
    return np.sum(forces**2)


@rolls
def nested_total(x):
    total = 0.0
    for a in x:
        for b in x:
            total += np.sin(a @ b)
    return total


@rolls
def nested_lists(x):
    return np.sum(np.array([[np.sin(a @ b) for b in x] for a in x]) ** 2)


@rolls
def short_inner_loop(x):
    v = np.zeros(x.shape)
    for i in range(1, len(x)):
        for j in range(3):
            v[i, j] = np.sin(v[i - 1, (j + 1) % 3]) + x[i, j]
    return np.sum(v**2)


@rolls
def odd_first_and_last(x):
    h = x[0]
    for i, row in enumerate(x):
        if i == 0:
            h = h * 2
        h = np.sin(h + row)
        if i == len(x) - 1:
            h = h**2
    return h.sum()


@rolls
def breaks(x):
    h = x[0]
    for i in range(1000):
        h = np.sin(h) + x[i]
        if i == len(x) - 1:
            break
        h = h * 0.9
    return h.sum()


@may_not_roll
def while_loop(x):
    h, i = x[0], 0
    while i < len(x):
        h = np.sin(h) + x[i]
        i += 1
    return h.sum()


@rolls
def swaps(x):
    a, b, c = x[0], x[1], x[2]
    for row in x:
        a, b, c = b, c, np.sin(a) + b * row
    return a @ b + c.sum()


@rolls
def swapped_buffers(x):
    old, new = x[:, 0].copy(), x[:, 1].copy()
    for _ in range(len(x)):
        new[1:-1] = 0.5 * (old[2:] + old[:-2]) * np.cos(old[1:-1])
        old, new = new, old
    return old @ new


@rolls
def aliased_carries(x):
    a = b = x[0] * 1.5
    for row in x:
        a = b = np.sin(a * b + row)
        a += row
    return a @ b


@rolls
def leaves_at_some_steps(x):
    h, kept = x[0], {}
    for i, row in enumerate(x):
        h = kept[i] = np.sin(h + row)
    return kept[2] @ kept[5] + kept[len(x) - 2].sum()


@rolls
def snapshots(x):
    h, kept = x[0], []
    for i, row in enumerate(x):
        h = np.sin(h + row)
        if i % 2:
            kept.append(h)
    return np.sum(np.array(kept) ** 2)


@rolls
def guarded(x):
    h = x[0]
    for row in x:
        if row @ row < 100:
            h = np.sin(h + row)
    return h.sum()


@rolls
def int_and_bool_carries(x):
    count, seen, total = 0, False, 0.0
    for row in x:
        seen = np.logical_or(seen, row[0] > 0.5)
        count = count + (row[1] > 0)
        total = total + np.where(seen, row[2] ** 2, row[0]) * count + row[count % 3]
    return total


@rolls
def masked_writes(x):
    h = x[0].copy()
    for row in x:
        h = h + row
        h[h < 0] = 0.1
    return h @ h


@gf.custom_vjp
def cube(x):
    return x**3


cube.defvjp(lambda x: (x**3, x), lambda x, g: (3 * x**2 * g,))


@rolls
def custom_rule(x):
    h = x[0]
    for row in x:
        h = np.sin(cube(h) + row)
    return h.sum()


@rolls
def discards_inside(x):
    h = x[0]
    for row in x:
        h = np.sin(h) + np.where(row > 0, np.sqrt(row), row)
    return h.sum()


@rolls
def discards_after(x):
    roots = np.array([np.sqrt(row) * row[0] for row in x])
    return np.sum(np.where(x > 0, roots, 0.0))


@rolls
def discards_a_carry(x):
    h, bad = x[0], x[1]
    for row in x:
        h = np.sin(h + row)
        bad = np.log(bad * h)
    return h.sum() + np.where(np.isnan(bad), 0.0, bad).sum()


@rolls
def unused_carry(x):
    h, unused = x[0], x[1]
    for row in x:
        h = np.sin(h + row)
        unused = np.sqrt(unused - h)
    return h.sum()


@rolls
def discards_the_last_step(x):
    total, root = 0.0, 1.0
    for i in range(len(x)):
        total = total + root
        root = np.sqrt(x[i, 0] ** 2 * (len(x) - 1.0 - i))
    return total


@rolls
def linear_algebra(x):
    p = np.eye(3)
    for row in x:
        values, vectors = np.linalg.eigh(p + np.outer(row, row) + np.diag([1.0, 2.0, 4.0]))
        p = np.linalg.solve(np.eye(3) * 9 + p, vectors * values @ vectors.T + p)
        p = p + p.T
    return p.sum()


@may_not_roll
def value_dependent_sizes(x):
    total = 0.0
    for row in x:
        total = total + np.sum(row[row > 0] ** 2)
    return total


@may_not_roll
def growing_slices(x):
    v = np.ones(len(x))
    for i in range(1, len(x)):
        v[i] = np.sin(v[:i] @ x[:i, 0])
    return v.sum()


@may_not_roll
def triangle(x):
    total = 0.0
    for i in range(len(x)):
        for j in range(i):
            total += np.sin(x[i] @ x[j])
    return total


@may_not_roll
def alternating(x):
    h = x[0]
    for i, row in enumerate(x):
        h = np.sin(h + row) if i % 2 else h * np.cos(row)
    return h.sum()


@may_not_roll
def three_levels(x):
    out = np.zeros((9, 9))
    for i in range(9):
        for j in range(9):
            for k in range(9):
                out[i, j] += x[i, k % 3] * x[j + k // 3, 1] * x[k, 2]
    return np.sum(out**2)
