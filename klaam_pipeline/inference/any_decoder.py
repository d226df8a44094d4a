"""Loading a speech recogniser of either kind: a CTC model, or Whisper."""

from klaam_pipeline.config.options import DecodingOptions
from klaam_pipeline.inference.decoder import Decoder
from klaam_pipeline.inference.whisper_decoder import WhisperDecoder
from klaam_pipeline.modeling import pretrained
from klaam_pipeline.modeling.families import family_of

AnyDecoder = Decoder | WhisperDecoder


def load_decoder(model: str, options: DecodingOptions) -> AnyDecoder:
    config = pretrained.load_config(model)
    generates = family_of(config).generates_text and not pretrained.describes_classifier(config)
    return WhisperDecoder(model, options) if generates else Decoder(model, options)
