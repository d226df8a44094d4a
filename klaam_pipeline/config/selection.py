"""What `where` and `balance_by` say. They are data: nothing in them is evaluated."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import JsonValue

from klaam_pipeline.config.settings import SettingError

# {column: value, list or bounds}, or flags such as dialect=Najdi,Hijazi and seconds>=2.
Where = dict[str, JsonValue] | list[str] | str
BalanceBy = str | dict[str, JsonValue]  # a column, or {column: {value: share}}

_OPERATORS = {"min": ">=", "max": "<=", "above": ">", "below": "<", "not": "!="}
_FLAG = re.compile(r"([^<>=!]+)(>=|<=|!=|==|=|>|<)(.*)", re.DOTALL)
_SUM_TOLERANCE = 0.011  # so that 0.33 three times counts as 1


@dataclass(frozen=True, kw_only=True)
class Condition:
    """One test of a column. A value may still be text, until the column's type is known."""

    column: str
    operator: str  # = or != with any number of values; >=, <=, > or < with one
    values: tuple[Any, ...]  # None stands for an empty cell

    @property
    def is_threshold(self) -> bool:
        """Whether it compares a number, as a filter on quality does. Those select training clips only."""
        return self.operator not in ("=", "!=")

    def __str__(self) -> str:
        listed = ",".join("" if value is None else str(value) for value in self.values)
        return f"{self.column}{self.operator}{listed}"


@dataclass(frozen=True, kw_only=True)
class Balance:
    """A column, and the share of each of its values. Without `shares` they are equal."""

    column: str
    shares: dict[str, float] | None


def read_where(where: Where | None) -> list[Condition]:
    """Return the conditions, all of which a clip has to meet."""
    if isinstance(where, Mapping):
        return [condition for column, test in where.items() for condition in _read_test(column, test)]
    flags = [where] if isinstance(where, str) else where or []
    return list(map(_read_flag, flags))


def read_categories(where: Where | None) -> list[Condition]:
    """Return those of a run's conditions that select its dev clips too."""
    return [condition for condition in read_where(where) if not condition.is_threshold]


def without_thresholds(where: Where | None) -> Where | None:
    """Return a `where` of which `read_where` gives what `read_categories` does of this one."""
    if not isinstance(where, Mapping):
        flags = [where] if isinstance(where, str) else where or []
        return [flag for flag in flags if not _read_flag(flag).is_threshold] or None
    tests = {column: test for column, test in where.items() if not isinstance(test, Mapping)}
    others = {column: test for column, test in where.items() if isinstance(test, Mapping) and "not" in test}
    return tests | {column: {"not": test["not"]} for column, test in others.items()} or None


def read_balance(balance_by: BalanceBy | None) -> Balance | None:
    if not isinstance(balance_by, Mapping):
        return Balance(column=balance_by, shares=None) if balance_by else None
    column, written = next(iter(balance_by.items()), ("", None))
    if len(balance_by) != 1 or not isinstance(written, Mapping):
        raise SettingError(
            "balance_by is not one column; write dialect, or {dialect: {Najdi: 0.3, Hijazi: 0.7}}",
            "balance_by",
        )
    shares = {str(value): _as_number(share) for value, share in written.items()}
    if not (all(share >= 0 for share in shares.values()) and abs(sum(shares.values()) - 1) <= _SUM_TOLERANCE):
        listed = ", ".join(map(str, written.values()))
        raise SettingError(f"the shares are {listed}; they must be 0 or more and add up to 1", "balance_by")
    return Balance(column=column, shares=shares)


def _read_flag(flag: str) -> Condition:
    match = _FLAG.fullmatch(flag)
    if match is None:
        raise SettingError(
            f"where is {flag!r}; write dialect=Najdi,Hijazi or 'seconds>=2', with quotes around < and >",
            "where",
        )
    operator = "=" if match[2] == "==" else match[2]
    values = [value.strip() or None for value in match[3].split(",")]
    return _condition(match[1].strip(), operator, values)


def _read_test(column: str, test: Any) -> list[Condition]:
    if not isinstance(test, Mapping):
        return [_condition(column, "=", test)]
    for key in test or [""]:
        if key not in _OPERATORS:
            raise SettingError(f"where has {key!r} under {column}; use {', '.join(_OPERATORS)}", "where")
    return [_condition(column, _OPERATORS[key], value) for key, value in test.items()]


def _condition(column: str, operator: str, written: Any) -> Condition:
    values = tuple(written) if isinstance(written, list) else (written,)
    condition = Condition(column=column, operator=operator, values=values)
    if not values or any(isinstance(value, list | dict) for value in values):
        raise SettingError(f"where has no plain value for {column}; give one, or a list of them", "where")
    if operator in ("=", "!="):
        return condition
    if len(values) > 1 or math.isnan(_as_number(values[0])):
        raise SettingError(f"where has {condition}; compare {column} with one number", "where")
    return Condition(column=column, operator=operator, values=(_as_number(values[0]),))


def _as_number(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan
