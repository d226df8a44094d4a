"""A comparison as tables for the terminal, and as a page."""

import json
from pathlib import Path
from typing import Any

from klaam_pipeline import terminal
from klaam_pipeline.errors import InputError
from klaam_pipeline.evaluation.compare import ALL_CLIPS, Comparison
from klaam_pipeline.prepare import prepared_folder
from klaam_pipeline.prepare.pseudo_label_folder import is_pseudo_labelled
from klaam_pipeline.report.charts import line_chart
from klaam_pipeline.report.page import render
from klaam_pipeline.run_layout import COMPARISON_NAME, HYPOTHESES_NAME, REPORT_NAME, is_run
from klaam_pipeline.scoring.summary import FEW_SPEAKERS, percent
from klaam_pipeline.scoring.utterances import Results
from klaam_pipeline.storage.outputs import require_replaceable, write_json, write_text

_METRIC_NAMES = {"wer": "WER", "cer": "CER", "accuracy": "accuracy"}
_CURVES = {
    "loss": "Training loss",
    "eval_loss": "Dev loss",
    "eval_wer": "Dev WER, greedy",
    "eval_cer": "Dev CER, greedy",
    "eval_accuracy": "Dev accuracy",
}
_MAX_ROWS = 120
_MAX_SETTING_LENGTH = 200  # characters

Table = tuple[list[str], list[list[str]]]  # a header and rows


def describe(results: Results) -> str:
    """Return what `compare` prints."""
    header, rows = _score_table(results)
    parts = [_introduction(results), terminal.table(header, rows[:_MAX_ROWS])]
    if len(rows) > _MAX_ROWS:
        parts.append(f"and {len(rows) - _MAX_ROWS:,} more rows in the JSON")
    if results["settings"]:
        parts.append(terminal.table(*_settings_table(results)))
    return terminal.printable("\n\n".join(parts))


def require_free(folder: Path, *, overwrite: bool) -> None:
    """Refuse a folder that has another report, or in which a comparison would replace someone's files."""
    has_report = is_run(folder) or prepared_folder.is_prepared(folder) or is_pseudo_labelled(folder)
    if folder.is_file() or has_report or (folder / HYPOTHESES_NAME).exists():
        raise InputError(f"{folder}: is a file, or has a report of its own; give a new folder")
    require_replaceable([folder / COMPARISON_NAME, folder / REPORT_NAME], overwrite=overwrite)


def write_page(folder: Path, comparison: Comparison) -> Path:
    """Write the comparison's JSON and its report."""
    systems = comparison.systems
    charts = []
    for key, title in _CURVES.items():
        curves = {
            system.name: [(entry["step"], entry[key]) for entry in system.history if key in entry]
            for system in systems
        }
        charts.append(line_chart(title, curves, percent=not key.endswith("loss")))
    variables = {
        "title": " · ".join(system.name for system in systems),
        "introduction": _introduction(comparison.results),
        "scores": _score_table(comparison.results),
        "settings": _settings_table(comparison.results),
        "charts": [chart for chart in charts if chart],
        "clips": _differing_clips(comparison),
    }
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / COMPARISON_NAME, comparison.results)
    write_text(folder / REPORT_NAME, render("comparison.html", variables))
    return folder / REPORT_NAME


def _introduction(results: Results) -> str:
    lines = [f"Differences are in points from {results['systems'][0]}, with paired 95% intervals."]
    if "wer" in results["metrics"]:
        lines.append(f"Normalisation: {results['normalization']}.")
    if unshared := results["not_in_every_system"]:
        lines.append(
            f"Clips that only some systems have, not scored: {len(unshared):,}, such as {unshared[0]}."
        )
    if results["groups"][ALL_CLIPS]["resampled"] == "clips":
        lines.append(f"{FEW_SPEAKERS}.")
    lines += [f"{system}: {note}." for system, notes in results["notes"].items() for note in notes]
    return " ".join(lines)


def _score_table(results: Results) -> Table:
    header = ["clips of", "clips", "system"]
    for metric in results["metrics"]:
        header += [_METRIC_NAMES[metric], "difference"]
    rows = []
    for group, summary in results["groups"].items():
        for number, system in enumerate(results["systems"]):
            row = ["", "", system] if number else [group, f"{summary['utterances']:,}", system]
            for metric in results["metrics"]:
                row += [percent(summary[metric][number]["rate"]), _difference(summary[metric][number])]
            rows.append(row)
    return header, rows


def _difference(result: Results) -> str:
    if "difference" not in result:
        return ""
    interval = " to ".join(f"{100 * end:+.2f}" for end in result.get("interval", ()))
    return f"{100 * result['difference']:+.2f}" + (f" ({interval})" if interval else "")


def _settings_table(results: Results) -> Table:
    rows = [[key, *map(_setting, values)] for key, values in results["settings"].items()]
    return ["setting", *results["systems"]], rows


def _setting(value: Any) -> str:
    if value is None:
        return "-"
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _MAX_SETTING_LENGTH else f"{text[:_MAX_SETTING_LENGTH]}..."


def _differing_clips(comparison: Comparison) -> list[dict[str, Any]]:
    """Return each clip with every system's word alignment, and with its audio if a folder holds that."""
    clips = []
    for utterances in comparison.differing_clips:
        first = utterances[0]
        texts = {
            system.name: utterance.text
            for system, utterance in zip(comparison.systems, utterances, strict=True)
        }
        flac = next(filter(None, (system.audio.get(first.id) for system in comparison.systems)), None)
        clips.append({"id": first.id, "reference": first.references[0], "texts": texts, "flac_base64": flac})
    return clips
