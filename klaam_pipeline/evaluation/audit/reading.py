"""Go once through a corpus's prepared clips, a batch at a time, and check each by itself."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from klaam_pipeline import audio, terminal
from klaam_pipeline.corpora.corrections import DROP, Corrections
from klaam_pipeline.evaluation.audit import checks
from klaam_pipeline.evaluation.audit.findings import Findings, Problem
from klaam_pipeline.evaluation.audit.fit import comparable_words
from klaam_pipeline.prepare import prepared_folder, sound_prints
from klaam_pipeline.segment import BEFORE_COLUMN, Reason, Rejection
from klaam_pipeline.storage.fingerprints import checksum_bytes

_PLAIN_COLUMNS = ("id", "corpus", "recording", "speaker", "start", "end", "seconds")


def read_clips(findings: Findings, split_folders: Sequence[Path], corrections: Corrections | None) -> None:
    total = sum(prepared_folder.read_manifest(folder.parent).clips[folder.name] for folder in split_folders)
    clips = (clip for folder in split_folders for clip in _clips_in(folder))
    with terminal.progress_bar() as progress:
        for clip, place in progress.track(clips, total=total, description="Checking clips"):
            _add_clip(findings, clip, place, corrections)


def add_rejected(findings: Findings, rejections: Sequence[Rejection]) -> int:
    """Add the rows with lost letters that have no clip, and return the number of the other rejected rows."""
    lost = [row for row in rejections if row.reason == Reason.LOST_LETTERS]
    revived = {
        id
        for (id,) in findings.query("SELECT id FROM clips WHERE text LIKE '%??%' OR text_before LIKE '%??%'")
    }
    for row in lost:
        if row.id not in revived:
            number = findings.add_clip(id=row.id, split=row.split, file=row.file, line=row.line, text="")
            findings.add(number, Problem.LOST_LETTERS, 1, "has become no clip")
    return len(rejections) - len(lost)


def _clips_in(split_folder: Path) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    """Yield each clip's columns, and where it is and came from. The shards are read, and not mapped."""
    origins = prepared_folder.read_origins(split_folder)
    for shard in prepared_folder.shards_of(split_folder):
        with pa.OSFile(str(shard)) as file:
            clips = (clip for batch in pa.ipc.open_stream(file) for clip in batch.to_pylist())
            for row, clip in enumerate(clips):
                yield (
                    clip,
                    next(origins) | {"split": split_folder.name, "shard": str(shard), "shard_row": row},
                )


def _add_clip(
    findings: Findings, clip: dict[str, Any], place: dict[str, Any], corrections: Corrections | None
) -> None:
    text = clip["text"] or ""
    before = clip.get(BEFORE_COLUMN)
    source_rate = place.pop("source_rate")
    cells = {name: clip[name] for name in _PLAIN_COLUMNS} | place
    of_split = corrections and corrections.within(place["split"])
    if correction := of_split and of_split.find(clip["id"], text, before, clip["recording"]):
        cells |= {"text_before": text if before is None else before, "correction": correction.text or DROP}
        if correction.text is None:
            findings.add_clip(**cells | {"shard": None, "text": text})
            return
        text = correction.text
    samples = prepared_folder.decode_clip(clip["id"], clip["audio"]["bytes"])
    text_faults = list(checks.check_text(text))
    letters = "".join(comparable_words(text))
    number = findings.add_clip(
        **cells,
        text=text,
        letters=len(letters) if text and not text_faults else None,  # garbled text has no length to check
        text_hash=str(checksum_bytes(letters.encode())),
        samples_hash=str(sound_prints.hash_pcm(audio.to_pcm(samples))),
        peaks=sound_prints.loud_peaks(samples).tobytes(),
    )
    for finding in [*text_faults, *checks.check_audio(samples, source_rate)]:
        findings.add(number, *finding)
