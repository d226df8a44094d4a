"""Loading Whisper to be fine-tuned, and what its generation config says afterwards."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from torch import Tensor
from transformers import AutoModelForSpeechSeq2Seq, PreTrainedModel, SequenceFeatureExtractor

from klaam_pipeline.config.model_settings import ModelSettings
from klaam_pipeline.frames import DecoderWindow
from klaam_pipeline.modeling import pretrained
from klaam_pipeline.modeling.encoder import install_forward
from klaam_pipeline.modeling.model_config import configure, freeze, initialize_missing_weights
from klaam_pipeline.modeling.whisper_tokens import WhisperTokens, recorded_language


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """A pretrained Whisper, configured and frozen as a recipe asks."""

    model: PreTrainedModel
    feature_extractor: SequenceFeatureExtractor
    tokens: WhisperTokens
    window: DecoderWindow


def load_checkpoint(settings: ModelSettings) -> Checkpoint:
    """Load the recipe's Whisper, set to transcribe its language."""
    name = settings.model_name_or_path
    config = pretrained.load_config(name)
    language = settings.target_lang or recorded_language(config)  # `configure` clears the record
    configure(config, settings)
    del config.ctc_zero_infinity
    model, missing = pretrained.load_model(name, config, AutoModelForSpeechSeq2Seq)
    initialize_missing_weights(model, missing, settings)
    tokens = WhisperTokens(name, model, language)
    _set_generation(model, tokens)
    model._keys_to_ignore_on_save = {"proj_out.weight"}  # it is tied, and resuming would warn of it
    model.get_encoder().embed_positions.requires_grad_(False)  # they are sinusoids
    freeze(model, settings)
    install_forward(model, head=None)
    extractor = pretrained.load_feature_extractor(name, config)
    window = DecoderWindow(
        seconds=extractor.chunk_length,
        samples=extractor.n_samples,
        positions=config.max_target_positions,
        count_tokens=tokens.count,
    )
    return Checkpoint(model=model, feature_extractor=extractor, tokens=tokens, window=window)


def decoder_head(model: PreTrainedModel, encoded: Tensor, _frames: Sequence[int], tokens: Tensor) -> Tensor:
    """Return the logits for what follows each of `tokens`, as (windows, tokens, vocabulary)."""
    output = model.get_decoder()(input_ids=tokens, encoder_hidden_states=encoded, use_cache=False)
    return model.get_output_embeddings()(output.last_hidden_state)


def allow_characters(checkpoint: Checkpoint, characters: Collection[str]) -> None:
    """Let the model write the signs of its training text. Whisper comes with colons and quotes forbidden."""
    generation = checkpoint.model.generation_config

    def is_taught(token: int) -> bool:
        text = checkpoint.tokens.decode([token]).strip()
        return bool(text) and all(character in characters for character in text)

    generation.suppress_tokens = [token for token in generation.suppress_tokens or () if not is_taught(token)]


def _set_generation(model: PreTrainedModel, tokens: WhisperTokens) -> None:
    """Make `generate` and `pipeline` transcribe the model's language without being told to."""
    model.config.klaam_pipeline["language"] = tokens.language
    generation = model.generation_config
    generation.language = tokens.language
    generation.task = "transcribe"
    generation.forced_decoder_ids = None
    # Whisper may not end its text at once, and so invents words for silence.
    first_forbidden = generation.begin_suppress_tokens or ()
    generation.begin_suppress_tokens = [token for token in first_forbidden if token != tokens.end]
    # Older checkpoints repeat these in the model's configuration, where converters would find them.
    for key in ("forced_decoder_ids", "suppress_tokens", "begin_suppress_tokens"):
        if getattr(model.config, key, None) is not None:
            setattr(model.config, key, None)
