"""`align`: find the times of a known transcript's words."""

import logging
from dataclasses import MISSING, dataclass
from pathlib import Path
from typing import Any, Literal

from klaam_pipeline.cli.flags import (
    CTM_CHANNEL_HELP,
    SEARCH_SCORES,
    Command,
    CommandOptions,
    CTMChannel,
    flag,
    shared_flags,
)
from klaam_pipeline.config.options import (
    AUDIO_TRACK_HELP,
    ENCODING_HELP,
    MIN_SPOKEN_SCORE,
    OVERWRITE_HELP,
    DecodingOptions,
    Script,
)
from klaam_pipeline.errors import InputError

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Options(CommandOptions):
    audio: Path = flag(MISSING, "one recording", positional=True)
    text: Path = flag(
        MISSING, "its transcript: plain text, or subtitles that may be out of sync", positional=True
    )
    model: str = flag(MISSING, "a fine-tuned CTC model, as a folder, a Hub id or an export")
    max_seconds: float = flag(20.0, "the maximum duration of one utterance in the output")
    min_align_score: float = flag(
        MIN_SPOKEN_SCORE, "mark an utterance with a lower score as never spoken, so that it is no clip"
    )
    format: Literal["jsonl", "ctm", "srt", "vtt"] = flag("jsonl", "the output format")
    output_dir: Path | None = flag(None, "write one file for each recording here; by default print")
    ctm_channel: CTMChannel | None = flag(None, CTM_CHANNEL_HELP)
    audio_track: int | None = flag(None, AUDIO_TRACK_HELP)
    overwrite: bool = flag(False, OVERWRITE_HELP)
    script: Script = flag(
        "auto", "whether transcripts are Buckwalter transliteration; auto decides for each file"
    )
    encoding: str | None = flag(None, ENCODING_HELP)


def run(options: Options, **decoding: Any) -> None:
    from klaam_pipeline.cli.outputs import Outputs
    from klaam_pipeline.corpora.parsing.cue_files import SUBTITLE_SUFFIXES
    from klaam_pipeline.corpora.parsing.plain_text import read_text
    from klaam_pipeline.inference.resync import SubtitleFile

    if not options.audio.is_file():
        raise InputError(f"{options.audio}: file not found; give one recording, and then its text")
    outputs = Outputs(
        [options.audio],
        [options.format],
        options.output_dir,
        options.text,
        options.ctm_channel,
        overwrite=options.overwrite,
    )
    outputs.require_replaceable()
    cues = None
    if options.format in ("srt", "vtt") and options.text.suffix.lower() in SUBTITLE_SUFFIXES:
        cues = SubtitleFile(options.text, options.script, options.encoding)
    text = (
        cues.text if cues else "\n".join(read_text(options.text, options.script, encoding=options.encoding))
    )
    from klaam_pipeline.inference.recognizer import Recognizer

    # Aligning needs no language model, so the model's own is not loaded.
    recognizer = Recognizer(options.model, lm=False, audio_track=options.audio_track, **decoding)
    alignment = recognizer.align(
        options.audio, text, max_seconds=options.max_seconds, min_score=options.min_align_score
    )
    if unspoken := [utterance for utterance in alignment.utterances if not utterance.is_spoken]:
        message = "%s: %d utterances seem never to be spoken, such as %r; JSON lines mark them with _skipme"
        logger.warning(message, options.text, len(unspoken), unspoken[0].text[:80])
    if cues:
        outputs.write(options.audio, options.format, cues.with_times_of(alignment, options.format))
    else:
        outputs.write_all([(options.audio, alignment)])


COMMAND = Command(
    run=run,
    options=Options,
    usage="audio text --model MODEL [options]",
    examples=["lecture.mp3 lecture.txt --model runs/mgb3 --output_dir corpora/lectures"],
    shared=shared_flags(DecodingOptions, "lm", "beam_size", "vad", *SEARCH_SCORES),
)
