"""`classify`: give each recording a label, on standard output or in one file of JSON lines."""

import json
import logging
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import MISSING, dataclass
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

from klaam_pipeline import terminal
from klaam_pipeline.cli.flags import SEARCH_SCORES, Command, CommandOptions, flag, shared_flags
from klaam_pipeline.config.options import AUDIO_TRACK_HELP, OVERWRITE_HELP, CorpusOptions, DecodingOptions
from klaam_pipeline.errors import InputError
from klaam_pipeline.storage.outputs import require_replaceable, writing

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Options(CommandOptions):
    audio: list[Path] = flag(MISSING, "audio files, folders of them, or prepared folders", positional=True)
    model: str = flag(MISSING, "an audio classifier: a folder or a Hub id")
    json: bool = flag(False, "print JSON lines, with each class's probability")
    output: Path | None = flag(None, "write those JSON lines here, for --metadata_file or score")
    window_seconds: float | None = flag(
        None, "the length of the windows that long audio is scored in; by default the model's crop_seconds"
    )
    audio_track: int | None = flag(None, AUDIO_TRACK_HELP)
    overwrite: bool = flag(False, OVERWRITE_HELP)


def run(options: Options, **decoding: Any) -> None:
    from klaam_pipeline.audio.ffmpeg import track_specifier
    from klaam_pipeline.evaluation.classify import classify_files, classify_prepared, find_inputs
    from klaam_pipeline.inference.classifier_model import ClassifierModel

    track = track_specifier(CorpusOptions(audio_track=options.audio_track).audio_track)
    files, prepared_folders = find_inputs(options.audio)
    require_replaceable(filter(None, [options.output]), overwrite=options.overwrite)
    model = ClassifierModel(options.model, DecodingOptions(window_seconds=options.window_seconds, **decoding))
    of_clips = (row for folder in prepared_folders for row in classify_prepared(model, folder))
    _write_labels(chain(classify_files(model, files, track), of_clips), options.output, as_json=options.json)


def _write_labels(rows: Iterable[dict[str, Any] | InputError], file: Path | None, *, as_json: bool) -> None:
    """Write each row as it comes. Unreadable recordings are named, and raise at the end."""
    errors = []
    written = 0
    with _opened(file) as output:
        for row in rows:
            if isinstance(row, InputError):
                errors.append(row)
                continue
            print(_as_json_line(row) if as_json or file else _as_plain_line(row), file=output, flush=True)
            written += 1
        if len(errors) == 1 and not written:
            raise errors[0]
    for error in errors:
        logger.warning("%s", error)
    if file:
        logger.info("%s: has the labels of %s recordings", file, f"{written:,}")
    if errors:
        total = written + len(errors)
        raise InputError(f"{len(errors):,} of {total:,} recordings could not be read; they are named above")


@contextmanager
def _opened(file: Path | None) -> Iterator[TextIO]:
    if file is None:
        yield sys.stdout
        return
    file.parent.mkdir(parents=True, exist_ok=True)
    with writing(file) as draft, draft.open("w", encoding="utf-8") as output:
        yield output


def _as_json_line(row: dict[str, Any]) -> str:
    line = json.dumps(row, ensure_ascii=False)
    return line if line.isprintable() else json.dumps(row)  # a file's name may hold anything


def _as_plain_line(row: dict[str, Any]) -> str:
    cells = (row.get("audio") or row["id"], row["label"], f"{row['confidence']:.3f}")
    return "\t".join(map(terminal.one_line, cells))


COMMAND = Command(
    run=run,
    options=Options,
    usage="audio [audio ...] --model MODEL [options]",
    examples=["episode.mp3 --model runs/adi5", "archive/ --model runs/adi5 --output dialects.jsonl"],
    shared=shared_flags(
        DecodingOptions, "lm", "beam_size", "target_lang", "window_seconds", "vad", *SEARCH_SCORES
    ),
)
