"""Keep the text that a model is scored on out of its language model."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator

logger = logging.getLogger(__name__)

# Inside a longer line, a transcript is known by a run of this many words. Fewer recur by chance.
SHORTEST_PASSAGE = 5
_LONGEST_PASSAGE = 8

Words = tuple[str, ...]


class HeldOutText:
    """Dev and test transcripts. A language model that had read them would flatter their score."""

    def __init__(self, texts: Iterable[str]) -> None:
        self._sentences = set(filter(None, texts))
        self._passages: defaultdict[Words, set[Words]] = defaultdict(set)  # by their first words
        for sentence in self._sentences:
            words = tuple(sentence.split())
            length = min(len(words), _LONGEST_PASSAGE)
            if length >= SHORTEST_PASSAGE:
                for start in range(len(words) - length + 1):
                    passage = words[start : start + length]
                    self._passages[passage[:SHORTEST_PASSAGE]].add(passage)

    def remove_from(self, texts: Iterable[str], source: str) -> Iterator[str]:
        """Yield the texts without the held-out sentences and passages, and say how much was removed."""
        if not self._sentences:
            yield from texts
            return
        removed_words = 0
        for text in texts:
            words = tuple(text.split())
            pieces = [] if text in self._sentences else self._between_passages(words)
            removed_words += len(words) - sum(map(len, pieces))
            yield from map(" ".join, pieces)
        if removed_words:
            logger.warning(
                "%s: %s words repeat dev transcripts, and are left out of the language model, since they "
                "would flatter its score",
                source,
                f"{removed_words:,}",
            )

    def _between_passages(self, words: Words) -> list[Words]:
        pieces = []
        piece_start = 0
        for start in range(len(words) - SHORTEST_PASSAGE + 1):
            for passage in self._passages.get(words[start : start + SHORTEST_PASSAGE], ()):
                if words[start : start + len(passage)] == passage:
                    pieces.append(words[piece_start:start])
                    piece_start = max(piece_start, start + len(passage))
        pieces.append(words[piece_start:])
        return [piece for piece in pieces if piece]
