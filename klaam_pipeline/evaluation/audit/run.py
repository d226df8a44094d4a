"""Audit a corpus, and write audit.csv and its report."""

import base64
import csv
from collections.abc import Collection, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from klaam_pipeline import audio, terminal
from klaam_pipeline.config.data_settings import CorpusEntry, DataSettings
from klaam_pipeline.config.options import DecodingOptions
from klaam_pipeline.corpora.corrections import DROP, Corrections, as_cell
from klaam_pipeline.corpora.splits import SPLITS, canonical_split
from klaam_pipeline.data.corpus_loader import CorpusLoader
from klaam_pipeline.errors import InputError
from klaam_pipeline.evaluation.audit import checks, fit, reading, repeats
from klaam_pipeline.evaluation.audit.findings import DESCRIPTIONS, Clip, Findings, Problem, read_samples
from klaam_pipeline.prepare import prepared_folder
from klaam_pipeline.prepare.pseudo_label_folder import is_pseudo_labelled
from klaam_pipeline.report.page import render
from klaam_pipeline.run_layout import AUDIT_NAME, METRICS_NAME, REJECTED_NAME, REPORT_NAME, is_run
from klaam_pipeline.segment import Rejection
from klaam_pipeline.storage import outputs
from klaam_pipeline.text.normalization import normalize

COLUMNS = (
    "id", "problem", "text", "heard", "correction", "split", "recording", "start", "end", "file", "line",
    "detail",  # it is never empty, so an unquoted comma in a correction shows as a cell too many
)  # fmt: skip
_PLAYED_CLIPS = 6  # for each problem
_MAX_PLAYED_SECONDS = 30
_MAX_NAMED = 20  # shifted recordings, in the terminal


@dataclass(frozen=True, kw_only=True)
class Audit:
    """What `audit` found. As a string, it is a summary for the terminal.

    Attributes:
        file: The table of doubtful clips, `audit.csv`. The report lies beside it.
        clips, seconds: How much was checked.
        doubtful_clips: How many clips have any problem.
        problems: How many clips have each problem.
        shifted_recordings: For each recording whose times are shifted, the seconds to add to them.
        notes: What was not checked.
    """

    file: Path
    clips: int
    seconds: float
    doubtful_clips: int
    problems: dict[str, int]
    shifted_recordings: dict[str, float]
    notes: list[str]

    def __str__(self) -> str:
        lines = [
            f"Doubtful clips: {self.doubtful_clips:,} of {self.clips:,} ({terminal.duration(self.seconds)})"
        ]
        lines += [
            f"  {name}: {count:,}. {DESCRIPTIONS[Problem(name)]}" for name, count in self.problems.items()
        ]
        shifts = list(self.shifted_recordings.items())
        if shifts:
            lines.append(
                f"Shifted recordings: {len(shifts):,}. klaam-pipeline align gives their text new times"
            )
            lines += [
                f"  {terminal.one_line(name)}: {fit.describe_shift(by)}" for name, by in shifts[:_MAX_NAMED]
            ]
        lines += self.notes
        if self.doubtful_clips:
            lines.append(
                f"\nListen in {self.file.with_name(REPORT_NAME)}. In {self.file}, type the right text or "
                f"{DROP} under correction, and then give that file as --corrections."
            )
        return terminal.printable("\n".join(lines))


def require_free(folder: Path, *, overwrite: bool) -> None:
    """Refuse to write into another command's folder, or over a table that has been edited."""
    has_other_report = is_run(folder) or (folder / METRICS_NAME).exists() or is_pseudo_labelled(folder)
    if folder.is_file() or has_other_report or prepared_folder.is_prepared(folder):
        raise InputError(
            f"{folder}: is a file, a run, a score or a dataset; give the audit a folder of its own"
        )
    outputs.require_replaceable([folder / AUDIT_NAME, folder / REPORT_NAME], overwrite=overwrite)


def audit_corpus(
    entry: CorpusEntry, folder: Path, cache_dir: str | None, model: str | None, decoding: DecodingOptions
) -> Audit:
    """Check every clip of a corpus, and with a model its text too. The corpus is cut as training cuts it."""
    loader = CorpusLoader(DataSettings(cache_dir=cache_dir), needs_text=bool(model))
    corrections = loader.corrections_of(entry)
    decoder = None
    if model:
        from klaam_pipeline.inference.decoder import load_decoder  # it imports torch

        decoder = load_decoder(model, decoding)
    splits = entry.split.split("+") if entry.split else loader.splits(entry) or ["train"]
    split_folders = [
        split_folder
        for split in {canonical_split(name) or name: name for name in splits}.values()
        for split_folder in loader.split_folders(
            entry, split, canonical_split(split) in ("train", None), lambda _id: True
        )
    ]
    folder.mkdir(parents=True, exist_ok=True)
    was_edited = outputs.Ledgers().is_foreign(folder / AUDIT_NAME)
    with TemporaryDirectory() as scratch, closing(Findings(Path(scratch, "findings.sqlite"))) as findings:
        reading.read_clips(findings, split_folders, corrections)
        audited_splits = [each.name for each in split_folders] if entry.split else SPLITS
        notes = _add_rejected(
            findings, dict.fromkeys(each.parent for each in split_folders), audited_splits, corrections
        )
        if entry.split:
            notes.append("A leak into a split that --split does not name is not found")
        checks.check_text_lengths(findings)
        repeats.find_held_out_in_train(findings)
        repeats.find_duplicates(findings)
        if decoder:
            fit.listen(findings, decoder)
        else:
            notes.append("Wrong words and shifted times are found only with --model")
        shifts = fit.find_shifted(findings)
        clips, seconds = findings.query("SELECT count(*), total(seconds) FROM clips").fetchone()
        audit = Audit(
            file=folder / AUDIT_NAME,
            clips=clips,
            seconds=seconds,
            doubtful_clips=findings.query("SELECT count(DISTINCT clip) FROM findings").fetchone()[0],
            problems=findings.counts(),
            shifted_recordings=shifts,
            notes=notes,
        )
        # An earlier table may have been edited while this audit ran.
        outputs.require_replaceable([audit.file], overwrite=was_edited)
        _write_table(audit.file, findings, corrections)
        page = {
            "title": f"Audit of {entry.name}",
            "audit": audit,
            "model": model,
            "kinds": list(_kinds(findings)),
        }
        outputs.write_text(
            folder / REPORT_NAME, render("audit.html", page | {"describe_shift": fit.describe_shift})
        )
    return audit


def _add_rejected(
    findings: Findings, folders: Collection[Path], splits: Collection[str], corrections: Corrections | None
) -> list[str]:
    """Add the rows that were rejected for lost letters, and return notes on the other rejected rows."""
    notes = []
    seen: set[Rejection] = set()  # a file that gave no clip at all is listed in each split's folder
    for folder in folders:
        rejections = prepared_folder.read_rejections(folder)
        rejections = [row for row in rejections if row.split in ("", *splits) and row not in seen]
        seen.update(rejections)
        if corrections:
            corrections.count_rejected(rejections)
        if others := reading.add_rejected(findings, rejections):
            notes.append(
                f"Rows that became no clip, and are not checked: {others:,}, in {folder / REJECTED_NAME}"
            )
    if corrections:
        corrections.report(splits)
    return notes


def _write_table(file: Path, findings: Findings, corrections: Corrections | None) -> None:
    """Write the doubtful clips, and every earlier correction, so that one file holds them all."""
    # Excel takes a CSV file for UTF-8 only if it begins with a byte order mark.
    with outputs.writing(file) as draft, draft.open("w", encoding="utf-8-sig", newline="") as output:
        writer = csv.DictWriter(output, COLUMNS)
        writer.writeheader()
        for row in _rows(findings, corrections):
            writer.writerow(
                {name: as_cell(cell) if isinstance(cell, str) else cell for name, cell in row.items()}
            )


def _rows(findings: Findings, corrections: Corrections | None) -> Iterator[dict[str, Any]]:
    for clip in findings.worst_first():
        problems = findings.problems_of(clip["number"])
        yield {
            **{name: clip[name] for name in ("id", "heard", "correction", "split", "recording", "file")},
            **{name: clip[name] and round(clip[name], 3) for name in ("start", "end")},
            "problem": " ".join(problems) or "corrected",
            "text": clip["text"] if clip["text_before"] is None else clip["text_before"],
            "detail": ". ".join(problems.values()) or "has been corrected",
            "line": clip["line"] or None,
        }
    for other in corrections.without_clip if corrections else ():
        cells = {
            "id": other.id,
            "text": other.text_before,
            "correction": other.text or DROP,
            "split": other.split,
            "recording": other.recording,
        }
        yield cells | {"problem": "corrected", "detail": "fits none of the clips that were audited"}


def _kinds(findings: Findings) -> Iterator[dict[str, Any]]:
    """Yield each problem that was found, with its worst clips as the report plays them."""
    for name, count in findings.counts().items():
        clips = [
            _with_audio(clip) | {"twin": clip["twin"] and _with_audio(findings.clip(clip["twin"]))}
            for clip in findings.worst_with(Problem(name), _PLAYED_CLIPS)
        ]
        yield {"name": name, "description": DESCRIPTIONS[Problem(name)], "count": count, "clips": clips}


def _with_audio(clip: Clip) -> dict[str, Any]:
    cells = dict(clip)
    if clip["heard"] is not None:
        cells["compared"] = [normalize(clip[name], "spoken") for name in ("text", "heard")]
    if clip["shard"]:
        flac = audio.to_flac(read_samples(clip)[: _MAX_PLAYED_SECONDS * audio.SAMPLE_RATE])
        cells["flac_base64"] = base64.b64encode(flac).decode()
    return cells
