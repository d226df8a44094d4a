"""The ranges and choices that annotate a setting's type, and how to describe them.

This module imports nothing heavy, because `--help` reads it.
"""

from dataclasses import dataclass
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin


@dataclass(frozen=True, kw_only=True)
class Range:
    """The bounds of a number. It must be finite, unless `at_most` is infinity."""

    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None
    below: float | None = None
    advice: str | None = None  # replaces the description of the bounds in an error message

    def describe(self) -> str:
        """Return the bounds as words that follow "a number"."""
        at_most = None if self.at_most == float("inf") else self.at_most
        if self.at_least is not None and at_most is not None:
            return f"from {self.at_least} to {at_most}"
        bounds = {"of at least": self.at_least, "above": self.above, "up to": at_most, "below": self.below}
        return " and ".join(f"{words} {bound}" for words, bound in bounds.items() if bound is not None)


@dataclass(frozen=True)
class OneOf:
    """The values that a string may have. Unlike Literal, it lets typed callers pass any `str`."""

    choices: tuple[str, ...]


Count = Annotated[int, Range(at_least=0)]
PositiveCount = Annotated[int, Range(at_least=1)]
SmallCount = Annotated[int, Range(at_least=1, at_most=1024)]  # of processes or layers
Width = Annotated[int, Range(at_least=1, at_most=16_384)]
NonNegative = Annotated[float, Range(at_least=0)]
Positive = Annotated[float, Range(above=0)]
Probability = Annotated[float, Range(at_least=0, at_most=1)]
BelowOne = Annotated[float, Range(at_least=0, below=1)]


@dataclass(frozen=True, kw_only=True)
class Alternative:
    """One member of a setting's type: `Probability | None` has two."""

    type: type
    range: Range = Range()
    choices: tuple[Any, ...] = ()
    item: Any = None  # the annotation of a list's items


# Not cached: `a | b` equals `b | a`, but messages and --help follow the order.
def alternatives(annotation: Any) -> tuple[Alternative, ...]:
    """Return the members of a type annotation, each with its range or choices."""
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if origin in (Union, UnionType):
        return tuple(alternative for member in arguments for alternative in alternatives(member))
    if origin is Literal:
        return (Alternative(type=type(arguments[0]), choices=arguments),)
    if origin is Annotated:
        base, constraint = arguments
        if isinstance(constraint, OneOf):
            return (Alternative(type=base, choices=constraint.choices),)
        return (Alternative(type=base, range=constraint),)
    if origin is list:
        return (Alternative(type=list, item=arguments[0]),)
    return (Alternative(type=origin or annotation),)


def accepted_types(annotation: Any) -> set[type]:
    """Return the plain types in an annotation, such as {float, NoneType}."""
    return {alternative.type for alternative in alternatives(annotation)}


def advice_for(annotation: Any) -> str:
    """Return what to do about a value that the annotation refuses."""
    members = [member for member in alternatives(annotation) if member.type is not NoneType]
    if not members:
        return "remove it"
    first = members[0]
    if first.range.advice:
        return first.range.advice
    if first.choices:
        return f"use one of {', '.join(first.choices)}"
    if first.type is list:
        return f"{advice_for(first.item)}, or a list of them"
    return "give " + ", or ".join(_describe(member) for member in members)


_TYPE_WORDS: dict[type, str] = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "one string",
    list: "a list",
    dict: "a mapping of JSON values",
}


def _describe(alternative: Alternative) -> str:
    if alternative.choices:
        return " or ".join(map(str, alternative.choices))
    return f"{_TYPE_WORDS[alternative.type]} {alternative.range.describe()}".rstrip()
