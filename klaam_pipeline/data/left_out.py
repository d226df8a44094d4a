"""The clips that a run does not train on, and why."""

from collections import Counter
from dataclasses import dataclass

from klaam_pipeline.segment import OVERLAP_REASON, Rejection

_MAX_NAMED = 10  # clips in a warning

Fault = tuple[str, str]  # a reason and a message


@dataclass(frozen=True, kw_only=True)
class LeftOut:
    """A clip that is not trained on, and why."""

    corpus: str
    id: str
    reason: str
    message: str

    @classmethod
    def of(cls, corpus: str, rejection: Rejection) -> "LeftOut":
        """Return a row that `prepare` would have rejected, with its file and line."""
        return cls(corpus=corpus, id=rejection.id, reason=rejection.reason.value, message=str(rejection))

    @classmethod
    def overlapping(cls, corpus: str, id: str, held_out_id: str) -> "LeftOut":
        message = f"has the sound of {held_out_id}, which is held out as dev or test"
        return cls(corpus=corpus, id=id, reason=OVERLAP_REASON, message=message)


def describe_left_out(left_out: list[LeftOut], file_name: str) -> str:
    """Return the count for each reason, and the first few of one corpus's clips."""
    counts = Counter(clip.reason for clip in left_out)
    reasons = ", ".join(f"{reason}: {count:,}" for reason, count in counts.items())
    lines = [f"{left_out[0].corpus}: clips left out of training ({reasons})"]
    lines += [f"  {clip.id} {clip.message}" for clip in left_out[:_MAX_NAMED]]
    if len(left_out) > _MAX_NAMED:
        lines.append(f"  and {len(left_out) - _MAX_NAMED:,} more; a run lists all in {file_name}")
    return "\n".join(lines)
