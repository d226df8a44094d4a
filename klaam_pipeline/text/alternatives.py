"""NIST's alternatives in a reference, such as `{ a / b c / @ }`, where @ is no word at all."""

import re

# Braces are Buckwalter letters too, so they count only where they stand alone, or enclose no others.
_ALTERNATIVES = re.compile(
    r"(?<!\S)\{\s((?:(?!\s[{}](?!\S)).){1,2000})\s\}(?!\S)|(?<!\S)\{([^{}/]{0,1000}/[^{}]{0,1000})\}(?!\S)"
)
_NOTHING = "@"

Choices = tuple[tuple[str, ...], ...]  # for each stretch of a text, the ways to write it


def parse_alternatives(text: str) -> Choices:
    """Return the stretches of a text in order. Those outside braces have a single choice."""
    choices: list[tuple[str, ...]] = []
    position = 0
    for match in _ALTERNATIVES.finditer(text):
        options = [option.strip() for option in (match[1] or match[2]).split("/")]
        choices.append((text[position : match.start()],))
        choices.append(tuple("" if option == _NOTHING else option for option in options))
        position = match.end()
    choices.append((text[position:],))
    return tuple(choices)


def first_alternatives(text: str) -> str:
    """Return a text with the first of each of its alternatives."""
    if "{" not in text:
        return text
    return " ".join(word for options in parse_alternatives(text) for word in options[0].split())
