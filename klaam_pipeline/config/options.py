"""The options for reading a corpus and for decoding audio. Each is both a flag and a Python keyword."""

import math
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from klaam_pipeline.config.constraints import BelowOne, NonNegative, OneOf, Positive, PositiveCount, Range
from klaam_pipeline.config.validation import SettingError, validate_fields

DTYPES = ("auto", "float32", "bfloat16", "float16")
MIN_SPOKEN_SCORE = 0.05  # of an alignment: a twentieth of the best guess's probability, for every letter
DEFAULT_LABEL_COLUMN = "dialect"
SCRIPTS = ("auto", "buckwalter", "native")
# Only for --help: the registry of readers checks the name, and is slow to import.
FORMAT_NAMES = (
    "arrow, mgb2, mgb5, mgb3, common_voice, masc, sada, fleurs, arabic_speech_corpus, kaldi, lhotse, "
    "parquet, jsonl, table, subtitles, textgrid, stm, ctm, elan, transcriber, whisper, sidecar, webdataset, "
    "adi17, adi5, class_folders"
)
ENCODING_HELP = (
    "the text encoding of the transcripts, such as iso-8859-6; not needed for UTF-8, Windows-1256 or a file "
    "with a byte order mark"
)

AUDIO_TRACK_HELP = "the audio track of a video that has several, counted from 1; by default the Arabic one"

DType = Annotated[str, OneOf(DTYPES)]
Script = Annotated[str, OneOf(SCRIPTS)]
_Channel = Annotated[int, Range(at_least=1, advice="channels count from 1, which is the left")]
_BeamSize = Annotated[int, Range(at_least=1, at_most=100_000)]
_Percentage = Annotated[float, Range(at_least=0, at_most=math.inf)]
_Length = Annotated[float, Range(above=0, at_most=math.inf)]

# The headings in --help.
_READING = "reading the corpus"
_COLUMNS = "column names (found automatically; give a number, from 1, where a table has no header)"
_LANGUAGE_MODEL = "language model"
_DECODING = "device and batching"


def setting(default: Any, help: str, group: str, *, in_config: bool = False, hashable: bool = True) -> Any:
    """Return a dataclass field that is also a flag.

    Args:
        default: The value when the setting is left out.
        help: Its description in --help.
        group: The heading that --help lists it under.
        in_config: Whether it overrides the key of the same name in the model's configuration.
        hashable: False for a list or a mapping, which then is compared but not hashed.
    """
    metadata = {"help": help, "group": group, "in_config": in_config}
    return field(default=default, metadata=metadata, hash=hashable)


@dataclass(frozen=True, kw_only=True)
class CorpusOptions:
    """The options for reading a corpus. A bad value raises InputError."""

    format: str | None = setting(None, f"the corpus format, detected by default: {FORMAT_NAMES}", _READING)
    script: Script = setting(
        "auto", "whether transcripts are Buckwalter transliteration; auto decides for each file", _READING
    )
    encoding: str | None = setting(None, ENCODING_HELP, _READING)
    config: str | None = setting(
        None,
        "the subset to read: a Hub dataset's config, a language folder, or MASC's clean or noisy",
        _READING,
    )
    revision: str | None = setting(
        None, "a Hub dataset's branch, tag or commit; by default the latest on main", _READING
    )
    max_hours: Positive | None = setting(
        None, "use only a fixed random sample of this many hours of train, and fetch no more", _READING
    )
    channel: _Channel | None = setting(
        None, "the audio channel to keep, counted from 1; by default all are mixed to mono", _READING
    )
    audio_track: PositiveCount | None = setting(None, AUDIO_TRACK_HELP, _READING)
    max_wmer: _Percentage = setting(
        80.0, "MGB-2 and QASR: drop segments whose word matching error rate is higher, in per cent", _READING
    )
    tier: str | None = setting(None, "TextGrid and ELAN: read only the tier of this name", _READING)
    word_times: str | None = setting(
        None, "a CTM file of word timestamps in the corpus, used to split long segments", _READING
    )
    join_seconds: _Length | None = setting(
        None, "merge adjacent short segments of one speaker, up to this length", _READING
    )
    dev_share: BelowOne = setting(
        0.0, "the fraction of train to hold out as a dev (validation) split", _READING
    )
    test_share: BelowOne = setting(0.0, "the fraction of train to hold out as a test split", _READING)

    audio_column: str | None = setting(None, "the column of audio files", _COLUMNS)
    text_column: str | None = setting(None, "the column of transcripts", _COLUMNS)
    start_column: str | None = setting(None, "the column of start times", _COLUMNS)
    end_column: str | None = setting(None, "the column of end times", _COLUMNS)
    duration_column: str | None = setting(None, "the column of durations", _COLUMNS)
    speaker_column: str | None = setting(None, "the column of speakers", _COLUMNS)
    recording_column: str | None = setting(
        None, "the column that names the recording or video that a clip is from", _COLUMNS
    )
    id_column: str | None = setting(None, "the column of segment ids", _COLUMNS)
    label_column: str | None = setting(
        None, "the column of class labels; with it, clips need no text and may last an hour", _COLUMNS
    )
    keep_columns: list[str] | None = setting(
        None, "the other columns to keep, such as dialect gender; by default all", _READING, hashable=False
    )
    metadata_file: str | None = setting(
        None, "a table or JSON lines with more columns for each id, recording or audio file", _READING
    )

    def __post_init__(self) -> None:
        validate_fields(self)
        if self.dev_share + self.test_share >= 1:
            raise SettingError(
                f"dev_share is {self.dev_share:g} and test_share is {self.test_share:g}; give fractions, "
                "such as 0.05, that add up to less than 1",
                "dev_share",
            )


@dataclass(frozen=True, kw_only=True)
class DecodingOptions:
    """The options for running a model and decoding its output. A bad value raises InputError."""

    lm: str | Literal[False] | None = setting(
        None,
        "an n-gram language model in ARPA format, for beam search; by default the model's own, if it has one",
        _LANGUAGE_MODEL,
    )
    lm_weight: NonNegative | None = setting(
        None, "the weight of the language model (alpha); by default the tuned value, or 0.5", _LANGUAGE_MODEL
    )
    word_bonus: float | None = setting(
        None, "the word insertion bonus (beta); by default the tuned value, or 1", _LANGUAGE_MODEL
    )
    unknown_penalty: float | None = setting(
        None, "the penalty for an out-of-vocabulary word; by default the tuned value, or 6", _LANGUAGE_MODEL
    )
    beam_size: _BeamSize = setting(50, "the beam width", _LANGUAGE_MODEL)
    device: str | None = setting(
        None, "the device, such as cpu or cuda:1; by default a GPU if there is one", _DECODING
    )
    dtype: DType = setting(
        "auto", "the precision; auto is bfloat16 where the hardware supports it", _DECODING
    )
    batch_seconds: Positive | None = setting(
        None, "the batch size, in seconds of audio; by default 240 on a GPU and 20 on a CPU", _DECODING
    )
    window_seconds: float | None = setting(
        None,
        "the length of the chunks that long audio is cut into; by default that of the model's longest "
        "training clip, from 6 to 20",
        _DECODING,
    )
    vad: bool = setting(
        True, "cut long audio at its pauses; without it, plain windows cover it all", _DECODING
    )
    target_lang: str | None = setting(
        None, "the language adapter of MMS, or the language of Whisper; by default Arabic", _DECODING
    )
    fast_path: bool | None = setting(
        None, "use the optimised forward pass, which gives the same output; on where it applies", _DECODING
    )

    def __post_init__(self) -> None:
        validate_fields(self, skip=("device",))  # torch checks it, and also takes a torch.device
