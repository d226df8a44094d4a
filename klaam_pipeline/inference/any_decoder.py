"""Loading a speech recogniser of either kind: a CTC model, or Whisper."""

from klaam_pipeline.config.options import DecodingOptions
from klaam_pipeline.inference.decoder import Decoder
from klaam_pipeline.inference.whisper_decoder import WhisperDecoder
from klaam_pipeline.modeling import pretrained
from klaam_pipeline.modeling.families import WHISPER

AnyDecoder = Decoder | WhisperDecoder


def load_decoder(model: str, options: DecodingOptions) -> AnyDecoder:
    config = pretrained.load_config(model)
    is_whisper = config.model_type == WHISPER and not pretrained.describes_classifier(config)
    return WhisperDecoder(model, options) if is_whisper else Decoder(model, options)
