"""What each value of the `task` key means for the other keys."""

from dataclasses import dataclass

from klaam_pipeline.config.options import DEFAULT_LABEL_COLUMN

DEFAULT_MODEL = "facebook/w2v-bert-2.0"
DEFAULT_CROP_SECONDS = 10.0

_TRANSCRIPT_KEYS = (
    "normalization", "protocol", "chars_to_ignore", "replacements", "drop_unclear", "drop_digits",
    "drop_latin", "min_char_count", "checkpoint_script", "target_lang", "ctc_zero_infinity", "final_dropout",
)  # fmt: skip
WINDOW_KEYS = ("timestamp_share", "prompt_share", "single_clip_share", "silence_share")
# Whisper has no use for these.
CTC_KEYS = (
    "add_adapter", "adapter_steps", "adapter_mask_prob", "adapters_only", "build_lm", "cache_frozen_layers",
    "join_share", "lm_text", "vocabulary_file",
)  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class TaskKeys:
    """A task's defaults, and the keys that are not for it."""

    model: str
    learning_rate: float
    ranking_metric: str
    label_column: str | None = None
    crop_seconds: float | None = None  # None if the model hears a whole clip
    follows_table: bool = False  # whether the table in `defaults` chooses its model's settings and its length
    refused: dict[str, str]  # each key with what to do about it
    without_effect: dict[str, str]  # each key with the reason


TASK_KEYS = {
    "recognition": TaskKeys(
        model=DEFAULT_MODEL,
        learning_rate=3e-4,
        ranking_metric="wer",
        follows_table=True,
        refused=dict.fromkeys(
            ["label_column", "crop_seconds"], "is for a classifier; set task to classification too"
        ),
        without_effect={"label_smoothing_factor": "a recogniser's loss has no label smoothing"},
    ),
    "classification": TaskKeys(
        model="facebook/wav2vec2-xls-r-300m",
        learning_rate=5e-5,
        ranking_metric="accuracy",
        label_column=DEFAULT_LABEL_COLUMN,
        crop_seconds=DEFAULT_CROP_SECONDS,
        refused={"adapter_steps": "is for a recogniser; use freeze_encoder_steps"},
        without_effect=dict.fromkeys(
            [*_TRANSCRIPT_KEYS, *WINDOW_KEYS], "a classifier has no transcripts and no CTC head"
        ),
    ),
}
