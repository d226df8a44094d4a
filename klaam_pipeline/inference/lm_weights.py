"""The weights of a language model in beam search: searching for them, and storing them with a model."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, astuple, dataclass, fields, replace
from functools import cache
from pathlib import Path

from huggingface_hub import _CACHED_NO_EXIST, constants, hf_hub_download, try_to_load_from_cache

from klaam_pipeline.corpora import hub_errors
from klaam_pipeline.errors import HubUnreachableError, InputError
from klaam_pipeline.modeling.model_source import is_missing_file
from klaam_pipeline.run_layout import LM_WEIGHTS_NAME
from klaam_pipeline.storage import fingerprints
from klaam_pipeline.storage.outputs import write_json
from klaam_pipeline.storage.records import DAMAGE_ERRORS, NewerFormatError, require_readable_version

FORMAT_VERSION = 1
_SEARCH_ROUNDS = 3
_SEARCH_GRID = {
    "lm_weight": (0.0, 0.15, 0.3, 0.5, 0.75, 1.0, 1.5, 2.0, 3.0),
    "word_bonus": (-3.0, -1.0, 0.0, 1.0, 2.0, 3.5, 5.0, 8.0),
    "unknown_penalty": (0.0, 2.0, 4.0, 6.0, 9.0, 13.0, 18.0, 25.0),
}


@dataclass(frozen=True, kw_only=True)
class LMWeights:
    """What beam search adds to the acoustic score, in natural logs. As a string, they are flags."""

    lm_weight: float = 0.5  # times the language model's log probability
    word_bonus: float = 1.0
    unknown_penalty: float = 6.0  # for a word that the language model lacks

    def __post_init__(self) -> None:
        if not all(map(math.isfinite, astuple(self))) or self.lm_weight < 0:
            raise InputError(f"the weights are {self}; give numbers, with an lm_weight of 0 or more")

    def __str__(self) -> str:
        return " ".join(f"--{name} {value:g}" for name, value in asdict(self).items())


@dataclass(frozen=True, kw_only=True)
class TunedWeights:
    """The content of lm_weights.json: the weights, and what they were tuned for and on."""

    weights: LMWeights
    lm_digest: str  # of the language model's file
    corpus_digests: tuple[str, ...]  # of the clip ids of each corpus

    def save(self, folder: Path) -> None:
        stored = {
            "format_version": FORMAT_VERSION,
            **asdict(self.weights),
            "lm": self.lm_digest,
            "clips": " ".join(self.corpus_digests),
        }
        write_json(folder / LM_WEIGHTS_NAME, stored)


def load_tuned(model: str) -> TunedWeights | None:
    """Return the weights stored with a local or Hub model, if any."""
    file = locate_file(model, LM_WEIGHTS_NAME)
    return _parse_weights(file, file.read_bytes()) if file else None


def locate_file(model: str, name: str) -> Path | None:
    """Return a file of a model's folder, or download it from the Hub. Return None if there is no such file.

    A failed download raises, because going on without the file would change the transcripts.
    """
    folder = Path(model).expanduser()
    if folder.is_dir():
        return folder / name if (folder / name).is_file() else None
    try:
        return Path(hub_errors.with_retries(lambda: hf_hub_download(model, name)))
    except Exception as error:  # the client's errors share no base class
        if is_missing_file(error):
            return None
        # Offline, the cache is all that there is. It also remembers the files that a repository lacks.
        if constants.HF_HUB_OFFLINE or try_to_load_from_cache(model, name) is _CACHED_NO_EXIST:
            return None
        raise HubUnreachableError(
            f"{model}: its {name} cannot be downloaded ({hub_errors.describe(error)}); try again, or decode "
            "greedily with --no_lm"
        ) from error


def _parse_weights(file: Path, content: bytes) -> TunedWeights:
    try:
        stored = json.loads(content)
        require_readable_version(file, stored["format_version"], FORMAT_VERSION)
        weights = LMWeights(**{field.name: stored[field.name] for field in fields(LMWeights)})
        digests = tuple(str(stored["clips"]).split())
        return TunedWeights(weights=weights, lm_digest=stored["lm"], corpus_digests=digests)
    except NewerFormatError:  # a ValueError too, but the file is not damaged
        raise
    except DAMAGE_ERRORS as error:
        raise InputError(f"{file}: cannot be read ({error}); run klaam-pipeline tune again") from error


def search_weights(count_errors: Callable[[LMWeights], tuple[int, int]]) -> LMWeights:
    """Return the weights with the fewest errors, by coordinate descent over a grid.

    Of equally good values of a weight, the middle one is taken.
    """
    errors_of = cache(count_errors)
    best = LMWeights()
    for _ in range(_SEARCH_ROUNDS):
        previous_best = best
        for name, values in _SEARCH_GRID.items():
            candidates = [replace(best, **{name: value}) for value in values]
            fewest_errors = min(map(errors_of, candidates))
            tied = [weights for weights in candidates if errors_of(weights) == fewest_errors]
            best = tied[len(tied) // 2]
        if best == previous_best:
            break
    return best


def digest_ids(ids: Sequence[str]) -> str:
    """Return a digest of clip ids that does not depend on their order."""
    return fingerprints.digest_bytes(ascii(sorted(ids)).encode())[:16]
