"""Writing a folder's report."""

from pathlib import Path
from typing import Any

import jinja2

from klaam_pipeline import terminal
from klaam_pipeline.clips import prepared_folder
from klaam_pipeline.errors import InputError
from klaam_pipeline.files import write_text
from klaam_pipeline.report import charts
from klaam_pipeline.report.dataset_page import describe_data
from klaam_pipeline.report.run_page import describe_evaluation, describe_training
from klaam_pipeline.run_layout import METRICS_NAME, REPORT_NAME, is_run
from klaam_pipeline.scoring import summary
from klaam_pipeline.text.buckwalter import has_arabic_letters


def write_report(folder: Path) -> Path:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    templates.filters |= {
        "count": "{:,}".format,
        # Not dir="auto", by which one Latin word at the start would turn a whole Arabic sentence round.
        "direction": lambda text: "rtl" if has_arabic_letters([text]) else "ltr",
        "duration": terminal.duration,
        "percent": summary.percent,
        "span": summary.span,
    }
    templates.globals |= {"plot": charts, "rate_names": summary.RATE_NAMES}
    try:
        name, page = _describe(folder)
        html = templates.get_template(name).render(page)
    except InputError:
        raise
    except (ValueError, LookupError, TypeError, jinja2.UndefinedError) as error:
        raise InputError(
            f"{folder}: holds a damaged file ({error!r}); run the command that made it again"
        ) from error
    write_text(folder / REPORT_NAME, html)
    return folder / REPORT_NAME


def _describe(folder: Path) -> tuple[str, dict[str, Any]]:
    if prepared_folder.is_prepared(folder):
        return "data.html", describe_data(folder)
    page = describe_training(folder) if is_run(folder) else {}
    page |= describe_evaluation(folder) if (folder / METRICS_NAME).is_file() else {}
    if not page:
        raise InputError(f"{folder}: has nothing to report; give an output_dir of prepare, train or evaluate")
    return "run.html", page | {"title": folder.resolve().name}
