"""The call-routing pass: a copy of a user's function whose calls, subscripts and reads go through hooks.

NumPy's protocols alone miss `np.zeros` then fill, `np.array([a, b])`, `data.dot(w)`, `table[index]`, `math.exp`,
`float()` and most of SciPy. Nothing is patched: the user's function and modules stay as they are.
"""

from __future__ import annotations
import __future__

import ast
import copy
import dis
import functools
import inspect
import linecache
import pickle
import warnings
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import Any, NamedTuple

from gradfuse.compiler.origin import is_staged
from gradfuse.compiler.tracing.python.control import lower_definitions
from gradfuse.compiler.tracing.python.expressions import OWN

HOOKS = OWN  # the free variable through which routed code reaches its hooks

_WRITING_METHODS = frozenset({"append", "extend", "add", "update"})
# These differ with what else was compiled alongside the function, as in a notebook's cell.
_INCIDENTAL = frozenset({"PUSH_NULL", "EXTENDED_ARG", "NOP", "NOT_TAKEN"})
_OPERATORS = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.FloorDiv: "floordiv", ast.Mod: "mod",
    ast.Pow: "pow", ast.MatMult: "matmul", ast.BitAnd: "and", ast.BitOr: "or", ast.BitXor: "xor",
    ast.LShift: "lshift", ast.RShift: "rshift",
}  # fmt: skip
_COMPARISONS = {ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge", ast.Eq: "eq", ast.NotEq: "ne"}
_UNARY = {ast.USub: "neg", ast.UAdd: "pos", ast.Invert: "invert"}
_CONTROL = frozenset(
    {ast.If, ast.For, ast.While, ast.IfExp, ast.BoolOp, ast.Not, ast.Compare, ast.comprehension, ast.Assert, ast.Raise}
    | {ast.Global, ast.Nonlocal, ast.Match, ast.Starred}
)
_LOAD = ast.Load()
_Definition = ast.FunctionDef | ast.Lambda


class Routed(NamedTuple):
    code: CodeType
    unseen: frozenset[str]  # names that it may read from outside without a hook being told


def nested_code(code: CodeType) -> Iterator[CodeType]:
    stack = [code]
    while stack:
        yield (top := stack.pop())
        stack += [const for const in top.co_consts if isinstance(const, CodeType)]


def outer_names(code: CodeType) -> set[str]:
    """The global and free names that code, or code nested in it, loads."""
    loads = (
        i.argval for c in nested_code(code) for i in dis.get_instructions(c) if i.opname in ("LOAD_GLOBAL", "LOAD_NAME")
    )
    return {*loads, *code.co_freevars}


def _parameters(code: CodeType) -> tuple[Any, ...]:
    starred = code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
    count = code.co_argcount + code.co_kwonlyargcount + starred.bit_count()
    return code.co_varnames[:count], code.co_posonlyargcount, code.co_argcount, starred


def _essence(code: CodeType) -> list[Any]:
    return [*map(_parameters, nested_code(code))] + [
        (i.opname.replace("LOAD_METHOD", "LOAD_ATTR"), None if i.opcode in dis.hasjrel else repr(i.argval))
        if not isinstance(i.argval, CodeType | frozenset)
        else (i.opname, i.argval if isinstance(i.argval, frozenset) else None)
        for part in nested_code(code)
        for i in dis.get_instructions(part)
        if i.opname not in _INCIDENTAL
    ]


def _same(a: CodeType, b: CodeType) -> bool:
    def raw(code: CodeType) -> list[object]:
        constants = [None if isinstance(x, CodeType) else repr(x) for x in code.co_consts]
        return [code.co_code, code.co_names, code.co_varnames, code.co_freevars, constants, _parameters(code)]

    return [*map(raw, nested_code(a))] == [*map(raw, nested_code(b))] or _essence(a) == _essence(b)


@functools.lru_cache(maxsize=32)
def _definitions(source: str) -> dict[int, list[tuple[_Definition, str]]]:
    """A file's functions by first line, each with the name of the class that it is in."""
    found: dict[int, list[tuple[_Definition, str]]] = {}
    has_lambdas = "lambda" in source
    try:
        with warnings.catch_warnings(action="ignore"):
            stack: list[tuple[ast.AST, str]] = [(ast.parse(source), "")]
    except (SyntaxError, ValueError):
        return found
    while stack:
        node, owner = stack.pop()
        if isinstance(node, ast.FunctionDef | ast.Lambda):
            first = min([node.lineno, *(d.lineno for d in getattr(node, "decorator_list", ()))])
            found.setdefault(first, []).append((node, owner))
        if isinstance(node, ast.expr) and not has_lambdas:
            continue
        stack += [
            (child, node.name if isinstance(node, ast.ClassDef) else owner) for child in ast.iter_child_nodes(node)
        ]
    return found


def _compile(definition: _Definition, owner: str, like: CodeType, free: tuple[str, ...]) -> CodeType:
    """Compile a definition in scopes that give it the same free variables and private names as `like` has."""
    if getattr(definition, "type_params", None):  # they would add a scope, and those that it reads are in `free`
        definition = copy.copy(definition)
        vars(definition)["type_params"] = []
    text = f"def scope({', '.join(free)}): pass"
    module = ast.parse(f"class {owner}:\n {text}" if owner else text)
    scope: Any = next(node for node in ast.walk(module) if isinstance(node, ast.FunctionDef))
    scope.body = [
        ast.copy_location(ast.Expr(definition), definition) if isinstance(definition, ast.Lambda) else definition
    ]
    if isinstance(definition, ast.FunctionDef) and definition.name not in free:
        scope.body.insert(0, ast.copy_location(ast.Global([definition.name]), definition))
    flags = like.co_flags & __future__.annotations.compiler_flag
    with warnings.catch_warnings(action="ignore"):
        code: CodeType = compile(module, like.co_filename, "exec", flags, dont_inherit=True)
    for _ in range(3 if owner else 2):
        code = [const for const in code.co_consts if isinstance(const, CodeType)][-1]
    return code.replace(co_qualname=like.co_qualname)


@functools.lru_cache(maxsize=4096)
def _routed(code: CodeType, source: str, users: bool) -> Routed | None:
    for position, (definition, owner) in enumerate(_definitions(source).get(code.co_firstlineno, ())):
        try:
            # pytest compiles asserts into something else, so its functions can be matched by name alone.
            rewritten = any("@pytest_ar" in part.co_names for part in nested_code(code))
            plain = _compile(definition, owner, code, code.co_freevars)
            if (plain.co_name, _parameters(plain)) != (code.co_name, _parameters(code)):
                continue
            if not (rewritten or _same(plain, code)):
                continue
        except SyntaxError:
            continue
        router = _Router(definition)
        if 2 * ((definition.end_lineno or 0) - definition.lineno) > source.count("\n"):  # then parsing is quicker
            definition = _definitions.__wrapped__(source)[code.co_firstlineno][position][0]
        else:
            definition = pickle.loads(pickle.dumps(definition))
        if "super" in router.loaded:
            _spell_out_super(definition)
        definition = lower_definitions(definition) if router.has_control and users else definition
        result = _compile(router.function(definition), owner, code, (*code.co_freevars, HOOKS))
        return Routed(result, frozenset(_unseen(plain, router)))
    return None


def _spell_out_super(node: ast.AST, first: Sequence[ast.arg] = ()) -> None:
    """`super()` finds its arguments in its caller's frame, which is no longer the method's."""
    if isinstance(node, ast.FunctionDef | ast.Lambda):
        first = [*node.args.posonlyargs, *node.args.args][:1]
    match node:
        case ast.Call(ast.Name("super"), []) if first:
            node.args = [ast.Name(name, _LOAD, **_at(node)) for name in ("__class__", first[0].arg)]
    for child in ast.iter_child_nodes(node):
        _spell_out_super(child, first)


def _unseen(plain: CodeType, router: _Router) -> set[str]:
    """The names that are outer in one of its scopes and bound in another."""
    maybe = (
        {name for part in nested_code(plain) for name in (*part.co_names, *part.co_freevars)}
        & router.loaded
        & router.bound
    )
    return maybe and maybe & outer_names(plain)


def routed(code: CodeType, namespace: dict[str, Any]) -> Routed | None:
    """None if the code has no source, or if its file has changed since it was loaded."""
    users = is_staged(namespace.get("__name__") or "", code.co_filename)
    found = _routed(code, "".join(linecache.getlines(code.co_filename, namespace)), users)
    if found is None:  # the cache may hold the file as it was before a reload
        linecache.checkcache(code.co_filename)
        found = _routed(code, "".join(linecache.getlines(code.co_filename, namespace)), users)
    return found


def _at(like: Any) -> dict[str, Any]:
    """The position for a new node."""
    return {
        "lineno": like.lineno,
        "col_offset": like.col_offset,
        "end_lineno": like.end_lineno,
        "end_col_offset": like.end_col_offset,
    }


def _hook(name: str, like: ast.AST, *args: ast.expr | str) -> ast.expr:
    at = _at(like)
    given = [_constant(x, at["lineno"]) if isinstance(x, str) else x for x in args]
    return ast.Call(_hook_named(name, at["lineno"]), given, [], **at)


# A long function has many of these on each line, and making a node is slow.
@functools.lru_cache(maxsize=64)
def _constant(text: str, line: int) -> ast.expr:
    return ast.Constant(text, lineno=line, col_offset=0)


@functools.lru_cache(maxsize=64)
def _hook_named(name: str, line: int) -> ast.expr:
    return ast.Attribute(ast.Name(HOOKS, _LOAD, lineno=line, col_offset=0), name, _LOAD, lineno=line, col_offset=0)


class _Router(ast.NodeTransformer):
    """A value is *used* where it is passed on, and only *held* where an attribute or item is taken from it."""

    def __init__(self, definition: _Definition) -> None:
        self.loaded: set[str] = set()
        self.bound: set[str] = set()
        self.has_control = False
        for node in ast.walk(definition):
            if type(node) in _CONTROL:
                self.has_control = True
            elif type(node) is ast.Name:
                (self.loaded if type(node.ctx) is ast.Load else self.bound).add(node.id)
            elif type(node) is ast.alias:
                self.bound.add((node.asname or node.name).split(".")[0])
            elif type(node) is ast.arg:
                self.bound.add(node.arg)
            elif "name" in node._fields and node is not definition and isinstance(name := vars(node).get("name"), str):
                self.bound.add(name)

    def function(self, node: Any) -> Any:
        if isinstance(node, ast.Lambda):
            node.body = self.visit(node.body)
        else:
            parameters = [ast.Name(arg.arg) for arg in node.args.posonlyargs + node.args.args + node.args.kwonlyargs]
            node.body = [*self._naming(node.body[0], parameters), *self._block(node.body)]
        return node

    def _block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        return self.generic_visit(ast.Module(statements, [])).body  # type: ignore[attr-defined, no-any-return]

    def visit_FunctionDef(self, node: Any) -> Any:
        node.args.defaults = [self.visit(default) for default in node.args.defaults]
        node.decorator_list = [self.visit(decorator) for decorator in getattr(node, "decorator_list", ())]
        return self.function(node)

    visit_Lambda = visit_FunctionDef

    def visit_Match(self, node: ast.Match) -> ast.AST:
        patterns = [part for case in node.cases for part in ast.walk(case.pattern)]
        classes = [self.visit(copy.deepcopy(p.cls)) for p in patterns if isinstance(p, ast.MatchClass)]
        values = [self.visit(copy.deepcopy(p.value)) for p in patterns if isinstance(p, ast.MatchValue)]
        self.generic_visit(node)
        node.subject = _hook(
            "subject", node.subject, node.subject, ast.Tuple(classes, _LOAD, **_at(node.subject)), *values
        )
        return node

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self.generic_visit(node)
        first = node.comparators[0]
        if isinstance(node.ops[0], ast.Is | ast.IsNot) and isinstance(getattr(first, "value", None), bool):
            node.left = _hook("truth", node.left, node.left)
        elif not isinstance(first, ast.Constant):
            node.left, *node.comparators = [_hook("compared", side, side) for side in (node.left, *node.comparators)]
        if len(node.ops) == 1 and type(node.ops[0]) in _COMPARISONS:
            return _hook("comparison", node, _COMPARISONS[type(node.ops[0])], node.left, *node.comparators)
        return node

    def visit_Try(self, node: ast.Try) -> ast.AST:
        self.generic_visit(node)
        if node.handlers:
            node.body = [ast.copy_location(ast.With([ast.withitem(_hook("trying", node))], node.body), node)]
        return node

    def visit_ExceptHandler(self, node: ast.ExceptHandler) -> ast.AST:
        self.generic_visit(node)
        node.body.insert(0, ast.copy_location(ast.Expr(_hook("caught", node)), node))
        return node

    def visit_ImportFrom(self, node: ast.ImportFrom) -> list[ast.AST]:
        module = "." * node.level + (node.module or "")
        calls = [_hook("imported", node, module, alias.name) for alias in node.names]
        return [node, *(ast.copy_location(ast.Expr(call), node) for call in calls)]

    def visit_match_case(self, node: ast.match_case) -> ast.AST:
        node.guard, node.body = node.guard and self.visit(node.guard), self._block(node.body)
        return node

    def held(self, node: Any, holder: str = "") -> Any:
        if isinstance(node, ast.Name):
            outside = node.id not in self.bound and isinstance(node.ctx, ast.Load) and node.id != "super"
            outside = outside and not node.id.startswith(OWN)
            return _hook("outer", node, node, node.id) if outside else node
        reads = isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Load) and not holder
        if reads and self.has_control and isinstance(node.slice, ast.Name | ast.Attribute):
            node.slice, holder = _hook("peek", node.slice, self.held(node.slice)), "keyed"
        elif isinstance(node, ast.Subscript):
            node.slice = self.visit(node.slice)
        elif not isinstance(node, ast.Attribute):
            return self.visit(node)
        elif node.attr == "__class__" and isinstance(node.ctx, ast.Load) and not holder:
            return _hook("class_of", node, self.held(node.value))
        hook = holder or ("items" if isinstance(node, ast.Subscript) else "attributes")
        node.value = _hook(hook, node.value, self.held(node.value))
        return node

    def visit_Name(self, node: Any) -> Any:
        if (name := getattr(node, "id", "")).startswith(OWN):
            return node
        if isinstance(node.ctx, ast.Load) and name != "super":
            return _hook("use", node, self.held(node))
        return self.held(node)

    visit_Attribute = visit_Subscript = visit_Name

    def visit_Call(self, node: Any) -> Any:
        self.generic_visit(node)
        node.func = _hook("route", node.func, node.func)
        return node

    def visit_Asking(self, node: ast.Call) -> Any:
        self.visit_Call(node)
        node.func = _hook("asking", node.func, node.func)
        return node

    def visit_Hooked(self, node: ast.Call) -> ast.AST:
        node.func = self.visit(node.func) if isinstance(node.func, ast.Lambda) else node.func
        visit = self.held if getattr(node.func, "attr", "") == "peek" else self.visit
        node.args, node.keywords = list(map(visit, node.args)), list(map(self.visit, node.keywords))
        return node

    def visit_Expr(self, node: ast.Expr) -> ast.AST:
        call = node.value
        if type(call) is ast.Call and isinstance(call.func, ast.Attribute) and call.func.attr in _WRITING_METHODS:
            function, call.func = self.held(call.func, "updating"), ast.Constant(None)
            self.generic_visit(call)
            call.func = _hook("route", function, function)
            return node
        return self.generic_visit(node)

    def _naming(self, statement: ast.stmt, targets: list[Any]) -> list[ast.stmt]:
        """Statements that give the values just assigned their variables' names."""
        names = []
        while targets:
            target = targets.pop(0)
            targets += getattr(target, "elts", ())
            if isinstance(target, ast.Name) and not target.id.startswith(OWN):
                names.append(_hook("name", statement, ast.Name(target.id, _LOAD, **_at(statement)), target.id))
        return [ast.copy_location(ast.Expr(call), statement) for call in names]

    def visit_Assign(self, node: ast.Assign) -> list[ast.AST]:
        self.generic_visit(node)
        if len(node.targets) == 1 and isinstance(node.targets[0], ast.Tuple | ast.List):
            node.value = _hook("iterable", node.value, node.value)
        return [node, *self._naming(node, list(node.targets))]

    def visit_AnnAssign(self, node: ast.AnnAssign) -> list[ast.AST]:
        if node.value is None:
            return [node]
        node.target, node.value = self.visit(node.target), self.visit(node.value)
        return [node, *self._naming(node, [node.target])]

    def visit_AugAssign(self, node: ast.AugAssign) -> list[ast.AST]:
        node.value = self.visit(node.value)
        if not isinstance(node.target, ast.Name):
            node.target = self.held(node.target, "updating")
            return [node]
        old = _hook("current", node, ast.copy_location(ast.Name(node.target.id, ast.Load()), node))
        value = _hook("binary", node, "i" + _OPERATORS[type(node.op)], old, node.value)
        return [ast.copy_location(ast.Assign([node.target], value), node), *self._naming(node, [node.target])]

    def visit_For(self, node: ast.For) -> ast.AST:
        self.visit_comprehension(node)
        node.body[:0] = self._naming(node, [node.target])
        return node

    def visit_comprehension(self, node: Any) -> Any:
        self.generic_visit(node)
        node.iter = _hook("loop", node.iter, node.iter)
        return node

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        if type(node.op) not in _UNARY or isinstance(node.operand, ast.Constant):
            return node
        return _hook("unary", node, _UNARY[type(node.op)], node.operand)

    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        return node

    def visit_Starred(self, node: ast.Starred) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.ctx, ast.Load):
            node.value = _hook("iterable", node, node.value)
        return node

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        operands = self.visit(node.left), self.visit(node.right)
        return _hook("binary", node, _OPERATORS[type(node.op)], *operands)
