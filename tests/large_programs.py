"""Random programs on arrays that are large enough for blocks, threads, vector tails and matrix kernels.

Each line is run as it is proposed, at two lengths of the leading axis, and kept if NumPy accepts it. Only values that
were moved and never rounded decide a mask or a maximum's gradient, so that rounding cannot flip a choice.
"""

import dataclasses
import math
import random

import numpy as np
import scipy.special

import gradfuse as gf

LONG = [97, 127, 256, 257, 509, 1000, 1023, 1031, 2049, 4099]
MEDIUM = [15, 16, 17, 23, 31, 33, 48, 63, 65, 130, 263]
SHORT = [1, 2, 3, 4, 5, 7, 8, 9, 12]
MOST_ELEMENTS = 400_000
PARAMETERS = "x", "w", "b", "z", "rows", "columns", "mask"
ARGNUMS = 0, 1, 2, 3
SCOPE = {"np": np, "gf": gf, "special": scipy.special, "windows": np.lib.stride_tricks.sliding_window_view}


@dataclasses.dataclass(frozen=True)
class Program:
    seed: int
    lengths: tuple  # of the leading axis; the second serves a named size
    widths: tuple
    dtype: str
    named: bool
    budgeted: bool
    lines: tuple = ()
    terms: tuple = ()
    returned: tuple = ()

    def arguments(self, which=0):
        rng, n, (m, k) = np.random.default_rng(self.seed), self.lengths[which], self.widths
        floats = [rng.uniform(-1, 1, shape).astype(self.dtype) for shape in [(n, m), (m, k), (m,), (n, k, 3)]]
        rows, columns = rng.integers(-n, n, n), rng.integers(-m, m, k + 2).astype(np.int32)
        return [*floats, rows, columns, rng.random((n, m)) < 0.6]

    def specs(self):
        named = {"x", "z", "rows", "mask"} if self.named else ()
        pairs = zip(PARAMETERS, self.arguments())
        return [gf.spec(("n", *x.shape[1:]), x.dtype) if name in named else x for name, x in pairs]

    def source(self):
        result = f"return {' + '.join(self.terms)}, [{', '.join(self.returned)}]"
        body = "\n".join([*self.lines, result]).replace("\n", "\n    ")
        return f"def program({', '.join(PARAMETERS)}):\n    {body}\n"

    def function(self):
        scope = dict(SCOPE)
        exec(self.source(), scope)
        return scope["program"]

    def __str__(self):
        return f"{dataclasses.replace(self, lines=(), terms=(), returned=())!r}\n{self.source()}"


class Builder:
    """Each proposal gives the text that sets `v`. One that starts with `=` only moves elements."""

    def __init__(self, rng, program):
        self.rng, self.choice, self.lines = rng, rng.choice, []
        self.scopes = [SCOPE | dict(zip(PARAMETERS, program.arguments(i))) for i in range(1 + program.named)]
        self.floats, self.exact = ["z", "b", "w", "x"], {"x", "w", "b", "z"}

    def shape(self, text, which=0):
        return np.shape(eval(text, self.scopes[which]))

    def shapes(self, text):
        return [self.shape(text, which) for which in range(len(self.scopes))]

    def pick(self, ndim=1, exact=False):
        names = [v for v in self.floats if len(self.shape(v)) >= ndim and (v in self.exact or not exact)]
        return self.choice(names[-3:] if self.rng.random() < 0.6 else names)

    def axis(self, a):
        return self.rng.randrange(len(self.shape(a)))

    def along(self, axis, item):
        return f"[{':, ' * axis}{item}]"

    def disguised(self, a):
        """The same shape, in another order."""
        if not self.shape(a) or self.rng.random() < 0.6:
            return a
        axis, shift = self.axis(a), self.choice([1, -1, 2, -5, 40])
        return self.choice([a + self.along(axis, "::-1"), f"np.roll({a}, {shift}, {axis})"])

    def partner(self, a, exact=False):
        """Another value that broadcasts to the shape of `a`."""
        found, targets = [], self.shapes(a)
        for name in self.exact & set(self.floats) if exact else self.floats:
            views = [name, f"{name}.T", f"{name}[..., None]", f"{name}[:, None]", f"{name}[..., :1]", f"{name}[-1]"]
            for view in views if self.shape(name) else views[:1]:
                if all(fits(own, target) for own, target in zip(self.shapes(view), targets)):
                    found.append(view)
        return self.disguised(self.choice(sorted(found) or ["b[0]"]))

    def condition(self, a):
        first, second = self.partner(a, exact=True), self.partner(a, exact=True)
        choices = [f"({first} > 0.25)", f"(({first} < 0.5) & ~({second} < -0.5))", f"({first} >= {second})"]
        return self.choice(choices + ["mask", "(mask | (x > 0.5))"] * (self.shapes(a) == self.shapes("mask")))

    def elementwise(self):
        a = self.disguised(self.pick(0))
        b = self.partner(a)
        unary = [f"np.tanh({a})", f"np.exp(-{a} ** 2)", f"np.log1p({a} * {a})", f"special.erf({a})", f"np.cos({a})"]
        binary = [f"{a} * {b}", f"{a} - 0.5 * {b}", f"{a} / (2 + {b} ** 2)", f"np.sin({a} + {b})", f"{a} + {b}"]
        rare = [f"np.logaddexp({a}, {b})", f"np.arctan({a})", f"np.sqrt(1 + {a} ** 2) * {b}", f"special.expit({a})"]
        return "v = " + self.choice(unary + binary * 2 + rare)

    def masked(self):
        a, exact = self.pick(), self.pick(exact=True)
        condition, b = self.condition(a), self.partner(a)
        return self.choice(
            [
                f"v = np.where({condition}, {a}, {b})",
                f"v = {a} * {condition}",
                f"v = np.maximum({exact}, {self.partner(exact, exact=True)})",
                f"v = np.where({exact} > 0.1, np.log({exact}), {self.partner(exact)})",
                f"v = {a}.copy()\nv[np.broadcast_to({condition}, v.shape)] = 0.5",
                f"v = {a} + np.sum({a}[np.broadcast_to({condition}, {a}.shape)] ** 2) / {a}.size",
            ]
        )

    def integers(self):
        a = self.pick()
        condition, axis = f"np.broadcast_to({self.condition(a)}, {a}.shape)", self.axis(a)
        whole = f"({self.partner(a, exact=True)} * 64).astype(np.{self.choice(['int32', 'int64'])})"
        counts = [
            f"{condition}.sum({axis}, keepdims=True) % 3",
            f"{condition}.{self.choice(['any', 'all'])}({axis}, keepdims=True)",
            f"{whole} // 7 % 3",
            f"abs({whole}).astype(np.uint8) * np.uint8(9) & 3",
            f"np.arange({a}.shape[-1]) % 5 - 2",
        ]
        return f"v = {a} * ({self.choice(counts)}).astype({a}.dtype)"

    def cast(self):
        a = self.pick(exact=True)
        other = self.choice(["float64", "float32"])
        return self.choice([f"v = ({a}.astype(np.float64) ** 2).astype(x.dtype)", f"=v = {a}.astype(np.{other})"])

    def view(self):
        a = self.pick()
        ndim, axis = len(self.shape(a)), self.axis(a)
        item = self.choice(["1:", ":-1", "::2", "1::3", "::-1", "-2::-2", "2:-3", ":5", "-9:", "0", "-1", "None"])
        size = self.shape(a)[-1]
        factor = self.choice([d for d in range(1, 17) if size % d == 0])
        views = [
            *[a + self.along(axis, item)] * 3,
            f"{a}.transpose({self.rng.sample(range(ndim), ndim)})",
            f"{a}.T",
            f"{a}.reshape(-1)",
            f"{a}.reshape(-1, {a}.shape[-1])",
            f"{a}.reshape({a}.shape[::-1])",
            f"{a}.reshape(*{a}.shape[:-1], {factor}, {size // factor})",
            f"np.roll({a}, {self.choice([1, -3, 8, 1000])}, {self.choice([axis, None])})",
            f"np.broadcast_to({a}, ({self.choice(SHORT)}, *{a}.shape))",
            f"windows({a}, {self.choice([2, 3, 5, 9])}, axis={axis})",
        ]
        return "=v = " + self.choice(views)

    def join(self):
        a = self.pick()
        axis, b = self.axis(a), f"np.broadcast_to({self.partner(a)}, {a}.shape)"
        part = b + self.along(axis, self.choice([":", ":1", "::2", "3:"]))
        return self.choice(
            [
                f"v = np.concatenate([{a}, {part}], {axis})",
                f"v = np.concatenate([{part}, np.sin({a}), {part}], {axis})",
                f"v = np.stack([{a}, {b}, {a} * {b}], {self.choice([0, axis, -1])})",
                f"v = np.pad({a}, {self.choice([1, 2])})",
            ]
        )

    def overlapping(self, name, shape):
        axis = self.rng.randrange(len(shape))
        pairs = [("1:", ":-1"), (":-1", "1:"), ("2:", ":-2"), (":", "::-1"), ("1::2", ":-1:2"), ("0", "-1"), (":", ":")]
        target, source = (name + self.along(axis, item) for item in self.choice(pairs))
        left, middle, right = (name + self.along(axis, item) for item in (":-2", "1:-1", "2:"))
        value = self.choice([source, f"0.5 * {source}", f"np.sin({source})"])
        stencil = f"{middle} += 0.2 * ({left} + {right} - 2 * {middle})"
        return self.choice([f"{target} = {value}", f"{target} += {value}", f"{target} *= np.cos({source})", stencil])

    def update(self):
        a = self.pick()
        lines = [self.overlapping("v", self.shape(a)) for _ in range(self.rng.randint(1, 3))]
        return "\n".join([self.choice([f"v = {a}.copy()", f"v = np.tanh({a})"]), *lines])

    def stencil(self):
        a, reach, step = self.pick(), self.choice([1, 2, 2, 4, 11]), self.choice([1, 1, 1, 2])
        axes = [axis for axis, size in enumerate(self.shape(a)) if size > reach and self.rng.random() < 0.7]

        def shifted():
            starts = [self.rng.randint(0, reach) if axis in axes else None for axis in range(len(self.shape(a)))]
            return f"{a}[{', '.join(':' if i is None else f'{i}:{i - reach or None}:{step}' for i in starts)}]"

        return f"v = np.sin({shifted()} - {shifted()}) * {shifted()} + {shifted()} ** 2"

    def pairwise(self):
        a, few = self.pick(), self.choice([3, 17, 100])
        return f"v = np.exp(-(({a}[:, None] - {a}[:{few}]) ** 2)).sum({self.choice([0, 1, -1])})"

    def indexed(self):
        a = self.pick()
        axis = self.axis(a)
        size = f"{a}.shape[{axis}]"
        index = self.choice(
            ["rows", "columns", f"rows % {size}", f"columns % {size}", f"(rows[:, None] + [0, 1]) % {size}"]
        )
        place = self.choice([self.along(axis, index)] * 3 + [f"[rows % len({a}), rows[::-1] % {a}.shape[-1]]"])
        key, start = f"np.s_{place}", self.choice([f"np.zeros_like({a})", f"np.cos({a})"])
        return self.choice(
            [
                f"=v = {a}{place}",
                f"v = np.tanh({a}{place}) * 2",
                f"v = {start}\nnp.add.at(v, {key}, np.sin({a}{place}))",
                f"v = {a}.copy()\nv{place} = np.sin({a}{place}[::-1])",
                f"v = {a}.copy()\nv{place} += v{place}",
                f"v = np.bincount(rows % {self.choice(MEDIUM)}, x[:, -1], 263).astype(x.dtype)",
            ]
        )

    def reduction(self):
        a, exact = self.pick(), self.pick(exact=True)
        ndim, axis = len(self.shape(a)), self.axis(a)
        axes = self.choice([axis, axis, None, tuple(self.rng.sample(range(ndim), min(ndim, 2)))])
        options = f"{axes}, keepdims={self.choice([True, False])}"
        return "v = " + self.choice(
            [
                f"{a}.sum({options})",
                f"({a} * {self.partner(a)}).sum({options})",
                f"{a} - {a}.mean({axes}, keepdims=True)",
                f"{a}.var({options})",
                f"{exact}.{self.choice(['max', 'min'])}({self.choice([self.axis(exact), None])})",
                f"np.exp({a} - gf.stop_gradient({a}.max({axes}, keepdims=True)))",
                f"special.logsumexp({a}, {axis})",
                f"special.softmax({a}, {axis})",
            ]
        )

    def product(self):
        a, b = (self.choice(["{}", "{}", "{}.T", "{}[::2]", "{}[..., 1:]"]).format(self.pick()) for _ in range(2))
        a, b = self.disguised(a), self.disguised(b)
        left, right = list("abcdefg"[: len(self.shape(a))]), list("pqrstuv"[: len(self.shape(b))])
        first, second = list(zip(*self.shapes(a))), list(zip(*self.shapes(b)))
        for j, size in enumerate(second):
            free = [label for label, own in zip(left, first) if own == size and label not in right]
            if free and self.rng.random() < 0.8:
                right[j] = self.choice(free)
        shared = [label for label in left if label in right]
        summed = self.rng.sample(shared, self.rng.randint(1, len(shared)))
        kept = [label for label in dict.fromkeys(left + right) if label not in summed]
        if self.rng.random() < 0.4:
            self.rng.shuffle(kept)
        lengths = dict(zip(left + right, map(max, first + second)))
        if math.prod(lengths[label] for label in kept) > MOST_ELEMENTS or math.prod(lengths.values()) > 5e7:
            raise ValueError("too large")
        return f"v = np.einsum('{''.join(left)},{''.join(right)}->{''.join(kept)}', {a}, {b})"

    def layer(self):
        a = self.pick(2)
        choices = [f"np.tanh({a} @ w)", f"{a} @ w.T + b", f"{a} @ b", f"{a}.mT @ {self.disguised(a)}", f"x.T @ {a}"]
        if self.shape(a)[-1] > 600:
            del choices[3]
        return "v = " + self.choice(choices)

    def in_numpy(self):
        a, exact = self.pick(), self.pick(exact=True)
        choices = [
            f"np.cumsum({a}, {self.axis(a)})",
            f"np.sort({exact}, {self.axis(exact)})",
            f"special.gammaln(2 + {a} ** 2)",
            f"np.fft.fft({a}).real",
        ]
        return "v = " + self.choice(choices)

    def step(self, a):
        """A loop's body, over the carries `p` and `q`."""
        b = self.partner(a)
        choices = [
            "p, q = q, p",
            f"p, q = np.tanh(q + {b}), p",
            f"q = 0.5 * q + np.sin(p) * {b} / 4",
            f"p = np.sin({self.disguised(a).replace(a, 'p')}) - 0.25 * q",
            f"p = p - 0.5 * p.mean({self.axis(a)}, keepdims=True)",
            f"p = p.copy()\n{self.overlapping('p', self.shape(a))}\np = 0.5 * p",
            f"q = np.tanh(q)\n{self.overlapping('q', self.shape(a))}",
            "q = special.gammaln(2 + np.sin(q))",
        ]
        if self.shapes(a)[0][-1] == self.shape("b")[0]:
            choices += ["p = np.tanh(p @ w / len(w)) @ w.T / len(w.T) + q / 2"] * 3
        return "\n".join(self.rng.choices(choices, k=self.rng.randint(1, 3)))

    def loop(self):
        a = self.pick()
        body = self.step(a).replace("\n", "\n    ")
        return f"p, q = {a}, np.cos({a})\nfor _ in range({self.choice([2, 9, 13])}):\n    {body}\nv = p - q / 2"

    def scan(self):
        a = self.pick()
        over_rows = len(self.shape(a)) > 1 and self.shape(a)[0] < 1100 and self.rng.random() < 0.5
        first, sequence = (f"{a}[0]", a) if over_rows else (a, "b[:6]")
        body = f"p, q = carry\n{self.step(first)}\np = np.sin(p / 2 + row) / 2\nq = q / 2".replace("\n", "\n    ")
        output = self.choice(["p", "q.sum()", "carry[0]", "(p * row)[::-1]"])
        call = f"gf.scan(step, ({first}, np.cos({first})), {sequence}, reverse={self.choice([True, False])})"
        result = self.choice(["p + q", "ys", "ys * q.mean()"])
        carry = f"(p.astype({a}.dtype), q.astype({a}.dtype))"  # a step may meet a wider type
        return f"def step(carry, row):\n    {body}\n    return {carry}, {output}\n(p, q), ys = {call}\nv = {result}"

    def add(self, propose):
        """Keep a proposal if NumPy runs it, scaled so that its elements stay near 1."""
        name = f"v{len(self.lines)}"
        try:
            text = propose()
            scopes = [dict(scope) for scope in self.scopes]
            for scope in scopes:
                exec(text.lstrip("="), scope)
        except (ValueError, IndexError):
            return
        values = [scope["v"] for scope in scopes]
        if not all(0 < v.size <= MOST_ELEMENTS and v.ndim <= 4 and np.isfinite(v).all() for v in values):
            return
        largest = max(abs(v).max() for v in values)
        scale = 2 ** math.ceil(math.log2(largest)) if largest > 2 else 1
        self.lines.append(f"{text.lstrip('=')}\n{name} = v" + f" / {scale}" * (scale > 1))
        for scope, value in zip(self.scopes, values):
            scope[name] = value / scale
        self.floats.append(name)
        if text.startswith("=") and not any(other in text for other in set(self.floats) - self.exact):
            self.exact.add(name)


def fits(shape, target):
    return len(shape) <= len(target) and all(own in (1, size) for own, size in zip(shape[::-1], target[::-1]))


def generate(seed):
    rng = random.Random(seed)
    n, m = rng.choice(LONG), rng.choice(rng.choice([MEDIUM, MEDIUM, SHORT]))
    if rng.random() < 0.25:
        n, m = max(m, 3), n
    k = rng.choice(rng.choice([MEDIUM, SHORT]))
    while max(n * m, 3 * n * k, m * k) > MOST_ELEMENTS:
        n, m = (n // 2, m) if n > m else (n, m // 2)
    lengths = n, rng.choice([n - 1, n // 3 + 11, 13])
    dtype = rng.choice(["float64", "float64", "float32"])
    program = Program(seed, lengths, (m, k), dtype, named=rng.random() < 0.35, budgeted=rng.random() < 0.2)
    builder = Builder(rng, program)
    kinds = {"elementwise": 6, "view": 6, "reduction": 4, "product": 4, "layer": 4, "update": 3, "indexed": 3}
    kinds |= {"masked": 2, "join": 2, "integers": 1, "cast": 1, "in_numpy": 1, "loop": 1, "scan": 1.5}
    kinds |= {"stencil": 3, "pairwise": 1}
    count = rng.randint(3, 8)
    with np.errstate(all="ignore"):
        while len(builder.lines) < count:
            builder.add(getattr(builder, rng.choices(list(kinds), list(kinds.values()))[0]))
    made = builder.floats[4:]
    ends = [name for i, name in enumerate(made) if not any(name in line for line in builder.lines[i + 1 :])]
    terms = [rng.choice(["np.sin({}).sum()", "np.sum({} ** 2)", "np.sum({})"]).format(name) for name in ends]
    returned = rng.sample(made, rng.choice([0, 0, 1, 2]))
    return dataclasses.replace(program, lines=tuple(builder.lines), terms=tuple(terms), returned=tuple(returned))
