"""The source of a running function, and running other code in its place for a while."""

import ast
import contextlib
import linecache
import os
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any

from ppa.pytorch.from_torch.calls.continuation import codes_in, find_definition

_WIDTH = 90


def compile_functions(module: ast.Module | str, file: str) -> dict[tuple[str, int], CodeType]:
    """The code of each function in a module, by its name and first line. Nothing is run."""
    with warnings.catch_warnings(action="ignore"):  # which the user saw at the import
        # A notebook's cell may await.
        code = compile(module, file, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    return {(it.co_name, it.co_firstlineno): it for it in codes_in(code)}


@dataclass(frozen=True)
class FunctionSource:
    """A function, with the lines of the file or the notebook's cell that defines it."""

    function: FunctionType
    lines: list[str]

    @classmethod
    def of(cls, function: FunctionType) -> "FunctionSource | None":
        """None if there is no source, or if it has been edited since the function was made."""

        def outline(it: CodeType) -> tuple[object, ...]:
            constants = [repr(c) for c in it.co_consts if isinstance(c, str | float | int)]
            return it.co_names, it.co_varnames, constants, {line for *_, line in it.co_lines()}

        code = function.__code__
        lines = linecache.getlines(code.co_filename, function.__globals__)
        with contextlib.suppress(SyntaxError, KeyError):
            again = compile_functions("".join(lines), code.co_filename)
            if outline(again[code.co_name, code.co_firstlineno]) == outline(code):
                return cls(function, lines)
        return None

    def parse(self) -> tuple[ast.Module, ast.FunctionDef]:
        """A new tree of the module, and the function in it."""
        with warnings.catch_warnings(action="ignore"):
            module = ast.parse("".join(self.lines))
        return module, find_definition(module, self.function.__code__)

    def statement_at(self, line: int) -> tuple[int, str]:
        """The first line and the text of the innermost statement that has this line."""
        statements = (it for it in ast.walk(self.parse()[1]) if isinstance(it, ast.stmt))
        *_, node = (it for it in statements if it.lineno <= line <= last_line(it))
        is_block = hasattr(node, "body") or isinstance(node, ast.Match)
        text = self.lines[node.lineno - 1].strip()
        if not is_block and last_line(node) > node.lineno:
            text = ast.unparse(node)
        return node.lineno, text if len(text) <= _WIDTH else f"{text[: _WIDTH - 1]}…"


def last_line(node: ast.stmt) -> int:
    return node.end_lineno or node.lineno


def file_label(code: CodeType) -> str:
    """The function's file as its user would call it."""
    file = code.co_filename
    if re.search(r"ipykernel|<ipython-input", file):
        return "cell"
    inside = file.removeprefix(os.path.join(os.getcwd(), ""))
    return os.path.basename(inside) if os.path.isabs(inside) else inside


@contextlib.contextmanager
def with_attribute(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute for the length of a block, which may run in the user's own process."""
    old = [getattr(owner, name)] if hasattr(owner, name) else []
    setattr(owner, name, value)
    try:
        yield
    finally:
        if old:
            setattr(owner, name, *old)
        else:
            delattr(owner, name)
