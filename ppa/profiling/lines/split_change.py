"""Writes the edit that moves a method's random lines into another, at which ppa can split."""

import ast
import contextlib
import difflib
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from types import FunctionType

from ppa.profiling.lines.observation import LineObserver
from ppa.profiling.lines.source import (
    FunctionSource,
    compile_functions,
    file_label,
    last_line,
    with_attribute,
)

_NAMES = ("augment", "augmentation", "augmentations", "augment_sample")


@dataclass(frozen=True)
class SplitChange:
    """A new text for the file of a method, in which it calls the new method `name`."""

    source: FunctionSource
    owner: type
    name: str
    lines: list[str]

    def diff(self) -> str:
        label = file_label(self.source.function.__code__)
        old, new = ([it.rstrip("\n") for it in lines] for lines in (self.source.lines, self.lines))
        return "\n".join(difflib.unified_diff(old, new, label, label, n=1, lineterm=""))

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Have the class as it would be after the change, for the length of a block."""
        function, old = self.source.function, self.source.function.__code__
        codes = compile_functions("".join(self.lines), old.co_filename)
        later = (at for at in codes if at[0] == self.name and at[1] > old.co_firstlineno)
        method = FunctionType(codes[min(later)], function.__globals__)
        with (
            with_attribute(function, "__code__", codes[old.co_name, old.co_firstlineno]),
            with_attribute(self.owner, self.name, method),
        ):
            yield


def _names(nodes: Iterable[ast.AST], context: type = ast.expr_context) -> list[str]:
    """The variables in some code, in the order of the text, without those of comprehensions."""
    inner = [it for node in nodes for it in ast.walk(node)]
    loops = (it.target for it in inner if isinstance(it, ast.comprehension))
    own = {it.id for target in loops for it in ast.walk(target) if isinstance(it, ast.Name)}
    found = [it for it in inner if isinstance(it, ast.Name) and isinstance(it.ctx, context)]
    found.sort(key=lambda it: (it.lineno, it.col_offset))
    return list(dict.fromkeys(it.id for it in found if it.id not in own))


def _inputs(block: Sequence[ast.AST]) -> list[str]:
    """The variables whose earlier values a block may use."""
    inputs, assigned = list[str](), set[str]()
    for it in block:
        sets = isinstance(it, ast.Assign | ast.AnnAssign)
        read = _names([it], ast.Load if sets else ast.expr_context)
        assigned |= set(_names([it.target]) if isinstance(it, ast.For) else ())
        inputs += [name for name in read if name not in assigned]
        assigned |= set(_names([it], ast.Store) if sets else ())
    return list(dict.fromkeys(inputs))


def _leaves(value: ast.expr) -> list[ast.expr]:
    """The values in an item that is written out as tuples, lists and dicts."""
    if isinstance(value, ast.Tuple | ast.List):
        return [leaf for it in value.elts for leaf in _leaves(it)]
    if isinstance(value, ast.Dict):
        return [leaf for it in value.values for leaf in _leaves(it)]
    return [value]


def _returns(statement: ast.stmt) -> bool:
    return any(isinstance(it, ast.Return) for it in ast.walk(statement))


class _MethodDivision:
    """A method's statements, divided into those that stay and those that follow from a draw."""

    def __init__(self, source: FunctionSource, seen: LineObserver) -> None:
        self._source, self._seen, self._code = source, seen, source.function.__code__
        self._method = source.parse()[1]
        self._self, *parameters = self._code.co_varnames[: self._code.co_argcount]
        self._parameters = set(parameters)
        self._variables = {*parameters, *_names(self._method.body, ast.Store)}
        self._arrays, self._mutable = seen.arrays[self._code], seen.mutable[self._code]
        self._kept: list[ast.stmt] = []
        self._moved: list[ast.stmt] = []
        self._changed: set[str] = set()
        """The variables that the moved statements set, or may alter in place."""

    def _draws(self, statement: ast.stmt) -> bool:
        lines = range(statement.lineno, last_line(statement) + 1)
        return any((self._code, line) in self._seen.drawing for line in lines)

    def _divide(self, body: Sequence[ast.stmt]) -> None:
        for it in body:
            follows = self._changed.intersection(_names([it]))
            overwrites = set(_names([it], ast.Store)).intersection(_names(self._moved))
            may_be_skipped = any(map(_returns, self._moved)) or (self._moved and _returns(it))
            if self._draws(it) or follows or overwrites or may_be_skipped:
                self._moved.append(it)
                touched = self._mutable.intersection(_names([it]))
                self._changed |= (touched | set(_names([it], ast.Store))) & self._variables
            else:
                self._kept.append(it)

    def _move_measurements(self, results: Sequence[ast.AST], staying: Sequence[ast.AST]) -> None:
        """Move lines such as `h, w = image.shape` too, so that the method needs only the image."""
        for it in self._kept[::-1]:
            later = self._kept[self._kept.index(it) + 1 :]
            sets, inputs = set(_names([it], ast.Store)), set(_inputs([*self._moved, *results]))
            reads = self._variables.intersection(_names([it], ast.Load))
            if (
                isinstance(it, ast.Assign)
                and sets & inputs
                and not sets & (self._mutable | set(_names([*later, *staying])))
                and reads <= inputs & self._arrays - set(_names(later, ast.Store))
            ):
                self._kept.remove(it)
                self._moved = sorted([it, *self._moved], key=lambda moved: moved.lineno)

    def _arguments(self, results: Sequence[ast.AST]) -> list[str]:
        known = self._parameters | set(_names(self._kept, ast.Store))
        inputs = (name for name in _inputs([*self._moved, *results]) if name in known)
        return sorted(inputs, key=lambda name: name not in self._arrays)

    def _lines_of(self, statements: Sequence[ast.stmt]) -> list[str]:
        """Their lines, with the comments above each."""
        body, lines = self._method.body, self._source.lines
        starts = dict(zip(body, [body[0].lineno - 1, *map(last_line, body)], strict=False))
        return [line for it in statements for line in lines[starts[it] : last_line(it)]]

    def _text(self, node: ast.AST) -> str:
        text = ast.get_source_segment("".join(self._source.lines), node)
        return text if text and "\n" not in text else ast.unparse(node)

    def _results(self, ending: ast.Return) -> dict[ast.expr, str]:
        """The parts of the returned item that the new method makes, and a variable for each."""
        leaves = _leaves(ending.value) if ending.value else []
        changed = self._changed | (self._arrays if self._draws(ending) else set())
        made = [leaf for leaf in leaves if changed.intersection(_names([leaf]))]
        self._move_measurements(made, [leaf for leaf in leaves if leaf not in made])
        passed = self._arguments(made)
        made = [it for it in leaves if it in made or getattr(it, "id", None) in passed]
        results: dict[ast.expr, str] = {it: it.id for it in made if isinstance(it, ast.Name)}
        for number, leaf in enumerate(made, start=1):
            free = (it for it in _names([leaf]) if it in changed and it not in results.values())
            results.setdefault(leaf, next(free, f"result{number}"))
        return {leaf: results[leaf] for leaf in made}

    def _with_results(self, ending: ast.Return, results: dict[ast.expr, str]) -> list[str]:
        """The lines of the `return`, with variables in place of what the new method makes."""
        lines = [line.encode() for line in self._source.lines[: last_line(ending)]]
        for leaf, name in reversed(results.items()):
            first, last = leaf.lineno - 1, (leaf.end_lineno or 0) - 1
            before, after = lines[first][: leaf.col_offset], lines[last][leaf.end_col_offset :]
            lines[first : last + 1] = [before + name.encode() + after]
        return [line.decode() for line in lines[ending.lineno - 1 :]]

    def new_lines(self, name: str) -> list[str] | None:
        """The file with the method `name` split off, or None if no image is at hand to give it."""
        *body, ending = self._method.body
        self._divide(body)
        lines, results = self._source.lines, dict[ast.expr, str]()
        if isinstance(ending, ast.Return) and not any(map(_returns, self._moved)):
            results = self._results(ending)
        else:
            self._moved.append(ending)
        arguments = self._arguments(list(results))
        if not self._arrays.intersection(arguments):
            return None
        outer, inner = (lines[it.lineno - 1][: it.col_offset] for it in (self._method, ending))
        call = f"{self._self}.{name}({', '.join(arguments)})"
        caller, method = [f"{inner}return {call}"], self._lines_of(self._moved)
        if isinstance(ending, ast.Return) and results:
            assignment = f"{inner}{', '.join(results.values())} = {call}"
            comments = self._lines_of([ending])[: ending.lineno - last_line(ending) - 1]
            caller = [assignment, *comments, *self._with_results(ending, results)]
            method += [textwrap.indent(f"return {', '.join(map(self._text, results))}", inner)]
        header = f"{outer}def {name}({', '.join([self._self, *arguments])}):"
        while not method[0].strip():
            del method[0]
        middle = [*self._lines_of(self._kept), *caller, "", header, *method]
        start, end = self._method.body[0].lineno - 1, last_line(ending)
        return [*lines[:start], *(it.rstrip("\n") + "\n" for it in middle), *lines[end:]]


def suggest_change(source: FunctionSource, seen: LineObserver) -> SplitChange | None:
    """The change for a method that draws. It comes from reading the code, and has to be tried."""
    code = source.function.__code__
    owner, holder = seen.owners.get(code), code.co_qualname.rpartition(".")[0]
    if not owner or holder not in (it.__qualname__ for it in owner.__mro__):
        return None
    used = {name for function in seen.functions for name in function.__code__.co_names}
    name = next(it for it in _NAMES if it not in used and not hasattr(owner, it))
    lines = _MethodDivision(source, seen).new_lines(name)
    return SplitChange(source, owner, name, lines) if lines else None
