"""How much a language model counts: tuning that, and keeping it with the model."""

import hashlib
import json
import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, astuple, dataclass, fields, replace
from functools import cache
from pathlib import Path

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError

from klaam_pipeline.errors import InputError
from klaam_pipeline.files import write_json
from klaam_pipeline.format_version import NewerFormatError, require_readable_version
from klaam_pipeline.run_layout import LM_WEIGHTS_NAME

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
_CHOICES = {
    "lm_weight": (0.0, 0.15, 0.3, 0.5, 0.75, 1.0, 1.5, 2.0, 3.0),
    "word_bonus": (-3.0, -1.0, 0.0, 1.0, 2.0, 3.5, 5.0, 8.0),
    "unknown_penalty": (0.0, 2.0, 4.0, 6.0, 9.0, 13.0, 18.0, 25.0),
}


@dataclass(frozen=True)
class LMWeights:
    """In natural logs, beside the acoustic score."""

    lm_weight: float = 0.5
    word_bonus: float = 1.0
    unknown_penalty: float = 6.0  # for a word that the language model lacks

    def __post_init__(self) -> None:
        if not all(map(math.isfinite, astuple(self))) or self.lm_weight < 0:
            raise InputError(f"the weights are {self}; give numbers, with an lm_weight of 0 or more")

    def __str__(self) -> str:
        return " ".join(f"--{name} {value:g}" for name, value in asdict(self).items())


@dataclass(frozen=True)
class TunedWeights:
    weights: LMWeights
    lm: str  # a digest of the file
    clips: str  # a digest of their ids

    def save(self, folder: Path) -> None:
        stored = {
            "format_version": FORMAT_VERSION,
            **asdict(self.weights),
            "lm": self.lm,
            "clips": self.clips,
        }
        write_json(folder / LM_WEIGHTS_NAME, stored)


def load_tuned(model: str, lm: Path) -> TunedWeights | None:
    try:
        file = (
            Path(model, LM_WEIGHTS_NAME)
            if Path(model).is_dir()
            else Path(hf_hub_download(model, LM_WEIGHTS_NAME))
        )
        content = file.read_bytes()
    except (OSError, ValueError, EntryNotFoundError):
        logger.info("%s: has no tuned weights, so the usual ones apply; see klaam-pipeline tune", model)
        return None
    try:
        stored = json.loads(content)
        require_readable_version(file, stored["format_version"], FORMAT_VERSION)
        tuned = TunedWeights(
            LMWeights(*(stored[field.name] for field in fields(LMWeights))), stored["lm"], stored["clips"]
        )
    except NewerFormatError:
        raise
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{file}: cannot be read ({error}); run klaam-pipeline tune again") from error
    if tuned.lm != digest_file(lm):
        logger.warning("%s: was tuned for another language model than %s; tune it again", file, lm)
    return tuned


def search(count_errors: Callable[[LMWeights], tuple[int, int]]) -> LMWeights:
    """One weight at a time, until none improves. Of equally good values it takes the middle one."""
    errors, best = cache(count_errors), LMWeights()
    for _ in range(3):
        before = best
        for name, values in _CHOICES.items():
            tried = [replace(best, **{name: value}) for value in values]
            fewest = min(map(errors, tried))
            equals = [weights for weights in tried if errors(weights) == fewest]
            best = equals[len(equals) // 2]
        if best == before:
            break
    return best


def digest_file(file: Path) -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()[:16]


def digest_ids(ids: Sequence[str]) -> str:
    return hashlib.sha256(ascii(sorted(ids)).encode()).hexdigest()[:16]
