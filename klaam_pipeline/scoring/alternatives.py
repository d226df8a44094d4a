"""Choose, among a reference's alternatives, those that are closest to the hypothesis, as sclite does."""

from collections.abc import Callable

from klaam_pipeline.text.alternatives import Choices

# For each prefix of the hypothesis: the fewest edits that reach it, and the options chosen on the way.
_Row = list[tuple[int, tuple[str, ...]]]


def closest_reference(choices: Choices, hypothesis: str, normalize: Callable[[str], str]) -> str:
    """Return the way to write the reference that needs the fewest word edits."""
    hypothesis_words = normalize(hypothesis).split()
    row: _Row = [(insertions, ()) for insertions in range(len(hypothesis_words) + 1)]
    for options in choices:
        rows = []
        for option in options:
            extended = [(edits, (*chosen, option)) for edits, chosen in row]
            for word in normalize(option).split():
                extended = _next_row(extended, word, hypothesis_words)
            rows.append(extended)
        row = [min(cells, key=_edits) for cells in zip(*rows, strict=True)]
    _, chosen = row[-1]
    return " ".join(chosen)


def _next_row(above: _Row, word: str, hypothesis_words: list[str]) -> _Row:
    """Return the next row of the edit distance table, for one more reference word."""
    row = [(above[0][0] + 1, above[0][1])]
    for column, hypothesis_word in enumerate(hypothesis_words):
        substitution_cost = 0 if word == hypothesis_word else 1
        diagonal = (above[column][0] + substitution_cost, above[column][1])
        deletion = (above[column + 1][0] + 1, above[column + 1][1])
        insertion = (row[column][0] + 1, row[column][1])
        row.append(min(diagonal, deletion, insertion, key=_edits))
    return row


def _edits(cell: tuple[int, tuple[str, ...]]) -> int:
    return cell[0]
