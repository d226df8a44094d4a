"""`label`: make a model-labelled corpus of untranscribed audio."""

from dataclasses import MISSING, dataclass
from pathlib import Path
from typing import Any

from klaam_pipeline import api
from klaam_pipeline.cli.flags import (
    AUDIO_HELP,
    Command,
    CommandOptions,
    flag,
    shared_flags,
)
from klaam_pipeline.config.options import (
    AUDIO_TRACK_HELP,
    CHANNEL_HELP,
    OVERWRITE_HELP,
    DecodingOptions,
)
from klaam_pipeline.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Options(CommandOptions):
    audio: list[Path] = flag(MISSING, AUDIO_HELP, positional=True)
    model: str = flag(MISSING, "the teacher: a CTC model or Whisper, as a folder, a Hub id or an export")
    output_dir: Path = flag(MISSING, "a new folder, or an earlier one to complete")
    min_seconds: float = flag(0.3, "the length of the shortest clip")
    max_seconds: float = flag(20.0, "the length of the longest clip")
    check_model: str | None = flag(None, "a second model, whose CER from the teacher is kept")
    dev: str | None = flag(None, "a transcribed corpus, whose dev split suggests a threshold; it is excluded")
    exclude: list[str] | None = flag(None, "leave out this corpus's dev and test recordings", repeats=True)
    cache_dir: str | None = flag(None, "the folder for --dev's clips; by default under HF_HOME")
    audio_track: int | None = flag(None, AUDIO_TRACK_HELP)
    channel: int | None = flag(None, CHANNEL_HELP)
    strict: bool = flag(False, "exit with code 2 if a recording is corrupt")
    overwrite: bool = flag(False, f"{OVERWRITE_HELP}, and labels that have other settings")


def run(options: Options, **decoding: Any) -> None:
    from klaam_pipeline.pseudo_labels.run import describe as describe_corpus

    manifest = api.label(**options.keywords("strict"), **decoding)
    if manifest:
        print(describe_corpus(options.output_dir, manifest))
        if options.strict and "corrupt_audio" in manifest.rejected:
            raise InputError("some recordings could not be read; mend them, or leave out --strict")


COMMAND = Command(
    run=run,
    options=Options,
    usage="audio [audio ...] --model MODEL --output_dir DIR [options]",
    examples=[
        "archive/ --model runs/mgb5 --lm arabic.arpa.gz --dev corpora/mgb5 --output_dir corpora/archive",
        "archive/ --model openai/whisper-large-v3-turbo --check_model runs/mgb5 --output_dir labels",
    ],
    shared=shared_flags(DecodingOptions, "vad"),
)
