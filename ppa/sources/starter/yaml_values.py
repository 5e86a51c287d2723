"""Spelling a value as YAML on one line."""

import json
import re
from typing import Any

_WORD = re.compile(r"(?!(true|false|null)$)[a-z_]+")


def to_yaml(value: Any) -> str:
    """A value as YAML. JSON's values are YAML's too, once bytes that are not UTF-8 are escaped."""
    if isinstance(value, str) and _WORD.fullmatch(value):
        return value
    if isinstance(value, list):
        return f"[{', '.join(map(to_yaml, value))}]"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{to_yaml(key)}: {to_yaml(it)}' for key, it in value.items())}}}"
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace").decode()
