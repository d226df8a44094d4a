"""How a corpus is read, and how audio is decoded. Each option is both a flag and a keyword."""

from dataclasses import dataclass, field
from typing import Any

from klaam_pipeline.errors import InputError, require_choice

DTYPES = ("auto", "float32", "bfloat16", "float16")


def setting(default: Any, help: str, **metadata: bool) -> Any:
    return field(default=default, metadata={"help": help, **metadata})


def _column(holds: str) -> Any:
    return setting(None, f"the column of {holds}; its number where there is no header")


@dataclass(frozen=True, kw_only=True)
class CorpusOptions:
    format: str | None = setting(None, "the corpus's layout; detected by default")
    script: str = setting("auto", "buckwalter or native; detected in each file by default")
    encoding: str | None = setting(
        None, "the transcripts' encoding, where it is not UTF-8 or Windows-1256 and has no byte order mark"
    )
    config: str | None = setting(
        None, "a Hub dataset's config, a language's folder, or MASC's clean or noisy"
    )
    channel: int | None = setting(None, "the channel to keep, from 1; by default all are mixed")
    max_wmer: float = setting(80.0, "MGB-2 and QASR: the highest WMER to keep, in per cent")
    tier: str | None = setting(None, "TextGrid: the one tier to read")
    word_times: str | None = setting(None, "a CTM file in the corpus, by which long segments are split")
    join_seconds: float | None = setting(None, "join short neighbours of one speaker up to this length")
    dev_share: float = setting(0.0, "the share of train to set apart as dev")
    test_share: float = setting(0.0, "the share of train to set apart as test")

    audio_column: str | None = _column("audio")
    text_column: str | None = _column("transcripts")
    start_column: str | None = _column("start times")
    end_column: str | None = _column("end times")
    duration_column: str | None = _column("durations")
    speaker_column: str | None = _column("speakers")
    id_column: str | None = _column("ids")

    def __post_init__(self) -> None:
        require_choice("script", self.script, ("auto", "buckwalter", "native"))
        if self.channel is not None and self.channel < 1:
            raise InputError(f"channel is {self.channel}; channels count from 1, which is the left")
        if not (self.dev_share >= 0 and self.test_share >= 0 and self.dev_share + self.test_share < 1):
            raise InputError(
                "dev_share and test_share are fractions, such as 0.05, that add up to less than 1"
            )
        if not (self.max_wmer >= 0 and (self.join_seconds is None or self.join_seconds > 0)):
            raise InputError("max_wmer must be 0 or more, and join_seconds more than 0")


@dataclass(frozen=True, kw_only=True)
class DecodingOptions:
    lm: str | None = setting(None, "an ARPA language model, for beam search")
    lm_weight: float | None = setting(None, "how much it counts; by default as tuned, or 0.5")
    word_bonus: float | None = setting(None, "added for each word; by default as tuned, or 1")
    unknown_penalty: float | None = setting(None, "for a word that it lacks; by default as tuned, or 6")
    beam_size: int = setting(50, "default: 50; tune uses 25")
    device: str | None = setting(None, "such as cpu or cuda:1; by default a GPU if there is one")
    dtype: str = setting(
        "auto", f"{', '.join(DTYPES)}; auto is bfloat16 where the hardware has it (default: %(default)s)"
    )
    batch_seconds: float | None = setting(None, "audio in one batch; by default 240 on a GPU and 20 on a CPU")
    window_seconds: float | None = setting(None, "by default the model's longest training clip, from 6 to 20")
    target_lang: str | None = setting(None, "MMS: the adapter to use; ara where there is one")
    fast_path: bool | None = setting(None, "a quicker way to the same output; on where it applies")
