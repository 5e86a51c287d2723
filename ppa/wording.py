"""Rewords ppa's messages for whoever reads them: flags, Python arguments, or a spec's keys.

A message is written once, with `--overwrite` or `overwrite=True`, with `ppa build` in backticks,
and with an op's option as a spec has it. Errors, findings and printed lines pass through
`translate`. That rewrites a term only inside a sentence that is a string in ppa's own source, and
never what was formatted into one, so a path or a column named `--split` stays as it is.
"""

import ast
import contextlib
import functools
import keyword
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path


@dataclass
class Audience:
    """How this process uses ppa."""

    on_command_line: bool = False
    has_spec: bool = False
    """It has read a YAML spec. Until then, any options of ops were written in Python."""


audience = Audience()

HOLE = "\0"
"""Stands for a value that is formatted into a message."""
SWITCHES = ["allow-drop", "allow-frozen", "allow-lossy", "confirm", "exact", "mix", "overwrite"]
SWITCHES += ["remove", "repair", "write"]
"""The flags that take no value."""
ARGUMENTS = {"spec": "pipeline", "set": "settings", "rule": "rules"}
"""The flags whose Python argument has another name."""
OTHER_PROGRAMS = re.compile(r"(pip install|docker run|torchrun|tar( file again \w+)?) --")
"""A message that matches this has flags that are not ppa's."""

_FLAG = r"(?<![\w-])(?<!var\()--(?P<flag>[a-z][a-z-]*)"
_FLAG_VALUE = r"""(?:\ (?P<value>"[^"]*"|\0|(?:[A-Z]+|\d[\w/]*|skip|local|memory)\b))?"""
_COMMAND = r"`(?P<command>ppa\ [^`]+)`"
_KEYWORD = (
    r"(?<![\w.])(?P<keyword>whole|swap|workers|verify|start_method|executor|on_error|cache|split"
    rf"|storage|samples|budget|codec|format|{'|'.join(SWITCHES).replace('-', '_')})="
    r'(?P<argument>"[^"]*"|[\w\0]*)(?: to (?:ppa\.)?from_torch)?'
)
_OPTION = (
    r"\b(?P<option>random|random_table|independent|fields|masks|boxes|exif|salvage|grey_range|dtype"
    r"|padding_mode|crowds|empty|labels|quoted|header|encoding): "
    r"(?P<setting>\[.*?\]|true|false|(?<=exif: )[\w\0]+|\w+(?=[.,]|$))|\bnull(?= to| for)"
)
_WORDS_OF_A_SENTENCE = 2


def _terms() -> re.Pattern[str]:
    """What this process's user would have written otherwise."""
    terms = _KEYWORD if audience.on_command_line else f"{_COMMAND}|{_FLAG}{_FLAG_VALUE}"
    return re.compile(terms if audience.has_spec else f"{terms}|{_OPTION}")


def _python_value(word: str) -> str:
    if word in ("true", "false"):
        return word.capitalize()
    return word if re.fullmatch(r'[\d.]+|[A-Z]+|\0|".*"', word) else f'"{word}"'


def _python_name(flag: str) -> str:
    return ARGUMENTS.get(flag, flag.replace("-", "_"))


def _as_argument(flag: str, value: str | None) -> str:
    if flag in (*SWITCHES, "no-swap"):
        argument = "swap=False" if flag == "no-swap" else f"{_python_name(flag)}=True"
        return f"{argument} {value}" if value else argument
    name = _python_name(flag)
    argument = f"{name}={_python_value(value)}" if value else f"`{name}`"
    return f"ppa.load's {argument}" if flag == "data" else argument


def _as_flag(name: str, value: str) -> str:
    if name == "whole":
        return "whole=True to ppa.from_torch, in the function that makes the dataset"
    if name in ("workers", "verify", "start_method", "executor"):
        return f"ppa.Loader's {name}={value}"
    flag = "--no-swap" if name == "swap" else f"--{name.replace('_', '-')}"
    return flag if value in ("True", "False", "") else f"{flag} " + value.strip('"')


def _as_call(words: list[str], *, is_example: bool = False) -> str:
    """The Python call that does what a command does. An example's words are ppa's own."""
    rest, values, named = iter(words[2:]), [], {}

    def literal(word: str) -> str:
        return _python_value(word) if is_example else repr(word)

    for word in rest:
        if word == "--":
            values.append(f"[{', '.join(map(literal, rest))}]")
        elif word == "--no-swap":
            named["swap"] = "False"
        elif not re.fullmatch(_FLAG, word):
            values.append(literal(word))
        elif (flag := word[2:]) in SWITCHES:
            named[_python_name(flag)] = "True"
        else:
            value = next(rest)
            is_count = flag in ("target", "ranks") and value.isdigit()
            named[_python_name(flag)] = value if is_count else literal(value)
    if loading := [f"{name}={named.pop(name)}" for name in ("data", "swap") if name in named]:
        values[0] = f"ppa.load({', '.join([values[0], *loading])})"
    arguments = ", ".join([*values, *map("=".join, named.items())])
    function = f"ppa.{words[1]}{'_' if keyword.iskeyword(words[1]) else ''}"
    return function if is_example and not arguments else f"{function}({arguments})"


def _respell(term: re.Match[str]) -> str:
    part = term.groupdict()
    if part.get("command"):
        return f"`{_as_call(shlex.split(part['command']), is_example=True)}`"
    if part.get("flag"):
        return _as_argument(part["flag"], part["value"])
    if part.get("keyword"):
        return _as_flag(part["keyword"], part["argument"])
    if not part["option"]:
        return "None"
    if part["setting"] == HOLE:
        return f'{part["option"]}="{HOLE}"'
    return f"{part['option']}=" + re.sub(r"\w+", lambda it: _python_value(it[0]), part["setting"])


def spell(own_text: str) -> str:
    """Text that holds nothing of the user's, such as a flag's name, as the user would write it."""
    return own_text if OTHER_PROGRAMS.search(own_text) else _terms().sub(_respell, own_text)


def spell_command(*words: str) -> str:
    """A whole command, such as `"ppa", "report", "--db", path`, for the user to copy and run."""
    return shlex.join(words) if audience.on_command_line else _as_call(list(words))


def spell_value(value: object) -> str:
    """The value of an op's option, as the user wrote it."""
    if audience.has_spec and (value is None or isinstance(value, bool)):
        return "null" if value is None else str(value).lower()
    return repr(value)


def strings_in(node: ast.AST) -> Iterator[tuple[ast.expr, str]]:
    """Each string in some code, with a `HOLE` for each value in it. Docstrings are left out."""
    children = list(ast.iter_child_nodes(node))
    if isinstance(node, ast.JoinedStr):
        parts = (it.value if isinstance(it, ast.Constant) else HOLE for it in node.values)
        yield node, "".join(map(str, parts))
        children = [it for it in node.values if not isinstance(it, ast.Constant)]
    elif isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield node, node.value
    elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
        return
    for child in children:
        yield from strings_in(child)


def is_sentence(string: str) -> bool:
    """Whether it has enough words beside its terms that no name of the user's could match it."""
    return len(re.findall(r"\b[A-Za-z]+\b", _terms().sub("", string))) >= _WORDS_OF_A_SENTENCE


@functools.cache
def _sources() -> list[bytes]:
    paths = (path for path in Path(__file__).parent.rglob("*.py") if path != Path(__file__))
    return [path.read_bytes() for path in paths if path.parent.name != "cli"]


@functools.cache
def _strings_of(source: bytes) -> list[str]:
    return [string for _, string in strings_in(ast.parse(source))]


@functools.cache
def _own_strings_with(word: str) -> list[str]:
    with contextlib.suppress(OSError, SyntaxError):  # ppa is being replaced while it runs
        files = (source for source in _sources() if word.encode() in source)
        return [string for source in files for string in _strings_of(source) if word in string]
    return []


def _replace(text: str, old: str, new: str) -> str:
    """Replace a sentence wherever the text has it, and keep the values in its holes."""
    olds, news = (it.removeprefix(HOLE).split(HOLE) for it in (old, new))
    pattern = "(.*?)".join(map(re.escape, olds))
    if old.endswith(HOLE):  # nothing shows where its value ends
        pattern = pattern.removesuffix("(.*?)") + r"(\w*)"

    def filled(found: re.Match[str]) -> str:
        return "".join(map("".join, zip(news, (*found.groups(), ""), strict=True)))

    return re.sub(pattern, filled, text, flags=re.DOTALL)


def translate(text: str) -> str:
    """The text with ppa's own sentences in it reworded for this process's user."""
    words = {re.split(r"(?<=[=:])| ", term[0])[0] for term in _terms().finditer(text)}
    sentences = {string for word in words for string in _own_strings_with(word)}
    for sentence in sorted(sentences, key=lambda it: (-len(it), it)):
        if all(piece in text for piece in sentence.split(HOLE)) and is_sentence(sentence):
            text = _replace(text, sentence, spell(sentence))
    return text
