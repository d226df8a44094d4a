"""Decide what a written value means, now that its key's type is known.

This covers the conventions of flags and recipe files that pydantic lacks: a bare flag is true, `null` is
None, 2e4 is a whole number, and one value stands for a list of one. It checks neither types nor ranges.
"""

import json
from contextlib import suppress
from typing import Any

from klaam_pipeline.config.constraints import accepted_types, advice_for, alternatives
from klaam_pipeline.config.parse import NO_VALUE, RawValue
from klaam_pipeline.errors import InputError

# Their values are compared with a corpus's text, in which 1.10 is not 1.1.
_TEXT_MAPPINGS = ("where", "replacements")


def is_null(raw: RawValue) -> bool:
    """Return whether the value unsets its key."""
    return raw.value is None or (isinstance(raw.value, str) and raw.value in ("null", "None"))


def interpret(key: str, raw: RawValue, annotation: Any) -> Any:
    """Return the Python value that `raw` stands for, in a setting of the annotated type."""
    types = accepted_types(annotation)
    if raw.value is NO_VALUE:
        if bool not in types:
            raise InputError(f"{raw.where}: {key} has no value; {advice_for(annotation)}")
        return True
    if is_null(raw):
        return None
    if list in types and (isinstance(raw.value, list) or str not in types):
        (item_annotation,) = (member.item for member in alternatives(annotation) if member.type is list)
        items = raw.value if isinstance(raw.value, list) else [raw]
        return [interpret(key, item, item_annotation) for item in items]
    if not isinstance(raw.value, str):
        return _as_json_value(raw, keeps_text=key in _TEXT_MAPPINGS)
    if dict in types and raw.value.startswith("{"):
        return _parse_json(key, raw)
    return _parse_scalar(raw.value, types)


def _parse_scalar(text: str, types: set[type]) -> Any:
    if bool in types and text.lower() in ("true", "false"):
        return text.lower() == "true"
    if int in types or float in types:
        with suppress(ValueError):
            return int(text)
        with suppress(ValueError):
            return float(text.replace(".inf", "inf"))  # YAML's way to write infinity
    return text


def _parse_json(key: str, raw: RawValue) -> Any:
    try:
        return json.loads(raw.value)
    except (ValueError, RecursionError):
        raise InputError(f'{raw.where}: {key} is not valid JSON; write it as {{"name": 0.1}}') from None


def _as_json_value(raw: RawValue, keeps_text: bool) -> Any:
    """Return a value whose items have no declared types, with numbers and booleans read as in JSON."""
    if isinstance(raw.value, list):
        return [_as_json_value(item, keeps_text) for item in raw.value]
    if isinstance(raw.value, dict):
        return {key: _as_json_value(item, keeps_text) for key, item in raw.value.items()}
    if isinstance(raw.value, str) and not keeps_text:
        with suppress(ValueError, RecursionError):
            return json.loads(raw.value.lower())
    return raw.value
