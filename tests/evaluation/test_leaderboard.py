import numpy as np
import pytest

from klaam_pipeline.scoring.protocols import ScoringRules
from tests.making import ROOT, read_rows, recording, run_process, spoken, write_rows


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("نعم،لا! (كَتَبَ)؟", "نعملا كتب"),
        ("پڤ آأإ ؤئ سماء", "بف ااا وي سما"),
        ("مدرسة على كـتاب Hello ٢٠٢٤", "مدرسة على كـتاب Hello 2024"),
        ("و  قال هو و و ذهب و", "وقال هو وو ذهب و"),
        ("ؤ قال", "وقال"),
    ],
)
def test_the_leaderboards_rules(text, expected):
    assert ScoringRules("leaderboard")(text) == expected


def write_set(folder, name, texts):
    rows = []
    for number, text in enumerate(texts):
        samples = spoken("سلم باب", np.random.default_rng(0))
        if number < 2:
            recording(folder / f"{name}/{number}.wav", samples)
        path = f"{{data_folder}}/{name}/{number}.wav"
        rows.append({"audio_filepath": path, "duration": len(samples) / 16_000, "text": text})
    return write_rows(folder / f"{name}_test.json", rows)


def test_evaluate_reads_a_manifest_and_writes_the_output_form(cli, speller, tmp_path):
    manifest = write_set(tmp_path / "sets", "sada", ["سلم، باب", "سلم بأب", "لا صوت"])
    flags = ["--protocol=leaderboard", "--output_dir", tmp_path / "out", "--cache_dir", tmp_path / "cache"]
    assert cli("evaluate", manifest, "--model", speller, *flags)[0] == 0
    predictions = ["سلم باب", "سلم باب", ""]
    expected = [row | {"pred_text": text} for row, text in zip(read_rows(manifest), predictions, strict=True)]
    assert read_rows(tmp_path / "out/leaderboard.jsonl") == expected


@pytest.mark.slow
def test_the_recipe_gives_the_mean_of_the_sets(speller, tmp_path):
    write_set(tmp_path / "my sets", "sada", ["سلم باب", "سلم بأب"])
    write_set(tmp_path / "my sets", "masc", ["سلم باب", "سلم باب", "لا صوت هنا أبدا"])
    script = ROOT / "recipes/leaderboard/run.sh"
    result = run_process(script, speller, "my sets", "scores", "--cache_dir=cache", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    rows = [line.split()[:2] for line in result.stdout.splitlines()[1:]]
    assert rows == [["masc_test", "50.00"], ["sada_test", "0.00"], ["mean", "25.00"]]
