"""The options for reading a corpus and for decoding audio. Each is both a flag and a Python keyword."""

import os
from dataclasses import dataclass
from typing import Annotated, Literal, TypedDict

from pydantic import Field

from klaam_pipeline.config.settings import (
    BelowOne,
    NonNegative,
    PathKind,
    Positive,
    PositiveCount,
    SettingError,
    Settings,
    setting,
)

MIN_SPOKEN_SCORE = 0.05  # of an alignment: a twentieth of the best guess's probability, for every letter
DEFAULT_LABEL_COLUMN = "dialect"
USUAL_LABEL_COLUMNS = (
    DEFAULT_LABEL_COLUMN,
    "label",
    "cls",
)  # in a corpus without text, these are its classes
# Only for --help: the registry of readers checks the name, and is slow to import.
FORMAT_NAMES = (
    "arrow, mgb2, mgb5, mgb3, common_voice, masc, sada, fleurs, arabic_speech_corpus, kaldi, lhotse, "
    "parquet, jsonl, table, subtitles, textgrid, stm, ctm, elan, transcriber, whisper, sidecar, webdataset, "
    "adi17, adi5, class_folders"
)
ENCODING_HELP = (
    "the text encoding of the transcripts, such as cp1256, where it is not Unicode and is not guessed"
)

OVERWRITE_HELP = "replace files that klaam-pipeline did not write, or that were edited since"
WHERE_HELP = "use only the clips that match, as in dialect=Najdi,Hijazi or 'seconds>=2'; it can be repeated"
GROUP_BY_HELP = "the columns to break every score down by, such as dialect gender"

CORRECTIONS_HELP = "an edited audit.csv, or its .xlsx, whose texts replace those of the corpus"
AUDIO_TRACK_HELP = "the audio track of a video that has several, counted from 1; by default the Arabic one"
CHANNEL_HELP = "the channel to hear, from 1; by default each side of a call by itself, and other stereo mixed"

DType = Literal["auto", "float32", "bfloat16", "float16"]
ExportDType = Literal["float32", "int8"]
Script = Literal["auto", "buckwalter", "native"]
Normalization = Literal["default", "diacritized", "folded", "spoken", "written"]
ScoringNormalization = Literal[Normalization, "none"]
Protocol = Literal["mgb2", "mgb3", "leaderboard"]
TaskName = Literal["recognition", "classification"]
PathLike = str | os.PathLike[str]
_Channel = Annotated[int, Field(ge=1, description="channels count from 1, which is the left")]
_BeamSize = Annotated[int, Field(ge=1, le=100_000)]
_Percentage = Annotated[float, Field(ge=0, allow_inf_nan=True)]
_Length = Annotated[float, Field(gt=0, allow_inf_nan=True)]

# The headings in --help.
_READING = "reading the corpus"
_COLUMNS = "column names (found automatically; give a number, from 1, where a table has no header)"
_LANGUAGE_MODEL = "language model"
_DECODING = "device and batching"
_SUBTITLES = "subtitles"


@dataclass(frozen=True, kw_only=True)
class CorpusOptions(Settings):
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
        None, "use a fixed random sample of train: whole recordings, until they reach these hours", _READING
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
        None,
        "a table or JSON lines with more columns for each id, recording or audio file",
        _READING,
        path=PathKind.LOCAL_IF_FOUND,
    )
    corrections: str | None = setting(None, CORRECTIONS_HELP, _READING, path=PathKind.LOCAL)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dev_share + self.test_share >= 1:
            raise SettingError(
                f"dev_share is {self.dev_share:g} and test_share is {self.test_share:g}; give fractions, "
                "such as 0.05, that add up to less than 1",
                "dev_share",
            )


class CorpusKeywords(TypedDict, total=False):
    """The fields of CorpusOptions, for a function that takes them as keywords."""

    format: str | None
    script: Script
    encoding: str | None
    config: str | None
    channel: int | None
    audio_track: int | None
    max_wmer: float
    tier: str | None
    word_times: str | None
    join_seconds: float | None
    dev_share: float
    test_share: float
    audio_column: str | None
    text_column: str | None
    start_column: str | None
    end_column: str | None
    duration_column: str | None
    speaker_column: str | None
    recording_column: str | None
    id_column: str | None
    label_column: str | None
    keep_columns: list[str] | None
    metadata_file: str | None
    corrections: str | None
    revision: str | None
    max_hours: float | None


@dataclass(frozen=True, kw_only=True)
class DecodingOptions(Settings):
    """The options for running a model and decoding its output. A bad value raises InputError."""

    lm: str | Literal[False] | None = setting(
        None,
        "an n-gram language model, as ARPA or a KenLM binary, for beam search; by default the model's own",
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
    hotwords: str | None = setting(
        None, "a text file of names and phrases to favour, one on each line", _LANGUAGE_MODEL
    )
    beam_size: _BeamSize = setting(50, "the beam width", _LANGUAGE_MODEL)
    device: str | None = setting(
        None, "the device, such as cpu or cuda:1; by default a GPU if there is one", _DECODING
    )
    dtype: DType = setting(
        "auto", "the precision; auto is half precision where the hardware has it", _DECODING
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
        if self.device is not None:  # it may be a torch.device, or a GPU's number as in transformers
            name = str(self.device)
            object.__setattr__(self, "device", f"cuda:{name}" if name.isdigit() else name)
        super().__post_init__()


@dataclass(frozen=True, kw_only=True)
class CueLimits(Settings):
    """What one subtitle may hold. A bad value raises InputError."""

    max_line_length: PositiveCount = setting(42, "the characters in each of a cue's two lines", _SUBTITLES)
    max_cue_seconds: Positive = setting(7.0, "the longest that a cue is shown", _SUBTITLES)
    reading_speed: Positive = setting(
        17.0, "the characters a second for which a cue stays, if the next leaves time", _SUBTITLES
    )


class DecodingKeywords(TypedDict, total=False):
    """The fields of DecodingOptions that apply to single clips, as the keywords of a function."""

    lm: PathLike | Literal[False] | None
    lm_weight: float | None
    word_bonus: float | None
    unknown_penalty: float | None
    hotwords: PathLike | None
    beam_size: int
    device: str | None
    dtype: DType
    batch_seconds: float | None
    target_lang: str | None
    fast_path: bool | None
