"""Names and phrases that decoding favours: reading their file, and scoring them in beam search."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from klaam_pipeline import files
from klaam_pipeline.errors import InputError
from klaam_pipeline.inference.acoustic_model import AcousticModel

logger = logging.getLogger(__name__)

MAX_HOTWORDS = 10_000
MAX_PHRASE_WORDS = 12
# In natural logs. A long name has more letters to mishear, and is less like any other word.
BONUS_PER_LETTER = 1.0
_MAX_FILE_BYTES = 2**22
_MAX_NAMED = 5  # lines in a message
_ADVICE = "give a text file with a name or a phrase on each line"

Phrase = tuple[str, ...]
WordIds = tuple[int, ...]


def read_hotwords(name: str) -> dict[int, str]:
    """Return the file's names and phrases as they are written, by their line numbers."""
    file = Path(name).expanduser()
    if not file.is_file():
        raise InputError(f"{name}: file not found; {_ADVICE}")
    lines = enumerate(files.read_lines(file, _MAX_FILE_BYTES), start=1)
    hotwords = {number: " ".join(line.split()) for number, line in lines if line.strip()}
    if not hotwords:
        raise InputError(f"{name}: is empty; {_ADVICE}")
    if len(hotwords) > MAX_HOTWORDS:
        raise InputError(f"{name}: has over {MAX_HOTWORDS:,} lines; build a language model from so much text")
    for number, line in hotwords.items():
        if len(line.split()) > MAX_PHRASE_WORDS:
            raise InputError(f"{name}:{number}: has over {MAX_PHRASE_WORDS} words; {_ADVICE}")
        if any(separator in line for separator in ",،;؛"):
            raise InputError(f"{name}:{number}: has a comma or a semicolon, as a list has; {_ADVICE}")
    return hotwords


def spell_hotwords(name: str, model: AcousticModel) -> list[Phrase]:
    """Return the file's phrases as the model writes them. Those that it cannot write are named."""
    rules = model.rules
    phrases = []
    unspellable = []
    for number, line in read_hotwords(name).items():
        words = tuple(rules(line).split())
        if words and all(None not in model.alphabet.tokenize(word) for word in words):
            phrases.append(words)
        else:
            unspellable.append(f"line {number} ({line[:40]})")
    if not phrases:
        raise InputError(f"{name}: has no name that this model can spell; write them in its script")
    if unspellable:
        message = "%s: %d line(s) are not favoured, since the model cannot spell them, such as %s"
        logger.warning(message, name, len(unspellable), ", ".join(unspellable[:_MAX_NAMED]))
    return list(dict.fromkeys(phrases))


class Match(NamedTuple):
    """How far a hypothesis has come in a phrase."""

    words: WordIds = ()
    advance: float = 0.0  # the bonus that it loses again unless it finishes the phrase


class PhraseScorer:
    """The bonus of each next word. A phrase's is paid word by word, so that it stays in the beam."""

    def __init__(self, phrases: Iterable[Phrase], words: Sequence[str]) -> None:
        """`words` are the lexicon, in which a word's id is its index."""
        phrases = list(phrases)
        wanted = {word for phrase in phrases for word in phrase}
        word_ids = {word: word_id for word_id, word in enumerate(words) if word in wanted}
        self.bonuses = {word_id: BONUS_PER_LETTER * len(word) for word, word_id in word_ids.items()}
        self._phrases = {tuple(word_ids[word] for word in phrase) for phrase in phrases}
        self._starts = {phrase[:end] for phrase in self._phrases for end in range(1, len(phrase) + 1)}

    def step(self, match: Match, word_id: int) -> tuple[Match, float]:
        """Return the match after one more word, and the change in the hypothesis's bonus."""
        words = (*match.words, word_id)
        if words not in self._starts:
            if not match.words:
                return match, 0.0
            restarted, bonus = self.step(Match(), word_id)
            return restarted, bonus - match.advance
        bonus = self.bonuses[word_id]
        return Match(words, 0.0 if words in self._phrases else match.advance + bonus), bonus


def favouring(lm: Any | None, scorer: PhraseScorer, lm_weight: float) -> Any:
    """Return a flashlight language model that adds the bonuses to `lm`, whose scores get this weight."""
    from flashlight.lib.text.decoder import LM, LMState

    # The decoder merges the hypotheses that share a state. Without `lm`, one for each match keeps the beam
    # from filling with copies of one text.
    states: defaultdict[Match, Any] = defaultdict(LMState)
    matches: dict[Any, Match] = {}

    class FavouringLM(LM):
        def start(self, start_with_nothing: bool) -> Any:
            return lm.start(start_with_nothing) if lm else states[Match()]

        def score(self, state: Any, word_id: int) -> tuple[Any, float]:
            match, bonus = scorer.step(matches.get(state, Match()), word_id)
            next_state, score = lm.score(state, word_id) if lm else (states[match], 0.0)
            if match.words:
                matches[next_state] = match
            return next_state, score + bonus / lm_weight

        def finish(self, state: Any) -> tuple[Any, float]:
            next_state, score = lm.finish(state) if lm else (state, 0.0)
            return next_state, score - matches.get(state, Match()).advance / lm_weight

    return FavouringLM()
