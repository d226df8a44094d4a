"""`transcribe`: turn audio into text or subtitles."""

from dataclasses import MISSING, asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any, Literal

from klaam_pipeline.cli.flags import (
    AUDIO_HELP,
    CTM_CHANNEL_HELP,
    Command,
    CommandOptions,
    CTMChannel,
    flag,
    shared_flags,
)
from klaam_pipeline.config.options import (
    AUDIO_TRACK_HELP,
    CHANNEL_HELP,
    OVERWRITE_HELP,
    CueLimits,
    DecodingOptions,
)


@dataclass(frozen=True, kw_only=True)
class Options(CommandOptions):
    audio: list[Path] = flag(MISSING, AUDIO_HELP, positional=True)
    model: str = flag(MISSING, "a fine-tuned CTC model or Whisper, as a folder, a Hub id or an export")
    format: list[Literal["txt", "srt", "vtt", "ctm", "json"]] | None = flag(
        None, "one or more output formats, as in srt json, from one decoding (default: txt)", repeats=True
    )
    output_dir: Path | None = flag(None, "write one file for each recording here; by default print")
    ctm_channel: CTMChannel | None = flag(None, CTM_CHANNEL_HELP)
    audio_track: int | None = flag(None, AUDIO_TRACK_HELP)
    channel: int | None = flag(None, CHANNEL_HELP)
    overwrite: bool = flag(False, OVERWRITE_HELP)


def run(options: Options, **decoding: Any) -> None:
    from klaam_pipeline.cli.outputs import Outputs

    limits = CueLimits(
        **{key.name: decoding.pop(key.name) for key in fields(CueLimits) if key.name in decoding}
    )
    outputs = Outputs(
        options.audio,
        options.format or ["txt"],
        options.output_dir,
        None,
        options.ctm_channel,
        overwrite=options.overwrite,
        limits=limits,
    )
    if options.output_dir:
        outputs.skip_finished(_identify_decoding(options, DecodingOptions(**decoding)))
    if outputs.files:
        from klaam_pipeline.inference.recognizer import Recognizer

        recognizer = Recognizer(
            options.model, audio_track=options.audio_track, channel=options.channel, **decoding
        )
        outputs.write_all(recognizer.transcribe_all(outputs.files))


def _identify_decoding(options: Options, decoding: DecodingOptions) -> dict[str, Any]:
    """Return all that decides a recording's transcript."""
    from klaam_pipeline.inference.model_files import identify_hotwords, identify_model, language_model_files
    from klaam_pipeline.storage.fingerprints import digest_file

    return {
        **asdict(replace(decoding, device=None, batch_seconds=None, fast_path=None)),
        "model": identify_model(options.model),
        "lm": list(map(digest_file, language_model_files(options.model, decoding))),
        "hotwords": identify_hotwords(decoding),
        "audio_track": options.audio_track,
        "channel": options.channel,
    }


COMMAND = Command(
    run=run,
    options=Options,
    usage="audio [audio ...] --model MODEL [options]",
    examples=[
        "episode.mp3 --model runs/mgb3",
        "archive/ --model runs/mgb3 --format srt json --output_dir subtitles",
    ],
    shared=[*shared_flags(CueLimits), *shared_flags(DecodingOptions)],
)
