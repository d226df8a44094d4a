"""The keys and types of real results are those that `Metrics` declares."""

import json
import shutil
from pathlib import Path
from typing import Any, get_args, get_origin, get_type_hints, is_typeddict

import pytest

from klaam_pipeline.scoring.metrics_schema import Metrics
from tests.making import write, write_rows

RELEASE_FIXTURES = Path(__file__).parents[1] / "release" / "v1"


def schema_errors(value, annotation, path="metrics"):
    """Yield each place where a JSON value does not match a type annotation."""
    container, arguments = get_origin(annotation), get_args(annotation)
    if is_typeddict(annotation) and isinstance(value, dict):
        fields = get_type_hints(annotation)
        yield from (f"{path}.{key} is missing" for key in annotation.__required_keys__ - value.keys())
        yield from (f"{path}.{key} is not declared" for key in value.keys() - fields.keys())
        for key in value.keys() & fields.keys():
            yield from schema_errors(value[key], fields[key], f"{path}.{key}")
    elif container in (list, dict) and isinstance(value, container):
        for item in value.values() if container is dict else value:
            yield from schema_errors(item, arguments[-1], f"{path}[]")
    elif type(None) in arguments:
        if value is not None:
            yield from schema_errors(value, arguments[0], path)
    elif annotation not in (Any, type(value)):
        yield f"{path} is {value!r}"


@pytest.fixture
def scored(tmp_path, cli):
    """The metrics of two CTM files, against two annotators of two corpora."""
    rows = [
        {"id": "ep_0.0_1.0", "corpus": "x", "speaker": "amr", "references": ["a b", "a c"], "text": "a b"},
        {"id": "ep_1.0_2.0", "corpus": "x", "speaker": "amr", "references": ["d", "d"], "text": "d"},
        {"id": "ep_2.0_9.0", "corpus": "y", "speaker": "mona", "references": ["", ""], "text": ""},
    ]
    reference = write_rows(tmp_path / "reference.jsonl", rows)
    first = write(tmp_path / "first.ctm", "ep 1 0.1 0.2 a\n")
    second = write(tmp_path / "second.ctm", "ep 1 1.1 0.2 d\n")
    code, printed, logged = cli(
        "score", "--json", "--hypothesis", first, "--compare", second, "--reference", reference
    )
    assert code == 0, logged
    return json.loads(printed)


def test_metrics_schema_describes_score_with_a_file_for_each_annotator(tmp_path, cli):
    text = write(tmp_path / "text", "a x y\nb z")
    metrics = json.loads(cli("score", "--json", "--hypothesis", text, "--reference", text, text)[1])
    assert metrics["by_reference"][1]["file"] == str(text)
    assert list(schema_errors(metrics, Metrics)) == []


@pytest.mark.parametrize("folder", ["finished", "evaluation"])
def test_metrics_schema_describes_the_files_of_the_first_release(folder):
    metrics = json.loads((RELEASE_FIXTURES / folder / "metrics.json").read_bytes())
    assert list(schema_errors(metrics, Metrics)) == []


def test_metrics_schema_declares_exactly_the_keys_of_score_and_evaluate(scored, tmp_path, cli):
    pytest.importorskip("flashlight.lib.text")
    stored = shutil.copytree(RELEASE_FIXTURES, tmp_path / "v1")
    flags = ["--model", stored / "finished", "--lm", stored / "lm.arpa", "--output_dir", tmp_path / "out"]
    (tmp_path / "names.txt").write_text("باب", "utf-8")
    flags += ["--group_by", "recording", "--hotwords", tmp_path / "names.txt"]
    assert cli("evaluate", stored / "prepared", *flags)[0] == 0
    evaluated = json.loads((tmp_path / "out/metrics.json").read_bytes())
    del evaluated["by_recording"]
    assert list(schema_errors(evaluated, Metrics)) == []
    of_trained_clips = {"trained_clips_left_out", "trained_clips_scored"}  # this run recorded none
    of_corrections = {"corrected_rows", "dropped_rows"}
    assert (
        scored.keys() | evaluated.keys() | of_trained_clips | of_corrections == get_type_hints(Metrics).keys()
    )


def test_metrics_schema_describes_a_comparison_and_a_group_without_words(scored):
    assert "mr_wer" in scored["comparison"]
    assert scored["by_corpus"]["y"]["wer"] is None
    assert list(schema_errors(scored, Metrics)) == []
