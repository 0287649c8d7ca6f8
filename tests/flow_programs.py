"""Random programs of nested branches, loops and jumps, as source text.

Each is `model(p, x, k)`, of four parameters, a series, and as many indices into the arrays `u` and `v`. Every update is
bounded, and every test is against an odd number, so that rounding decides no path.
"""

import dataclasses
import linecache
import random
import types
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

WIDTH = 9  # of u and v
MOST_STEPS = 400  # of a whole nest
START = """\
a, b, c, j, flag = p[0], p[1] * 0.5, 0.25, 0, False
u, v, w, m = np.linspace(-1, 1, 9) * p[2], np.zeros(9), np.zeros(len(x)), np.ones((9, 9))
s, d, log, kept = SimpleNamespace(level=p[3], row=np.ones(9)), {"q": 0.5}, [p[0], p[1]], []
"""
END = """\
loss = a + 0.7 * b + 0.3 * c + 0.01 * j + 0.1 * flag + 0.6 * s.level + 0.4 * d["q"] + 0.2 * log[-1] + 0.01 * len(kept)
loss += np.sum(np.sin(u + 2 * v + 3 * s.row + np.arange(9))) + np.sum(w * x) + 0.1 * np.sum(m[:, ::2] * u[:, None])
return loss + 0.1 * np.sum(np.cos(np.array(log))) + 0.1 * np.sum(np.array(kept))
"""

# Each field is drawn by the method of `_Draw` with its name, anew at each use. A form is passed over if it has a field
# that the enclosing loops cannot give: {t} counts along x, {r} along u, and {i} is any loop's index.
ATOMS = "{var}; {var}; {var}; {item}; {item}; p[{four}]; p[{four}]; x[{t}]; x[{t}]; {array}[{at}]; {array}[{at}]; {z}"
READS = """
    x[{t} - 1]; x[-1 - {t}]; w[{t} - 1]; w[{t}]; m[{at}, {at}]; log[-1]; log[-2]; 0.1 * j; 0.05 * {i}; 0.5 * flag
    0.2 * np.sum({array}[:{r}]); 0.2 * {array}[{r}:].sum(); 0.1 * ({array}[:{r}] @ m[{r}, :{r}]); np.mean(x[:{t} + 1])
    0.2 * np.sum(x[{t} : {t} + 3]); 0.1 * np.sum(w[max(0, {t} - 2) : {t}]); np.mean({array}); 0.1 * np.sum(m[{at}])
    0.1 * sum(np.sin(y * {var}) for y in {array}); 0.1 * sum([y * p[1] for y in x if y > {z}]); x[{t}] * x[{t} // 2]
    0.1 * np.sum(x[x > {atom} + {z}]); 0.2 * np.sum({array}[{r} :: 2]); 0.2 * np.sum({array}[{r} :: -1])
    (x[{t} + 1] if {t} + 1 < len(x) else {z}); ({array}[j] if 0 <= j < 9 else {z}); (x[{i}] if {i} < len(x) else {z})
"""
VALUES = """
    {atom}; {atom}; 0.6 * {atom} + 0.3 * {atom}; np.sin({atom} + {value}); np.tanh({atom} * {value}); np.cos({value})
    {z} * {value}; ({value} if {test} else {value}); max({value}, {z}); min({atom}, {atom} + {z}); {call}
    0.5 * ({value} - {atom}); min(max({atom}, -0.83), 0.71, {atom} + {z}); abs({atom} + {z}); {risky}
"""
TESTS = """
    {value} > {z}; {atom} < {z}; {atom} > {z}; {atom} <= {atom} + {z}; -0.53 < {atom} < {z} + 0.6; flag; not flag
    ({test} and {test}); ({test} or {test}); not ({test}); j % 3 == 1; j > {four}; {i} % 2 == 0; {i} > {four}; {i} == 0
    k[{t}] > 0; k[{t}]; x[{t}] > {z}; x[{t}] > p[{four}]; ({t} + 1 < len(x) and x[{t} + 1] > {z}); {t} != {r}
    np.any({array} > {z} + 0.5)
"""
STEPS = """
    {var} = {value}; {var} = {value}; {var} = {value}; {var} += 0.1 * np.sin({value}); {var} *= 0.9; {var} = {z}
    {var} = 0.8 * {var} + 0.2 * {value}; a, b = b, a; a, c = {value}, a; j += 1; j = k[{t}]; j = {i}; j += {test}
    j = (j + {four}) % 7; flag = not ({test}); flag = {atom} > {z}; flag = not flag; flag = flag or {atom} > {z}
    {array}[{at}] = {value}; {array}[{at}] = {value}; {array}[{at}] += 0.1 * np.sin({value}); w[{t}] = {value}
    w[{t}] = 0.5 * w[{t} - 1] + 0.3 * {value}; w[{t} : {t} + 2] += 0.1 * np.sin({atom}); m[{at}, {at}] = {value}
    {array}[:{r}] *= 0.9; {array}[{r}:] = {value}; {array}[{r} + 1 :] -= 0.1 * np.sin({array}[{r} + 1 :] * {atom})
    m[{at}] = {array}; m[{r}, :{r}] = np.sin({array}[:{r}]); m[:, {at}] *= 0.9; {array} = np.sin({array} + {atom})
    {array} *= 0.9; {array}[1:] = 0.5 * {array}[:-1]; {array}[{array} > {z}] = {atom}; {array} = m[{at}].copy()
    u, v = v, u; log.append({value}); log.append({value}); kept.append({value}); kept.append({atom})
    {array}[:] = np.tanh(0.2 * m @ {array}); w[:{t}] *= 0.95; {array}[{at}], {array}[{at}] = {atom}, {atom}
"""
SHARING = """
    {array} = {array}; {array} = m[{at}]; {array} = {array} if {test} else {array}; {array} = {array}[::-1]
    ({array} if {test} else {array})[{at}] = {value}
"""
CHECKS = """
    assert {atom} < 0.93 or {test}; assert {test} or {test} or {test}, "out of range"; assert j < 12, f"j is {{j}}"
"""
# A header, the most steps that it takes, and what its variables are.
LOOPS = """
    {t} in range(len(x)): n; {t} in range(len(x)): n; {t} in range(1, len(x)): n; {t} in range(0, len(x), 3): n
    {t} in reversed(range(len(x))): n; {t} in range(len(x) - 1, 0, -2): n; {t}, {item} in enumerate(x): n
    {item} in x: n; {item} in x[::-1]: n; {item}, {i} in zip(x, abs(k)): n; {item}, {t} in zip(x[1:], range(len(x))): n
    {r} in range(9): 9; {r} in range(9): 9; {r} in range(8, -1, -1): 9; {r}, {item} in enumerate(u.copy()): 9
    {r} in range(3): 3; {r} in range(1, 9, 4): 2; {r} in range(0): 1; {i} in range(12): 12; {i} in range(34): 34
    {i} in range(5, 100, 7): 14; {item} in p: 4; {item} in reversed(x): n; {r} in range(j % 9): 9; {item} in v * 1: 9
    {r} in range({R}): 9; {r} in range({R} + 1, 9): 9; {r} in reversed(range({R})): 9; {t} in range({T} + 1): n
    {t} in range(max(0, {T} - 3), {T}): 3; {i} in range(abs(k[{T}])): 9
    {item} in x[{T} : {T} + 3]: 3; {item} in (0.3, a): 2
"""


def forms(text):
    return [form.strip() for line in text.splitlines() for form in line.split(";") if form.strip()]


class Line(NamedTuple):
    """A statement, with its block if it has one."""

    text: str
    block: tuple = ()

    def lines(self):
        return [self.text, *(f"    {text}" for line in self.block for text in line.lines())]


@dataclasses.dataclass(frozen=True)
class Program:
    seed: object
    length: int
    named: bool  # whether the length is left open
    shares: bool  # whether arrays get second names, for which Python may have to decide
    helpers: tuple
    body: tuple

    def __str__(self):
        body = (*map(Line, START.splitlines()), *self.body, *map(Line, END.splitlines()))
        lines = (text for line in (*self.helpers, Line("def model(p, x, k):", body)) for text in line.lines())
        return "\n".join([f"# seed {self.seed}, length {self.length}{', named' * self.named}", *lines, ""])

    def function(self):
        text = str(self)
        name = f"<flow program {hash(text):x}>"
        linecache.cache[name] = len(text), None, text.splitlines(keepends=True), name
        scope = {"np": np, "SimpleNamespace": types.SimpleNamespace, "__name__": "flow_program"}
        exec(compile(text, name, "exec"), scope)
        return scope["model"]

    def point(self, number):
        rng = np.random.default_rng(random.Random(f"{self.seed} {number}").getrandbits(64))
        length = rng.choice([0, 1, 2, 7, self.length]) if self.named and number % 2 else self.length
        return rng.uniform(-1, 1, 4), rng.uniform(-1, 1, length), rng.integers(-WIDTH, WIDTH, length)


class Unavailable(Exception):
    pass


@dataclasses.dataclass(frozen=True)
class _Draw:
    """What may be drawn at one place in a program."""

    rng: random.Random
    length: int
    shares: bool
    helpers: list
    blocks: Iterator[int]  # one is taken for each branch or loop, while they last
    names: tuple = ()  # the loops' variables, each with its field
    steps: int = 1
    depth: int = 0  # of blocks
    nesting: int = 0  # of expressions
    in_loop: bool = False
    in_helper: bool = False

    def __getitem__(self, field):
        if field in ("t", "r", "i", "item"):
            for name, kind in self.names:
                if kind == field or (field == "i" and kind != "item"):
                    return name
            raise Unavailable
        return getattr(dataclasses.replace(self, nesting=self.nesting + 1), field)()

    def one_of(self, text):
        while True:
            try:
                names = tuple(self.rng.sample(self.names, len(self.names)))  # a form has one variable of each kind
                return self.rng.choice(forms(text)).format_map(dataclasses.replace(self, names=names))
            except Unavailable:
                pass

    def z(self):
        return f"{self.rng.uniform(-0.6, 0.6):.4f}1"

    def four(self):
        return self.rng.randrange(4)

    def var(self):
        return self.rng.choice(["a", "b", "c"] if self.in_helper else ["a", "a", "b", "b", "c", "s.level", "d['q']"])

    def array(self):
        return self.rng.choice(["u", "u", "v", "v", "s.row"])

    def at(self):
        return self.one_of("{four}; -1; {r}; {r}; {r} - 1; -1 - {r}; {i} % 9; k[{t}]; k[{t}]; j % 9; (2 * {i} + 1) % 9")

    def atom(self):
        return self.one_of(READS if self.nesting < 4 and self.rng.random() < 0.25 else ATOMS)

    def value(self):
        return self.one_of(VALUES) if self.nesting < 3 else self.atom()

    def test(self):
        return self.one_of(TESTS if self.nesting < 3 else "{atom} > {z}")

    def risky(self):
        """An arm that would give NaN."""
        form = "0.3 * np.sqrt(0.1 + {0}) if {0} > 0.01 else {1}; {1} if {0} < 0.11 else 0.3 * np.log({0})"
        return f"({self.rng.choice(forms(form)).format(f'({self.atom()})', self.atom())})"

    def call(self):
        if self.in_helper or self.rng.random() < 0.5 or not next(self.blocks, 0):
            raise Unavailable
        name = f"helper{len(self.helpers)}"
        inner = dataclasses.replace(self, names=(), depth=1, nesting=0, in_loop=False, in_helper=True)
        body = (*inner.block(), *inner.branch(jump=True), Line(f"return {inner['value']}"))
        others = "p, x, k, u, v, w, m, s, log, kept, j, flag"
        self.helpers.append(Line(f"def {name}(a, b, c, {others}):", body))
        return f"{name}({self.atom()}, b, c, {others})"

    def block(self, **changes):
        inner = dataclasses.replace(self, depth=self.depth + 1, **changes)
        return tuple(line for _ in range(self.rng.randint(1, 3)) for line in inner.statement())

    def statement(self):
        if self.rng.random() < 0.55 and self.depth < 5 and next(self.blocks, 0):
            if self.rng.random() < (0.3 if self.names else 0.6):
                return self.loop()
            return self.branch(jump=self.rng.random() < 0.4) if self.rng.random() < 0.9 else self.sometimes_assigned()
        draw = self.rng.random()
        return [Line(self.one_of(CHECKS if draw < 0.02 else SHARING if self.shares and draw < 0.2 else STEPS))]

    def jump(self):
        leaving = ["return {value} + a"] * 3 + ["raise ValueError('too far')"]
        return Line(self.one_of(";".join(leaving + ["break", "continue"] * 5 * self.in_loop)))

    def branch(self, jump=False):
        headers = ["if", *self.rng.choice([[], [], ["else"], ["else"], ["elif"], ["elif", "else"]])]
        leaves = self.rng.randrange(len(headers)) if jump else None
        return [
            Line(
                "else:" if word == "else" else f"{word} {self['test']}:",
                (*(self.block() if self.rng.random() < 0.4 else ()), self.jump()) if i == leaves else self.block(),
            )
            for i, word in enumerate(headers)
        ]

    def sometimes_assigned(self):
        name = f"late{self.rng.randrange(1000)}"
        return [
            Line(f"has_{name} = {self['test']}"),
            Line(f"if has_{name}:", (Line(f"{name} = {self['value']}"),)),
            Line(self.one_of(STEPS)),
            Line(f"if has_{name}:", (Line(f"{self.var()} = np.sin({name})"),)),
        ]

    def loop(self):
        new = {kind: f"{kind}{self.depth}" for kind in ("t", "r", "i", "item")}
        if self.rng.random() < 0.2:
            before, header, first, steps = self.while_header(new["i"])
            kinds = ["i"]
        else:
            form, steps = self.rng.choice(forms(LOOPS)).rsplit(": ", 1)
            before, first, kinds = [], [], [kind for kind in new if f"{{{kind}}}" in form]
            try:
                outer = {kind: self[kind.lower()] for kind in "RT" if f"{{{kind}}}" in form}
            except Unavailable:
                return self.loop()
            header, steps = f"for {form.format(**new, **outer)}:", max(self.length if steps == "n" else int(steps), 1)
        if self.steps * steps > MOST_STEPS:
            return self.branch()
        names = (*self.names, *((new[kind], kind) for kind in kinds))
        lines = [*before, Line(header, (*first, *self.block(names=names, steps=self.steps * steps, in_loop=True)))]
        return lines + ([Line("else:", self.block())] if self.rng.random() < 0.12 else [])

    def while_header(self, count):
        before, first, gap = [Line(f"{count} = 0")], [Line(f"{count} += 1")], f"gap{self.depth}"
        form = self.rng.randrange(3)
        if form == 0:
            return before, f"while {count} < 11 and {self['test']}:", first, 11
        if form == 1:
            stop = Line(f"if {count} > 10 or {self['test']}:", (Line("break"),))
            return before, "while True:", [*first, stop], 11
        before.append(Line(f"{gap} = 1.3 + np.sin({self['atom']})"))
        return before, f"while {gap} > 0.0713:", [*first, Line(f"{gap} *= 0.6 + 0.1 * np.sin({self['atom']})")], 10


def generate(seed):
    rng = random.Random(f"flow {seed}")
    length, shares, helpers = rng.choice([5, 10, 13, 20, 33, 40]), rng.random() < 0.2, []
    draw = _Draw(rng, length, shares, helpers, iter(range(1, rng.randint(2, 7))))
    parts = [draw.loop() if rng.random() < 0.7 else draw.block(), draw.statement(), draw.statement()]
    body = tuple(line for part in rng.sample(parts, 3) for line in part)
    return Program(seed, length, rng.random() < 0.3, shares, tuple(helpers), body)


def smaller_blocks(block):
    for i, line in enumerate(block):
        yield block[:i] + block[i + 1 :]
        if line.block:
            yield block[:i] + line.block + block[i + 1 :]
    for i, line in enumerate(block):
        if not line.text.startswith("while"):
            kept, rest = (), line.block
        else:  # its first lines end it
            kept, rest = line.block[:2], line.block[2:]
        for inner in smaller_blocks(rest):
            yield (*block[:i], Line(line.text, kept + inner or (Line("pass"),)), *block[i + 1 :])


def smaller(program):
    """Programs with one statement or one header less. Not all of them run."""
    for field in ("body", "helpers"):
        for block in smaller_blocks(getattr(program, field)):
            if block != getattr(program, field):
                yield dataclasses.replace(program, **{field: block})
