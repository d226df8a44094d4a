"""The section of a recipe that says which model is trained, in what shape, and which of its weights."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from klaam_pipeline.config.options import Script
from klaam_pipeline.config.settings import (
    ADAPTERS,
    DROPOUT,
    FREEZING,
    MODEL,
    OPTIMIZER,
    Count,
    OnResume,
    PathKind,
    PositiveCount,
    Probability,
    Settings,
    SmallCount,
    Width,
    setting,
)
from klaam_pipeline.config.tasks import DEFAULT_MODEL

_Rank = Annotated[int, Field(ge=0, le=1024)]


@dataclass(frozen=True, kw_only=True)
class ModelSettings(Settings):
    """The checkpoint, its frozen parts, and the keys that override its configuration."""

    model_name_or_path: str = setting(
        DEFAULT_MODEL,
        "the pretrained checkpoint to fine-tune: a folder or a Hub id; XLS-R for a classifier",
        MODEL,
        on_resume=OnResume.REFUSED,
        path=PathKind.LOCAL_IF_FOUND,
    )
    init_head: Literal["checkpoint", "random"] = setting(
        "checkpoint", "initialise the CTC head from the checkpoint's head, or at random", MODEL
    )
    checkpoint_script: Script = setting(
        "auto", "whether the checkpoint's vocabulary is Buckwalter transliteration", MODEL
    )
    target_lang: str | None = setting(
        None,
        "MMS's language adapter to start from, or the language that Whisper is to write; by default Arabic",
        ADAPTERS,
        on_resume=OnResume.REFUSED,
    )
    adapters_only: bool | None = setting(
        None,
        "MMS: train only the adapters and the CTC head; on if the model has adapters",
        ADAPTERS,
        on_resume=OnResume.REFUSED,
    )
    freeze_feature_encoder: bool = setting(
        True, "freeze the convolutional feature encoder", FREEZING, on_resume=OnResume.REFUSED
    )
    freeze_layers: Count = setting(
        0, "freeze the lowest N transformer layers, and all below them", FREEZING, on_resume=OnResume.REFUSED
    )
    lora_rank: _Rank = setting(
        0,
        "train LoRA weights of this rank, such as 32, and merge them at the end; 0 trains the layers whole",
        FREEZING,
        on_resume=OnResume.REFUSED,
    )

    # These override the checkpoint's configuration wherever they are not None.
    ctc_zero_infinity: bool = setting(
        True, "ignore a clip whose CTC loss is infinite", OPTIMIZER, in_config=True
    )
    num_hidden_layers: PositiveCount | None = setting(
        None, "keep only the lowest N transformer layers", MODEL, in_config=True, on_resume=OnResume.REFUSED
    )
    layerdrop: Probability | None = setting(
        None, "the probability of skipping a transformer layer", DROPOUT, in_config=True
    )
    attention_dropout: Probability | None = setting(
        None, "dropout on attention weights", DROPOUT, in_config=True
    )
    activation_dropout: Probability | None = setting(
        None, "dropout inside feed-forward blocks", DROPOUT, in_config=True
    )
    hidden_dropout: Probability | None = setting(
        None, "dropout after attention and feed-forward blocks", DROPOUT, in_config=True
    )
    feat_proj_dropout: Probability | None = setting(
        None, "dropout after the feature encoder", DROPOUT, in_config=True
    )
    final_dropout: Probability | None = setting(None, "dropout before the CTC head", DROPOUT, in_config=True)
    mask_time_prob: Probability | None = setting(
        None, "the fraction of frames that SpecAugment masks", DROPOUT, in_config=True
    )
    mask_time_length: PositiveCount | None = setting(
        None, "the number of frames in one time mask", DROPOUT, in_config=True
    )
    mask_feature_prob: Probability | None = setting(
        None, "the fraction of channels that SpecAugment masks", DROPOUT, in_config=True
    )
    mask_feature_length: PositiveCount | None = setting(
        None, "the number of channels in one feature mask", DROPOUT, in_config=True
    )
    adapter_attn_dim: Width | None = setting(
        None,
        "MMS: add new adapters of this width, such as 16",
        ADAPTERS,
        in_config=True,
        on_resume=OnResume.REFUSED,
    )
    add_adapter: bool | None = setting(
        None,
        "w2v-BERT: add a convolutional adapter above the top layer",
        ADAPTERS,
        in_config=True,
        on_resume=OnResume.REFUSED,
    )
    output_hidden_size: Width | None = setting(
        None, "the width of the convolutional adapter", ADAPTERS, in_config=True, on_resume=OnResume.REFUSED
    )
    num_adapter_layers: SmallCount | None = setting(
        None,
        "the number of layers in the convolutional adapter",
        ADAPTERS,
        in_config=True,
        on_resume=OnResume.REFUSED,
    )
    adapter_kernel_size: SmallCount | None = setting(
        None,
        "the kernel size of each convolutional adapter layer",
        ADAPTERS,
        in_config=True,
        on_resume=OnResume.REFUSED,
    )
    adapter_stride: SmallCount | None = setting(
        None,
        "the stride of each convolutional adapter layer",
        ADAPTERS,
        in_config=True,
        on_resume=OnResume.REFUSED,
    )

    @property
    def trains_only_adapters(self) -> bool:
        """Whether a model that has MMS adapters trains nothing else of its encoder."""
        return not self.lora_rank if self.adapters_only is None else self.adapters_only
