"""Rendering a folder's report.html."""

from pathlib import Path
from typing import Any

import jinja2

from klaam_pipeline import terminal
from klaam_pipeline.errors import InputError
from klaam_pipeline.prepare import prepared_folder
from klaam_pipeline.prepare.pseudo_label_folder import is_pseudo_labelled
from klaam_pipeline.report import charts
from klaam_pipeline.report.dataset_page import describe_dataset
from klaam_pipeline.report.pseudo_label_page import describe_pseudo_labels
from klaam_pipeline.report.run_page import describe_evaluation, describe_training
from klaam_pipeline.run_layout import METRICS_NAME, REPORT_NAME, is_run
from klaam_pipeline.scoring import edits, summary
from klaam_pipeline.scoring.summary import LABEL_RATE_NAMES
from klaam_pipeline.storage.outputs import write_text
from klaam_pipeline.storage.records import DAMAGE_ERRORS
from klaam_pipeline.text.buckwalter import has_arabic_letters


def write_report(folder: Path) -> Path:
    """Write the report of a dataset, a run or an evaluation into its folder, and return the file."""
    try:
        html = render(*_describe(folder))
    except InputError:
        raise
    except (*DAMAGE_ERRORS, jinja2.UndefinedError) as error:
        raise InputError(
            f"{folder}: holds a damaged file ({error!r}); run the command that made it again"
        ) from error
    write_text(folder / REPORT_NAME, html)
    return folder / REPORT_NAME


def render(template_name: str, variables: dict[str, Any]) -> str:
    return _template_environment().get_template(template_name).render(variables)


def _describe(folder: Path) -> tuple[str, dict[str, Any]]:
    """Return the name of the folder's template, and its variables."""
    if prepared_folder.is_prepared(folder):
        return "data.html", describe_dataset(folder)
    if is_pseudo_labelled(folder):
        return "labelled.html", describe_pseudo_labels(folder)
    variables: dict[str, Any] = {}
    if is_run(folder):
        variables |= describe_training(folder)
    if (folder / METRICS_NAME).is_file():
        variables |= describe_evaluation(folder)
    if not variables:
        raise InputError(
            f"{folder}: has nothing to report; give an output_dir of prepare, label, train or evaluate"
        )
    return "run.html", variables | {"title": folder.resolve().name}


def _template_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {
        "thousands": "{:,}".format,
        "direction": _text_direction,
        "duration": terminal.duration,
        "percent": summary.percent,
        "percent_range": summary.percent_range,
    }
    environment.globals |= {
        "plot": charts,
        "align_words": edits.align_words,
        "rate_names": summary.RATE_NAMES | LABEL_RATE_NAMES,
    }
    return environment


def _text_direction(text: str) -> str:
    # With dir="auto", one Latin word at the start would turn a whole Arabic sentence round.
    return "rtl" if has_arabic_letters([text]) else "ltr"
