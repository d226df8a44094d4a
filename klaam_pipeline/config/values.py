"""Giving a written value the type of its key."""

import json
import math
import re
from typing import Any

from klaam_pipeline.config.parse import RawValue
from klaam_pipeline.errors import InputError

_BOOLEANS = {
    **dict.fromkeys(["true", "yes", "on", "1"], True),
    **dict.fromkeys(["false", "no", "off", "0"], False),
}
_WANTED = {"bool": "true or false", "int": "a whole number", "float": "a number, such as 0.5 or 3e-4"}


def typed(key: str, written: RawValue, annotation: str) -> Any:
    """The value of `key`, whose type is spelt `annotation`, such as `float | None`."""
    # What a list or dict holds is not what the key itself may be.
    types = set(re.findall(r"\w+", re.sub(r"\b(list|dict)\[[^]]*\]", r"\1", annotation)))
    value = written.value
    if (item := re.fullmatch(r"list\[(str|float)\] \| None", annotation)) and value not in (None, "null"):
        items = value if isinstance(value, list) else [written]
        return [typed(key, each, item[1]) for each in items]
    if isinstance(value, str):
        try:
            return _scalar(value, types)
        except ValueError:
            found = repr(value)
    elif value is None:
        if "bool" in types:
            return True
        found = "empty"
    else:
        if type(value).__name__ in types:
            return _untyped(written)
        found = "a list" if isinstance(value, list) else "a mapping"
    wanted = next((phrase for name, phrase in _WANTED.items() if name in types), "one value")
    wanted += ", or auto" * ("auto" in types)
    raise InputError(f"{written.where}: {key} is {found}; give {wanted}")


def _scalar(text: str, types: set[str]) -> Any:
    if text in ("null", "None"):
        if "None" in types:
            return None
        raise ValueError(text)
    if "bool" in types and text.lower() in _BOOLEANS:
        return _BOOLEANS[text.lower()]
    if "dict" in types and text.startswith("{"):
        return json.loads(text)
    if "str" in types or (text == "auto" and text in types):
        return text
    if "list" in types:
        return [text]
    number = float(text)
    if "float" in types and math.isfinite(number):
        return number
    if "int" in types and number.is_integer():
        return int(text) if text.isdigit() else int(number)
    raise ValueError(text)


def _untyped(written: RawValue) -> Any:
    """A value inside a list or mapping, typed as JSON would type it."""
    if isinstance(written.value, list):
        return [_untyped(item) for item in written.value]
    if isinstance(written.value, dict):
        return {key: _untyped(item) for key, item in written.value.items()}
    text = written.value or ""
    try:
        return json.loads(text.lower())
    except ValueError:
        return text
