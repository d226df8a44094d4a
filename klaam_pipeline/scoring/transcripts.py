"""The transcripts of one side of a score."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from klaam_pipeline.segment import Metadata
from klaam_pipeline.text.alternatives import Choices
from klaam_pipeline.text.buckwalter import to_arabic

_SOURCE_COLUMNS = ("recording", "recording_id", "video_id", "audio", "audio_filepath")


@dataclass(frozen=True, kw_only=True, slots=True)
class Line:
    """One line of a file of transcripts or labels: an utterance, or in CTM a single word."""

    id: str
    text: str
    references: tuple[str, ...] = ()  # JSON lines may hold the references beside the hypothesis
    choices: Choices = ()  # where STM or trn gives alternatives; `text` then has the first of each
    corpus: str = ""
    speaker: str = ""
    seconds: float | None = None
    recording: str | None = None  # None where the file gives no times
    channel: str = ""
    start: float = 0.0
    ignored: bool = False  # STM can mark a span as not to be scored
    probabilities: dict[str, float] | None = field(default=None, hash=False)  # if `text` is a class label
    metadata: Metadata = field(default_factory=dict, hash=False)

    @property
    def source(self) -> str:
        """The recording that it is from, by its times or by a column, or else nothing."""
        return self.recording or str(next(filter(None, map(self.metadata.get, _SOURCE_COLUMNS)), ""))

    @property
    def as_references(self) -> tuple[str, ...]:
        """The references that the line gives when its file is used as a reference."""
        return self.references or (self.text,)

    def in_arabic_script(self) -> "Line":
        return replace(
            self,
            text=to_arabic(self.text),
            references=tuple(map(to_arabic, self.references)),
            choices=tuple(tuple(map(to_arabic, options)) for options in self.choices),
        )


@dataclass(frozen=True, kw_only=True)
class Transcripts:
    """The lines of one file."""

    file: Path
    kind: str  # as `detect_kind` gives it
    lines: list[Line]
    is_one_recording: bool = False  # as subtitles are; its cues need not be those of the other side

    @property
    def texts(self) -> list[str]:
        return [text for line in self.lines for text in (line.text, *line.references)]

    def in_arabic_script(self) -> "Transcripts":
        """Return a copy with every text converted from Buckwalter."""
        return replace(self, lines=[line.in_arabic_script() for line in self.lines])
