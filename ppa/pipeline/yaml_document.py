"""Reads a spec's YAML within size limits, and finds the line of any of its values."""

import re
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import yaml

from ppa.errors import SpecError
from ppa.pipeline.yaml_whitespace import normalize_whitespace, unusual_character_note

MAX_BYTES = 256 * 1024
MAX_DEPTH = 20
MAX_VALUES = 10_000
"""Counted with every alias expanded. So are the values' characters, against `MAX_BYTES`."""


class _NodeSize(NamedTuple):
    """The size of a YAML node, with its aliases expanded."""

    values: int
    characters: int
    levels: int


class _BoundedYamlLoader(yaml.SafeLoader):
    """A YAML loader that counts as it reads, to refuse a hostile file before it costs anything."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._depth = self._values = self._characters = 0
        self._sizes: dict[yaml.Node, _NodeSize] = {}

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        event = self.peek_event()  # type: ignore[no-untyped-call]
        values, characters = self._values, self._characters
        self._depth += 1
        self._check_limits(event, levels=0)
        node = super().compose_node(parent, index)
        assert node is not None
        self._depth -= 1
        if not isinstance(event, yaml.AliasEvent):
            self._values += 1
            self._characters += len(node.value) if isinstance(node, yaml.ScalarNode) else 0
            below = max((self._sizes[child].levels for child in _children(node)), default=0)
            added = self._values - values, self._characters - characters
            self._sizes[node] = _NodeSize(*added, below + 1)
            _refuse_repeated_keys(node)
        elif node in self._sizes:
            self._values += self._sizes[node].values
            self._characters += self._sizes[node].characters
        else:
            raise _yaml_error("an alias refers to a value that contains it", event.start_mark)
        self._check_limits(event, levels=self._sizes[node].levels)
        return node

    @classmethod
    def scalar_spans(cls, text: str) -> list[range]:
        """Where the keys and values are in a YAML text."""
        (loader := cls(text)).get_single_node()
        scalars = (node for node in loader._sizes if isinstance(node, yaml.ScalarNode))
        return [range(node.start_mark.index, node.end_mark.index) for node in scalars]

    def _check_limits(self, event: Any, levels: int) -> None:
        if self._depth + levels > MAX_DEPTH:
            problem = f"it nests deeper than the limit of {MAX_DEPTH} levels"
        elif self._values > MAX_VALUES:
            problem = f"it expands to more than the limit of {MAX_VALUES:,} values"
        elif self._characters > MAX_BYTES:
            problem = f"its aliases expand to more than the limit of {MAX_BYTES // 1024} KiB"
        else:
            return
        raise _yaml_error(problem, event.start_mark)


# YAML 1.2's scalars. In PyYAML's own 1.1, `no` is false, `010` is 8 and `1e-3` is text.
for _tag, _pattern in {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9]{0,17})",
    "float": r"[-+]?(([0-9]+\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+)",
    "merge": r"<<",
}.items():
    _regex = re.compile(f"({_pattern})$")
    _BoundedYamlLoader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", _regex, None)


def _yaml_error(problem: str, mark: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


def _children(node: yaml.Node) -> list[yaml.Node]:
    if isinstance(node, yaml.MappingNode):
        return [child for pair in node.value for child in pair]
    return list(node.value) if isinstance(node, yaml.SequenceNode) else []


def _refuse_repeated_keys(node: yaml.Node) -> None:
    seen = set()
    for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
        if isinstance(key, yaml.ScalarNode):
            if key.value in seen:
                raise _yaml_error(f'"{key.value}" is given twice', key.start_mark)
            seen.add(key.value)


class YamlDocument:
    """A spec file's YAML as plain data, which can add the line's number to an error."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            data = self._read()
            text = data.decode(yaml.reader.Reader(data).encoding)
            self._text = normalize_whitespace(text, _BoundedYamlLoader.scalar_spans)
            loader = _BoundedYamlLoader(self._text)
            self._root = loader.get_single_node()
            self.data: object = self._root and loader.construct_document(self._root)
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            problem = str(error.problem).replace("'\\t'", "a tab (indent with spaces)")
            raise SpecError(f"{path}:{line}: this is not a valid spec: {problem}.") from None
        except yaml.YAMLError:
            raise SpecError(f"{path} is not UTF-8 text. Save the spec as UTF-8.") from None
        except (ValueError, KeyError, AttributeError) as error:  # PyYAML, on `!!int x` and the like
            raise SpecError(f"{path}: a value does not fit its !! tag: {error}.") from None

    def _read(self) -> bytes:
        try:
            with self.path.open("rb") as file:
                text = file.read(MAX_BYTES + 1)
        except OSError as error:
            raise SpecError(
                f"{self.path}: {error.strerror}. Name a spec file; `ppa init FOLDER` writes one."
            ) from None
        if len(text) > MAX_BYTES:
            raise SpecError(f"{self.path} is over the limit of {MAX_BYTES // 1024} KiB for a spec.")
        return text

    def located(self, error: SpecError) -> SpecError:
        """The error, with the file and the line that its path leads to."""
        number = self._line_of(error.path)
        note = unusual_character_note("".join(self._text.split("\n")[number - 1 : number]))
        return SpecError(f"{self.path}:{number}: {error}{note}", error.path)

    def _line_of(self, path: tuple[str | int, ...]) -> int:
        """The line of the value at `path`, or of the nearest one above it that exists."""
        node, line = self._root, 0
        for step in path:
            if isinstance(node, yaml.SequenceNode) and isinstance(step, int):
                node = node.value[step]
                line = node.start_mark.line
            elif isinstance(node, yaml.MappingNode):
                for key, value in node.value:
                    if key.value == step:
                        node, line = value, key.start_mark.line
        return line + 1
