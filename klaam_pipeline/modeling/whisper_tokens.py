"""Whisper's special tokens, for one language."""

import re

from transformers import PreTrainedConfig, PreTrainedModel

from klaam_pipeline.errors import InputError, suggestion
from klaam_pipeline.modeling import pretrained

ARABIC = "ar"
_LANGUAGE_TOKEN = re.compile(r"<\|([a-z]{2,3})\|>")
_COPY_TOKENIZER = "copy in the tokenizer's files of the multilingual Whisper that it was trained from"


def recorded_language(config: PreTrainedConfig) -> str | None:
    """Return the language that a Whisper was fine-tuned in, if this package trained it."""
    return getattr(config, "klaam_pipeline", {}).get("language")


class WhisperTokens:
    """A multilingual Whisper's tokenizer, and the ids that frame its text.

    Attributes:
        language: Its code, such as ar.
        languages: The id of each language's token.
        start: The ids that begin a transcript: its start, the language and the task.
        first_timestamp: The id for 0 s, or None if the model has no timestamps.
        no_speech: The id that stands for the language in a window without speech, if the model has one.
    """

    def __init__(self, name: str, model: PreTrainedModel, target_lang: str | None) -> None:
        tokenizer = pretrained.load_tokenizer(name)
        if tokenizer is None:
            raise InputError(f"{name}: has no tokenizer; {_COPY_TOKENIZER}")
        self.tokenizer = tokenizer
        vocabulary = tokenizer.get_vocab()
        matches = filter(None, map(_LANGUAGE_TOKEN.fullmatch, vocabulary))
        self.languages = {match[1]: vocabulary[match[0]] for match in matches}
        if not getattr(model.generation_config, "is_multilingual", True):
            raise InputError(f"{name}: knows only English; give a multilingual Whisper")
        if not self.languages:
            raise InputError(f"{name}: its tokenizer knows no languages; {_COPY_TOKENIZER}")
        target_lang = target_lang or recorded_language(model.config)
        self.language = ARABIC if target_lang in (None, "ara") else str(target_lang)
        if self.language not in self.languages:
            advice = suggestion(self.language, self.languages)
            raise InputError(f"{name}: has no language {self.language!r}; {advice}")

        self.start = [
            vocabulary[f"<|{word}|>"] for word in ("startoftranscript", self.language, "transcribe")
        ]
        self.end: int = vocabulary["<|endoftext|>"]
        self.previous_text: int = vocabulary["<|startofprev|>"]
        self.no_timestamps: int = vocabulary["<|notimestamps|>"]
        self.no_speech: int | None = vocabulary.get("<|nospeech|>", vocabulary.get("<|nocaptions|>"))
        # The timestamps follow that token, and older tokenizers do not list them.
        timestamps = model.config.max_source_positions + 1
        has_timestamps = model.config.vocab_size > self.no_timestamps + timestamps
        self.first_timestamp = self.no_timestamps + 1 if has_timestamps else None

    def encode(self, text: str) -> list[int]:
        """Return the ids of a text, which Whisper begins with a space. No text becomes a special token."""
        return self.tokenizer.encode(
            f" {text}", add_special_tokens=False, split_special_tokens=True, verbose=False
        )

    def count(self, text: str) -> int:
        return len(self.encode(text))

    def decode(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
