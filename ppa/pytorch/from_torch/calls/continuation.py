"""Makes a function of the code that runs after a call, from the source of the function it is in.

    def __getitem__(self, index):                 def __getitem__(result_0, label):
        image, label = self.read(index)               image = result_0
        image = self.augment(image)         ──►       return {"x": image / 255, "y": label}
        return {"x": image / 255, "y": label}

`NoContinuationError` says that this can't be done, as for a call in a loop or with no source.
"""

import ast
import contextlib
import copy
import functools
import itertools
import linecache
import re
import types
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, cast

Position = tuple[int, int]
"""The line and the column at which a call ends in its file."""

_OWN_SCOPES = (ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_PLAIN = (ast.Subscript, ast.Attribute, ast.Name, ast.Constant, ast.Tuple, ast.Load)
_REFUSED = (ast.For, ast.While, ast.Match, ast.TryStar, ast.ExceptHandler, ast.BoolOp, *_OWN_SCOPES)


class NoContinuationError(Exception):
    """The code after a call can't be run apart from the code before it."""


@functools.lru_cache(256)
def _position(code: types.CodeType, offset: int) -> Position:
    _, line, _, column = next(itertools.islice(code.co_positions(), offset // 2, None))
    return line or 0, column or 0


def position_in(frame: types.FrameType) -> Position:
    """The position of the call that a frame is in."""
    return _position(frame.f_code, frame.f_lasti)


def codes_in(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        yield from codes_in(constant) if isinstance(constant, types.CodeType) else ()


def _outline(code: types.CodeType) -> tuple[Any, ...]:
    """What an edit changes in a function's code. A notebook compiles the same to other bytecode."""
    constants = [it for it in code.co_consts if not isinstance(it, types.CodeType)]
    return code.co_name, code.co_firstlineno, code.co_names, constants, {*code.co_positions()}


def _definition(code: types.CodeType) -> ast.FunctionDef:
    """A function's syntax tree, if its file still has the code that runs."""
    linecache.checkcache(code.co_filename)
    tree = ast.parse("".join(linecache.getlines(code.co_filename)))
    compiled = compile(tree, code.co_filename, "exec", dont_inherit=True)
    if _outline(code) not in map(_outline, codes_in(compiled)):
        raise NoContinuationError(f"the source of {code.co_name} is not at hand")
    return find_definition(tree, code)


def find_definition(tree: ast.Module, code: types.CodeType) -> ast.FunctionDef:
    """A function's node in the syntax tree of its file."""
    return next(
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef) and node.name == code.co_name
        if min([node.lineno, *(it.lineno for it in node.decorator_list)]) == code.co_firstlineno
    )


def _ancestry(node: ast.AST, position: Position) -> list[ast.AST]:
    """The nodes from `node` down to the call at a position. Empty if that is not in it."""
    end = getattr(node, "end_lineno", 0), getattr(node, "end_col_offset", 0)
    if isinstance(node, ast.Call | ast.Subscript) and end == position:
        return [node]
    inner = (_ancestry(child, position) for child in ast.iter_child_nodes(node))
    return [node, *found] if (found := next(filter(None, inner), None)) else []


def _replaced_node(ancestry: list[ast.AST]) -> tuple[list[ast.AST], ast.expr | None]:
    """The ancestry of what a call's result stands for; and what a list of calls iterates over."""
    iterable, parent = None, ancestry[-2]
    if isinstance(parent, ast.ListComp) and parent.elt is ancestry[-1]:
        loop, *inner = parent.generators
        if not (inner or loop.ifs):
            ancestry, iterable = ancestry[:-1], loop.iter
    while isinstance(choice := ancestry[-2], ast.IfExp) and choice.test is not ancestry[-1]:
        ancestry = ancestry[:-1]  # its other branch would keep the transform's input alive
    if refused := next((it for it in ancestry[:-1] if isinstance(it, _REFUSED)), None):
        raise NoContinuationError(f"the call is inside {type(refused).__name__}")
    return ancestry, iterable


def _catches_everything(handler: ast.ExceptHandler) -> bool:
    return handler.type is None or "BaseException" in ast.unparse(handler.type)


def _can_be_left(node: ast.AST) -> bool:
    """Whether an exception that is no `Exception` leaves it without running any of its code."""
    if not isinstance(node, ast.Try):
        return True
    return not (node.finalbody or any(map(_catches_everything, node.handlers)))


@functools.lru_cache(256)
def only_returns(code: types.CodeType, position: Position) -> bool:
    """Whether a function returns the result of the call at a position, and so needs no more."""
    with contextlib.suppress(NoContinuationError, StopIteration, ValueError):
        *outer, parent, _ = _ancestry(_definition(code), position)
        return isinstance(parent, ast.Return) and all(map(_can_be_left, outer))
    return False


def _statements_from(nested: Sequence[ast.stmt]) -> list[ast.stmt]:
    """The last of these nested statements, and all that run after it in the first, a function."""
    rest = [nested[-1]]
    for outer, inner in reversed(list(itertools.pairwise(nested))):
        blocks = (getattr(outer, name, []) for name in ("body", "orelse", "finalbody"))
        block = next(it for it in blocks if inner in it)
        rest += block[block.index(inner) + 1 :]
        if not _can_be_left(outer):
            raise NoContinuationError("the call is inside a `try` that catches everything")
        if isinstance(outer, ast.Try) and block is outer.body:
            guarded = copy.copy(outer)
            guarded.body, rest = rest, [guarded]
    ends = (n for n, it in enumerate(rest, start=1) if isinstance(it, ast.Return))
    return rest[: next(ends, None)]


def _read_before_set(statements: Sequence[ast.stmt], assigned: frozenset[str]) -> set[str]:
    """The names whose earlier values the statements may use."""
    read = set[str]()
    for statement in statements:
        if isinstance(statement, ast.Try):
            others: list[Any] = [*statement.handlers, *statement.orelse]
            read |= _read_before_set(statement.body, assigned) | _read_before_set(others, assigned)
            continue
        targets = statement.targets if isinstance(statement, ast.Assign) else []
        names = (it for target in targets for it in ast.walk(target) if isinstance(it, ast.Name))
        stored = [it for it in names if isinstance(it.ctx, ast.Store)]
        used = (it for it in ast.walk(statement) if isinstance(it, ast.Name) and it not in stored)
        read |= {it.id for it in used} - assigned
        assigned |= {it.id for it in stored}
    return read


def _lookups_of(node: ast.AST, wanted: frozenset[str], fixed: set[str]) -> Iterator[ast.expr]:
    """The outermost expressions like `row["label"]` and `self.labels[index]` in a node.

    Each uses one of the `wanted` variables, and none but the `fixed` ones.
    """
    parts = list(ast.walk(node))
    names = {it.id for it in parts if isinstance(it, ast.Name)}
    is_lookup = isinstance(node, ast.Subscript | ast.Attribute) and isinstance(node.ctx, ast.Load)
    if (
        is_lookup
        and names & wanted
        and names <= fixed
        and all(isinstance(it, _PLAIN) for it in parts)
    ):
        yield cast(ast.expr, node)
        return
    method = node.func if isinstance(node, ast.Call) else None
    for child in ast.iter_child_nodes(node):
        inner = child.value if child is method and isinstance(child, ast.Attribute) else child
        yield from _lookups_of(inner, wanted, fixed)


def _lookup_name(lookup: ast.expr) -> str:
    """The last key or attribute in it."""
    words: list[str] = ["value", *re.findall(r"(?<=['.])[a-zA-Z]\w*", ast.unparse(lookup))]
    return words[-1]


def _expression(node: ast.expr) -> types.CodeType:
    return compile(ast.Expression(node), "<dataset>", "eval")


class _Substitution(ast.NodeTransformer):
    def __init__(self, names: dict[ast.AST, str]) -> None:
        self._names = names

    def visit(self, node: ast.AST) -> ast.AST:
        if node in self._names:
            return ast.copy_location(ast.Name(self._names[node], ast.Load()), node)
        return self.generic_visit(node)


@dataclass(frozen=True)
class Continuation:
    """The code of a function from one statement on, without some calls that this makes."""

    code: types.CodeType
    """It takes those calls' results in turn, and then by name any of the `variables`."""
    calls: dict[Position, types.CodeType | None]
    """Those calls. For one that is made in a list comprehension, what that iterates over."""
    variables: tuple[str, ...]
    """The function's own variables that it may need."""
    lookups: dict[str, types.CodeType]
    """Expressions that it takes the values of, like more variables: `_0_label` and so on."""

    def function_like(self, original: types.FunctionType) -> types.FunctionType:
        return types.FunctionType(self.code, original.__globals__)


def _compiled_like(
    code: types.CodeType, parameters: Sequence[str], body: list[ast.stmt]
) -> types.CodeType:
    """A function of the same name in a class of the same name, on which `self.__name` depends."""
    owner = ["_", *re.findall(r"(\w+)\.(?!<)", code.co_qualname)][-1]
    module: Any = ast.parse(f"class {owner}:\n def {code.co_name}({', '.join(parameters)}): pass")
    module.body[0].body[0].body = body
    return list(codes_in(compile(module, code.co_filename, "exec", dont_inherit=True)))[2]


@functools.lru_cache(64)
def continuation_of(
    code: types.CodeType,
    positions: tuple[Position, ...],
    defined: frozenset[str],
    looked_up: frozenset[str] = frozenset(),
) -> Continuation:
    """The rest of a function, from the statement with the last of the calls at `positions`.

    `defined` are its variables that have a value by then. What it looks up in or with those in
    `looked_up` is left to its caller.
    """
    definition = _definition(code)
    if not (ancestry := _ancestry(definition, positions[-1])):
        raise NoContinuationError(f"{code.co_name} makes the call in an unusual way")
    nested = [it for it in _replaced_node(ancestry)[0] if isinstance(it, ast.stmt)]
    names, calls = dict[ast.AST, str](), dict[Position, types.CodeType | None]()
    for position in dict.fromkeys(positions):
        if inside := _ancestry(nested[-1], position):
            (*_, node), iterable = _replaced_node(inside)
            names[node] = f"_result_{len(names)}"
            calls[position] = _expression(iterable) if iterable else None
    _Substitution(names).visit(nested[-1])
    body = _statements_from(nested)
    if any(isinstance(it, ast.Global | ast.Nonlocal) for it in ast.walk(definition)):
        raise NoContinuationError(f"{code.co_name} sets a variable outside it")
    results, block = list(names.values()), ast.Module(body, [])
    variables = [it for it in ast.walk(block) if isinstance(it, ast.Name)]
    if {"super", "locals"} & {it.id for it in variables}:
        raise NoContinuationError(f"the rest of {code.co_name} needs its own frame")
    fixed = {*defined} - {it.id for it in variables if not isinstance(it.ctx, ast.Load)}
    found = enumerate(_lookups_of(block, looked_up, fixed))
    lookups = {f"_{number}_{_lookup_name(node)}": node for number, node in found}
    _Substitution({node: name for name, node in lookups.items()}).visit(block)
    needed = sorted(_read_before_set(body, frozenset()) & defined)
    expressions = {name: _expression(node) for name, node in lookups.items()}
    rest = _compiled_like(code, [*results, *needed, *lookups], body)
    return Continuation(rest, calls, tuple(needed), expressions)
