"""Random plain-NumPy programs, as source text, on which a change of rounding cannot change much.

Each line is run as it is drawn, and kept only if NumPy accepts it and it keeps the promise of the program's family:

- exact: every finite value is a small multiple of 1/16, so nothing rounds. Ties, zeros, inf and NaN are common.
- smooth: values are moderate, and stay clear of every tie, kink and pole. Central differences apply.
- extreme: values may be huge or tiny. Nothing is summed, and every step is correctly rounded, until the loss.

The arguments lie in memory in any order, and a scalar is of any of the three kinds. Values are also kept in objects,
which the program makes or captures, and which it copies in each of Python's ways.
"""

import contextlib
import copy
import dataclasses
import functools
import linecache
import pickle
import random
import types
import warnings
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

DTYPES = ("float64", "float32", "int64", "int32", "uint8", "bool")
LARGEST = 64
MARGIN = 0.02

# A form is an expression, and after "if" what must hold of its operands. {a}, {b} and {c} are values, {s} is a Python
# scalar, {axis} one axis of {a}, {axes} any reduction's options, and {v}, {i} and {m} index {a}: see `_Fields`.
VIEWS = """
    {a}{v}; {a}{v}; {a}{v}; {a}.T; {a}.transpose({order}); {a}.reshape({reshape}); {a}.ravel(); {a}.reshape(-1); {a}
    np.swapaxes({a}, 0, -1); np.flip({a}, {axis}); np.squeeze({a}); np.expand_dims({a}, {axis}); np.asarray({a})
    {a}.ravel('F'); {a}.reshape({reshape}, order='F'); np.moveaxis({a}, {axis}, 0); np.ascontiguousarray({a})
    np.array_split({a}, 2, {axis})[1]; np.atleast_2d({a}); {a}.ravel('K'); {a}.astype({a}.dtype, copy=False); {a}.real
"""
COPIES = """
    {a}.copy(); {a}.flatten(); {a}{i}; {a}{i}; {a}[{m}]; np.take({a}, {picks}, axis={axis}); np.array({a})
    np.concatenate([{a}, {b}], axis={axis}); np.stack([{a}, {b}], axis={axis}); np.array([{a}, {b}])
    np.roll({a}, {k}, axis={axis}); np.tile({a}, 2); np.repeat({a}, 2, axis={axis}); np.broadcast_to({a}, {shape}) * 1
    np.zeros({shape}); np.zeros({shape}, np.{dtype}); np.zeros_like({a}); np.ones({shape}).T; np.full({shape}, {s})
    np.diag({a}).copy(); np.triu({a}); {a}.astype(np.{dtype}) if castable({a}, '{dtype}'); np.asfortranarray({a})
"""
LAYOUTS = """
    {a}.ravel({o}); {a}.flatten({o}); {a}.reshape({reshape}, order={o}); {a}.copy({o}); np.array({a}, order={o})
    np.asarray({a}, order={o}); np.zeros_like({a}, order={o}); np.ones({shape}, order={o}); np.add({a}, {b}, order={o})
    {a}.astype(np.float64, order={o}, copy=False); np.array({a}, copy={copy}); np.hstack([{a}, {b}]); {a}.T; {a}.T
    np.concatenate([{a}.T, {a}.T], {axis}).ravel(); np.stack([{a}.T, {a}.T], {axis}); np.vstack([{a}, {b}]).reshape(-1)
    {a} * {b}[{b} == np.max({b})] if distinct({b}); np.subtract.reduce({a}, {axis}, initial={s}) if summed()
"""
SCALARS = """
    {z}; {z}; np.array({z}); np.asarray({z}); float({z}); np.float64({z}); np.array({z})[()]; np.atleast_1d({z})
    {a} * {z}; {a} + {z}; {z} * {s}; -{z}; np.where({a} > {s}, {a}, {z}) if apart({a}, {s}); np.ravel({a})[0].item()
    ({z} > 0) + ({z} > 1) if apart({z}, 0) and apart({z}, 1); {a} * isinstance({z}, float); {a} + np.isscalar({z})
"""
DUPLICATES = """
    copy.copy({a}); copy.deepcopy({a}); copy.deepcopy([{a}, {b}])[1]; copy.deepcopy(dict(k={a}))['k']
    dataclasses.asdict(State({a}, {b}))['value']; dataclasses.astuple(State({b}, [{a}]))[1][0]; copy.copy([{a}])[0]
    copy.deepcopy(State({b}, {a})).total; pickle.loads(pickle.dumps({a}))
"""
# `own` and `twin` are objects of the program's, and `held` is one that it captures.
OBJECTS = """
    own = State({a}, {b}); own = State(np.zeros({shape}), {a}); own = State(np.ones({shape}).T, np.zeros(()))
    own.value = {a}; own.add({b}); own.add({b}); own.fill({b}) if separate(own.value, {b}); {new} = own.swap({a})
    {new} = own.scaled; setattr(own, 'total', {a}); twin = own; twin = copy.copy(own); twin = copy.deepcopy(own)
    twin = copy.deepcopy(own); twin = dataclasses.replace(own, total={a}); twin = State(**dataclasses.asdict(own))
    twin = pickle.loads(pickle.dumps(own)); twin.add({b}); twin = copy.deepcopy(held.state)
    held.last = {a}; setattr(held, 'last', {a}); held.table['k'] = {a}; held.log.append({a}); {new} = held.log[-1]
    held.state.fill({b}) if separate(held.state.value, {b}); held.state.add({b}); {new} = held.state.swap({a})
"""
PLACES = "own.value own.total twin.value twin.total held.last held.table['k'] held.state.value held.state.total".split()
ARITHMETIC = """
    {a} + {b}; {a} - {b}; {a} * {b}; {a} * {b}; {a} * {s}; {s} - {a}; {a} + {s}; -{a}; {a} * {a}; {a} ** 2
    {a} / {b} if divisor({b}); {s} / {a} if divisor({a}); {a} / {s} if divisor({s}); {a} * {b} + {c}; -({a} * {b}) * {c}
    abs({a}) if apart({a}, 0); {a} > {b} if apart({a}, {b}); {a} == {b} if apart({a}, {b})
    np.where({a} < {b}, {c}, {s}) if apart({a}, {b}); np.where({m}, {a}, {b}); {a} * ({b} >= {s}) if apart({b}, {s})
"""
TIES = """
    np.maximum({a}, {b}) if apart({a}, {b}); np.minimum({a}, {s}) if apart({a}, {s}); np.sign({a}) if apart({a}, 0)
    np.clip({a}, -1, {b}) if apart({a}, -1) and apart({a}, {b}) and apart({b}, -1)
    {a}.max({axes}) if distinct({a}); np.min({a}, {axes}) if distinct({a}); np.argmax({a}) if distinct({a})
    {a} // 2 if apart({a} / 2, np.rint({a} / 2)); {a} % 2 if apart({a} / 2, np.rint({a} / 2)); np.any({m}, {axes})
"""
SUMS = """
    {a}.sum({axes}); np.sum({a} * {b}, {axes}); ({a} * {b} * {c}).sum({axes}); np.mean({a}, {axes}); {a} @ {b}
    {a} @ {b}.T; {a}.T @ {b}; np.dot({a}, {b}); np.outer({a}, {b}); np.einsum({einsum}, {a}, {b}); np.trace({a})
    np.einsum({einsum}, {a}, {b}); np.cumsum({a}, axis={axis}); {a} - {a}.sum({axis}, keepdims=True); {a} ** 3
"""
CURVES = """
    np.exp({a}); np.tanh({a}); np.sin({a}) * {b}; np.cos({a}); np.log(1 + {a} * {a}); np.sqrt({a} ** 2 + 0.5)
    {a} / (1 + {b} ** 2); np.logaddexp({a}, {b}); np.var({a}, {axes}); {a} ** -2 if divisor({a})
    np.exp({a} - {a}.max({axis}, keepdims=True)) if distinct({a}); np.log(np.exp({a}).sum({axes}))
    np.log(np.exp({a} - {a}.max()).sum()) + {a}.max()
"""
WRITES = """
    {t}{v} = {b} if copied({t}{v}, {b}); {t}{v} = {b} if copied({t}{v}, {b}); {t}{v} = {s} if storable({t}, {s})
    {t}{v} += {b}; {t}{v} *= {b}; {t} += {b}; {t} -= {b}; {t} *= {s}; {t} /= {b} if divisor({b})
    {t}{i} = {b} if separate({t}, {b}); {t}{i} += {b}; {t}[{m}] = {b} if separate({t}, {b})
    {t}[{t} > {s}] = 1 if apart({t}, {s}); {t}[{m}] *= {s}; {t}.T[...] = {b} if copied({t}.T, {b})
    np.add({b}, {c}, out={t}); np.multiply({t}, {b}, out={t}); np.negative({b}, out={t}{v})
    np.subtract({b}, {c}, out={t}, where={m}); {t}.reshape(-1)[::2] *= {s}; {t}.ravel()[-1:] += {b}
    {t}.fill({s}) if storable({t}, {s}); np.copyto({t}, {b}, where={t} > 0) if separate({t}, {b}) and apart({t}, 0)
    {t}[0], {t}[-1] = {t}[-1], {t}[0]; {t}{v}[-1] -= {b}; {t} **= 2; {t}.flat[::2] = {s} if storable({t}, {s})
"""
SCALAR_WRITES = """
    {z} += {s}; {z} *= {s}; {z} -= {b}; {z}[...] = {b} if storable({z}, {b}); {z}[()] = {s} if storable({z}, {s})
"""
SUMMING_WRITES = """
    np.sum({b}, 0, None, {t}) if storable({t}, {b}) and separate({t}, {b})
    np.add.at({t}, {picks}, {b}) if separate({t}, {b}) and fits({t}[{picks}], {b})
    np.sum({b}, axis=0, out={t}) if fits({t}, {b}[0])
    np.subtract.at({t}, {picks}, 1) if {t}.dtype != bool; np.matmul({b}, {c}, out={t}) if fits({t}, {b} @ {c})
    for i in range({k}): {t} = {t} * 0.5 + {b}; for i in range(len({t})): {t}[i] = {b} * i if storable({t}, {b})
    for i in range(1, len({t})): {t}[i] += {t}[i - 1] * {s}; for row in {b}: {t} = {t} - row
    for i in range(len({t})): {t}[i] = {t}[i] - {b}[i] if storable({t}, {b})
"""
# With over 48 scalar operations, the generated code holds float64 scalars as Python floats.
LONG_LOOP = "for i in range(17): {t} = (({t} + {b}) - {b} * 2) + {b}"
LOSSES = "np.sum({x}); np.sum({x} * {x}); np.sum({x} * {w}); np.sum({x} * {w}); np.sum(np.tanh({x} / 4) * {w})"
EXTREME_LOSSES = (
    "np.sum(np.exp({x})); np.sum(np.log({x})); np.sum({x} ** -2.0); np.sum(np.sin({x})); np.sum({x} ** 3.0)"
)


def _forms(*tables):
    return [form.strip() for table in tables for line in table.strip().splitlines() for form in line.split(";")]


EXPRESSIONS = {
    "exact": (VIEWS, COPIES, ARITHMETIC, TIES, SUMS),
    "smooth": (VIEWS, COPIES, ARITHMETIC, TIES, SUMS, CURVES),
    "extreme": (VIEWS, COPIES, ARITHMETIC + "np.sqrt({a}); np.sqrt({a})"),
}
STATEMENTS = {family: _forms(WRITES, *[SUMMING_WRITES] * (family != "extreme")) for family in EXPRESSIONS}


@dataclass
class State:
    value: object
    total: object

    def add(self, amount):
        self.total += amount

    def fill(self, values):
        self.value[...] = values

    def swap(self, new):
        old, self.value = self.value, new
        return old

    @property
    def scaled(self):
        return self.value * 2


def _namespace(shape):
    """A program's globals, with what it captures as that is before any call."""
    held = types.SimpleNamespace(state=State(np.ones(shape), 0.5), table={}, log=[])
    return {"np": np, "copy": copy, "dataclasses": dataclasses, "pickle": pickle, "State": State, "held": held}


class Line(NamedTuple):
    code: str
    condition: str = ""


class Rejected(Exception):
    """NumPy refuses a line, or rounding could change what it does."""


@dataclass
class Program:
    family: str
    arguments: dict
    lines: list  # each `Line` that starts with "loss" adds a term to it
    returned: list  # the names of the values that come back beside the loss
    small_thresholds: bool
    named_size: bool
    held_shape: tuple = ()

    @property
    def source(self):
        body = ["loss = 0.0", *(line.code for line in self.lines), f"return loss, [{', '.join(self.returned)}]"]
        return f"def program({', '.join(self.arguments)}):\n" + "".join(f"    {line}\n" for line in body)

    def function(self):
        """With its text where tracing looks for it, and with captured objects of its own."""
        source, name, namespace = self.source, f"<random program {hash(self.source):x}>", _namespace(self.held_shape)
        linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
        exec(compile(source, name, "exec"), namespace)
        return namespace["program"]

    def fresh_arguments(self):
        return [value.copy("K") if isinstance(value, np.ndarray) else value for value in self.arguments.values()]

    def sibling(self):
        """The same program on the same values, in other layouts and as other kinds of scalar."""
        rng = random.Random(self.source)
        return dataclasses.replace(self, arguments={name: _stored(rng, x) for name, x in self.arguments.items()})

    def __str__(self):
        values = "".join(f"{name} = {_literal(value)}\n" for name, value in self.arguments.items())
        settings = f"small_thresholds={self.small_thresholds}, held_shape={self.held_shape}"
        return f"# {self.family}, {settings}\n{values}{self.source}"


def _literal(value):
    if not isinstance(value, np.ndarray):
        return repr(value)
    text = f"np.array({value.ravel().tolist()}, '{value.dtype}').reshape({value.shape})"
    order = np.argsort([-stride for stride in value.strides], kind="stable")
    back = np.argsort(order).tolist()
    return text if value.flags.c_contiguous else f"{text}.transpose({order.tolist()}).copy().transpose({back})"


@functools.lru_cache(maxsize=256)
def _compiled(text, mode):
    return compile(text, "<line>", mode)


class Run:
    """A program's lines so far, run in NumPy. Its public methods are the conditions of the forms."""

    def __init__(self, program):
        self.family, self.single, self._has_objects = program.family, False, bool(program.held_shape)
        self.values = dict(zip(program.arguments, program.fresh_arguments()), loss=0.0)
        conditions = ("apart", "distinct", "divisor", "castable", "storable", "separate", "copied", "fits", "summed")
        self._globals = _namespace(program.held_shape) | {name: getattr(self, name) for name in conditions}
        self._inspect()
        for line in program.lines:
            self.step(line)

    def step(self, line):
        try:
            with warnings.catch_warnings(action="error"), np.errstate(all="ignore"):
                if line.condition and not eval(_compiled(line.condition, "eval"), self._globals, self.values):
                    raise Rejected
                exec(_compiled(line.code, "exec"), self._globals, self.values)
                self._inspect()
        except (ArithmeticError, AttributeError, LookupError, NameError, TypeError, ValueError, Warning) as error:
            raise Rejected from error

    def operands(self):
        """What a line can read or write, by its text: the numeric variables, after what the objects hold."""
        found = {}
        for place in PLACES if self._has_objects else ():
            with contextlib.suppress(AttributeError, KeyError, NameError):
                found[place] = eval(_compiled(place, "eval"), self._globals, self.values)
        return found | {name: x for name, x in self.values.items() if name not in ("loss", "i", "row", "own", "twin")}

    def _inspect(self):
        for name, value in (self.operands() | {"loss": self.values["loss"]}).items():
            x = np.asarray(value)
            if x.dtype.name not in DTYPES or x.size > 150 or x.ndim > 4:
                raise Rejected
            self.single |= x.dtype == np.float32
            if self.family == "extreme" or name == "loss":
                continue
            x = x[np.isfinite(x)] * 16.0 if self.family == "exact" else x * 16.0
            if not (abs(x) <= 16 * LARGEST).all() or (self.family == "exact" and (x != np.rint(x)).any()):
                raise Rejected

    def summed(self):
        return self.family != "extreme"

    def apart(self, a, b):
        return self.family != "smooth" or np.all(abs(np.subtract(a, b, dtype=float)) > MARGIN)

    def distinct(self, a):
        return self.family != "smooth" or np.all(np.diff(np.sort(np.ravel(a) * 1.0)) > MARGIN)

    def divisor(self, a):
        """The sign of a zero that comes from a sum or a tie is anyone's guess."""
        return self.family == "extreme" or not np.any(abs(np.asarray(a, float)) < 0.25)

    def castable(self, a, dtype):
        if np.dtype(dtype).kind == "f" or np.asarray(a).dtype.kind != "f":
            return True
        return np.all((a >= 0) & (a < 100)) and self.apart(a, np.rint(a))

    def storable(self, target, value):
        return target.dtype.kind == "f" or np.asarray(value).dtype.kind != "f"

    def separate(self, target, value):
        """Empty values are left out, since NumPy does not check their shapes."""
        return np.size(value) and self.storable(target, value) and not np.may_share_memory(target, value)

    def copied(self, target, value):
        """NumPy copies a source that overlaps its target, except between two strides along one axis."""
        alike = np.ndim(target) != 1 or np.asarray(value).strides[-1:] == target.strides
        return self.storable(target, value) and (alike or self.separate(target, value))

    def fits(self, target, value):
        return np.broadcast_shapes(target.shape, np.shape(value)) == target.shape and target.dtype == value.dtype


class _Fields(dict):
    """The fields of one form, each drawn when it is first needed. Indices suit the first operand."""

    def __init__(self, rng, values, lengths, family):
        self.rng, self.values, self.lengths, self.family = rng, values, lengths, family
        self.names = list(values)
        first = self._name()
        self.dims = np.shape(values[first])
        self.update(a=first, t=first)

    def __missing__(self, key):
        value = self[key] = getattr(self, f"_{key}")()
        return value

    def _name(self):
        return self.rng.choice(self.names[-3:] if self.rng.random() < 0.5 else self.names)

    def _z(self):
        """A scalar of any kind, if there is one."""
        return self.rng.choice([name for name in self.names if not np.ndim(self.values[name])] or self.names)

    def _o(self):
        return repr(self.rng.choice("CFFfKkAc"))

    def _copy(self):
        return self.rng.choice(["None", "True", "np._CopyMode.IF_NEEDED", "np._CopyMode.ALWAYS"])

    def _b(self):
        name = self._name()
        shape = np.shape(self.values[name])
        return name + self.rng.choice(["", "", "", "", ".T", self._v(shape), "[..., None]"]) if shape else name

    _c = _b

    def _s(self):
        special = ["np.inf", "-0.0"] * (self.family != "smooth") + ["1e300", "1e-300"] * (self.family == "extreme")
        return self.rng.choice(["0", "1", "2", "-1", "3", "0.0", "1.0", "0.5", "-1.5", "2.0", "True", *special])

    def _k(self):
        return self.rng.randint(1, 3)

    def _dtype(self):
        return self.rng.choice(DTYPES + DTYPES[:2])

    def _axis(self):
        return self.rng.randrange(-len(self.dims), len(self.dims)) if self.dims else 0

    def _axes(self):
        some = tuple(axis for axis in range(len(self.dims)) if self.rng.random() < 0.6)
        return f"axis={self.rng.choice([None, some, self._axis(), self._axis()])}, keepdims={self.rng.random() < 0.4}"

    def _order(self):
        return self.rng.sample(range(len(self.dims)), len(self.dims))

    def _shape(self):
        return self.rng.choice([self.dims, (self.lengths[0], *self.dims), _shape(self.rng, self.lengths)])

    def _reshape(self):
        return self.rng.choice([self.dims[::-1], (-1, *self.dims[-1:]), (*self.dims[:1], -1), (2, -1), (1, *self.dims)])

    def _v(self, shape=None):
        """A basic index."""
        items = []
        for size in self.dims if shape is None else shape:
            spans = [":", ":", ":", "1:", ":-1", "::2", "::-1", "1::2", ":1", "-2::-2", "2:1", "1:3"]
            items.append(str(self._pick(size)) if self.rng.random() < 0.3 else self.rng.choice(spans))
            items += ["None"] * (self.rng.random() < 0.07)
        items = items[: self.rng.randint(1, 4)]
        return f"[{', '.join(['...'] * (not items or self.rng.random() < 0.1) + items)}]"

    def _pick(self, size):
        return self.rng.randrange(-size, size) if size else 0

    def _picks(self, axis=0, count=None):
        size = self.dims[axis] if self.dims else 0
        return [self._pick(size) for _ in range(count or self.rng.choice(self.lengths) or 1)]

    def _i(self):
        """An index with integer arrays, which often repeat."""
        count = self.rng.choice(self.lengths) or 1
        first, last = self._picks(0, count), self._picks(-1, count)
        forms = [f"{first}", f"..., {last}", f"{first}, ..., {last}", f"np.array({first})[:, None], {last}"]
        return f"[{self.rng.choice([*forms, f'{first}, ::-1', f'0, ..., {last}', self._name()])}]"

    def _m(self):
        """A mask, constant or computed."""
        if self.family != "smooth" and self.rng.random() < 0.5:
            return f"{self['a']} > 0"
        shape = self.dims[: self.rng.randint(1, 4)]
        return f"np.array({[self.rng.randint(0, 1) for _ in range(int(np.prod(shape)))]}, bool).reshape({shape})"

    def _einsum(self):
        self["b"] = self._name()
        shapes = self.dims, np.shape(self.values[self["b"]])
        pool = {size: "abcdefghijklmnop"[2 * i : 2 * i + 2] for i, size in enumerate(sorted({*shapes[0], *shapes[1]}))}
        left, right = ("".join(self.rng.choice(pool[size]) for size in shape) for shape in shapes)
        labels = sorted({*left, *right})
        return repr(f"{left},{right}->{''.join(self.rng.sample(labels, self.rng.randint(0, len(labels))))}")


def _shape(rng, lengths):
    n, m = lengths
    return rng.choice([(n, m), (n, m), (n, m), (m,), (n,), (n, 1), (1, m), (m, m), (m, n), (n, 2, m), (n, 1, m), ()])


def _argument(rng, family, shape, dtype, special):
    grid = [-2, -1.5, -1, -0.5, -0.0, 0.0, 0.5, 1, 1, 2, 3] + [np.inf, -np.inf, np.nan] * special
    if family == "extreme":
        huge = 2.0 ** (80 if dtype == "float32" else 600)
        grid += [huge, -huge, 1 / huge, -1 / huge]

    def element():
        if not dtype.startswith("float"):
            return rng.randint(-2 if dtype.startswith("int") else 0, 1 if dtype == "bool" else 3)
        return rng.uniform(-2, 2) if family == "smooth" else rng.choice(grid)

    array = np.array([element() for _ in range(int(np.prod(shape)))], dtype).reshape(shape)
    return _stored(rng, array)


def _stored(rng, value):
    """A value with its axes in some order in memory, or as some kind of scalar."""
    array = np.array(value)
    if not array.ndim:
        return rng.choice([array, array[()], array.item() if array.dtype == np.float64 else array[()]])
    axes = list(range(array.ndim))
    order = rng.choice([axes, axes, axes[::-1], rng.sample(axes, len(axes))])
    return array.transpose(order).copy().transpose(np.argsort(order)).copy("K")


def generate(seed):
    rng = random.Random(seed)
    family = rng.choice(["exact", "exact", "exact", "smooth", "smooth", "extreme"])
    lengths = rng.choice([0, 1, 2, 3, 3, 4, 4, 5, 5, 7, 7]), rng.choice([0, 1, 1, *[2, 3, 4] * 5])
    floats = rng.choice([["float64"], ["float64"], ["float32"], ["float32", "float64"]])
    special = rng.random() < 0.3
    dtypes = [rng.choice(floats), rng.choice(floats), rng.choice(floats * 2 + list(DTYPES[2:]))]
    arguments = {name: _argument(rng, family, _shape(rng, lengths), t, special) for name, t in zip("xyz", dtypes)}
    long = rng.random() < 0.2
    if long and rng.random() < 0.6:
        arguments["y"] = rng.choice([float, np.float64])(_argument(rng, family, (), "float64", special))
        arguments["z"] = _argument(rng, family, (), dtypes[2], special)
    themes = {table for table in (LAYOUTS, SCALARS, OBJECTS) if rng.random() < 0.3}
    if SCALARS in themes:
        arguments["y"] = _argument(rng, family, (), "float64", special)
    held_shape = (_shape(rng, lengths) or (1,)) if OBJECTS in themes else ()
    program = Program(family, arguments, [], [], rng.random() < 0.5, rng.random() < 0.3, held_shape)
    run = Run(program)

    def attempt(form, **fields):
        nonlocal run
        drawn = _Fields(rng, run.operands(), lengths, family)
        drawn.update(fields)
        if not drawn.dims and any(part in form for part in ("axis}", "{m}")):
            return False  # NumPy lets some functions name an axis that a scalar lacks, and gradfuse does not
        if ".f" in form and "{t}" in form and isinstance(drawn.values[drawn["t"]], np.generic):
            return False  # `fill` and `flat` change nothing in a NumPy scalar, and gradfuse refuses them
        line, before = Line(*form.format_map(drawn).split(" if ")), dict(run.values)
        try:
            run.step(line)
        except Rejected:
            if form.startswith(("v", "loss")):
                run.values = before
            else:
                run = Run(program)  # the line may have written to an array
            return False
        program.lines.append(line)
        return True

    if long:
        attempt("p = np.float64(x.ravel()[0])")
        attempt("q = np.float64(np.ravel(y)[-1])")
        attempt(LONG_LOOP, t="p", b="q")
    # Each program has its own mix, since some faults need a long run of one kind of step.
    extra = [LAYOUTS] * 2 * (LAYOUTS in themes) + [SCALARS] * 2 * (SCALARS in themes) + [DUPLICATES] * bool(themes)
    expressions = _forms(*rng.choices(EXPRESSIONS[family], k=3), *extra)
    statements = STATEMENTS[family] + _forms(SCALAR_WRITES) * 6 * (SCALARS in themes)
    writing = rng.choice([0.3 if themes else 0, 0.2, 0.6])
    if OBJECTS in themes:
        attempt(rng.choice(_forms(OBJECTS)[:3]))
    for number in range(rng.randint(3, 14) + 3 * (OBJECTS in themes)):
        form = rng.choice(statements) if rng.random() < writing else f"v{number} = {rng.choice(expressions)}"
        form = rng.choice(_forms(OBJECTS)) if OBJECTS in themes and rng.random() < 0.4 else form
        any(attempt(form, new=f"v{number}") for _ in range(6))

    names = list(run.operands())
    for name in [*names[-2:], *rng.sample(names, 2 + bool(themes))]:
        weights = f"np.arange(np.size({name}), dtype=np.{floats[-1]}).reshape(np.shape({name})) % 3 - 0.5"
        term = rng.choice(_forms(LOSSES, *[EXTREME_LOSSES] * (family == "extreme")))
        attempt(f"loss = loss + {term}", x=name, w=f"({weights})")
    attempt("loss = loss + np.sum(p * q)")
    attempt("loss = loss + np.sum(x[..., None][..., :0])")  # so that the loss is a traced float, whatever came before
    program.returned = rng.sample(names, rng.randint(0, 2))
    return program
