import json

import pytest

from tests.making import recording, write_rows

TEXTS = ["نعم لا"] * 12 + ["نعم [غير واضح]", "نعم 7", "لا ok", "لا ڤ"]


@pytest.fixture
def plan(cli, tmp_path_factory):
    folder = tmp_path_factory.getbasetemp() / "marked"
    if not folder.exists():
        recording(folder / "c/a.wav")
        rows = [
            {"audio": "a.wav", "id": n, "start": n / 2, "end": n / 2 + 1, "text": text}
            for n, text in enumerate(TEXTS)
        ]
        write_rows(folder / "c/rows.jsonl", rows)

    def run(*flags):
        code, printed, logged = cli(
            "plan", "--dataset_name", folder / "c", "--cache_dir", folder / "cache", *flags
        )
        assert code == 0, logged
        return printed, logged

    return run


@pytest.mark.parametrize(
    ("flag", "reason", "id"),
    [("--drop_unclear", "unclear", 12), ("--drop_digits", "digits", 13), ("--drop_latin", "latin", 14)],
)
def test_a_drop_key_leaves_clips_out_by_name(plan, flag, reason, id):
    printed, logged = plan("--no_drop_unclear", flag, "--json")
    assert json.loads(printed)["corpora"][0]["clips"] == len(TEXTS) - 1
    assert f"({reason}: 1)\n  {id} has" in logged


def test_by_default_unclear_clips_are_left_out_and_no_digit_is_learnt(plan):
    printed, logged = plan("--json")
    assert "(unclear: 1)\n  12 has" in logged
    assert "digit" not in {found["kind"] for found in json.loads(printed)["unusual_characters"]}


@pytest.mark.parametrize(("words", "is_left_out"), [("in 1990", True), ("عام 1990", False)])
def test_a_bare_number_is_left_out_only_of_a_corpus_that_is_not_arabic(cli, tmp_path, words, is_left_out):
    recording(tmp_path / "c/a.wav")
    rows = [
        {"audio": "a.wav", "id": n, "start": n, "end": n + 2, "text": text}
        for n, text in enumerate([words, words, "1990"])
    ]
    write_rows(tmp_path / "c/rows.jsonl", rows)
    code, _, logged = cli("plan", "--dataset_name", tmp_path / "c", "--cache_dir", tmp_path / "cache")
    assert code == 0, logged
    assert ("bare_number: 1" in logged) is is_left_out


def test_min_char_count_leaves_no_rare_character(plan):
    printed, logged = plan("--min_char_count=5", "--no_drop_unclear", "--normalization=default", "--json")
    assert "rare_character: 4" in logged
    assert json.loads(printed)["unusual_characters"] == []


def test_plan_shows_unusual_characters_with_advice(plan):
    printed, _ = plan("--normalization=default")
    assert "Digits: 7 (1)" in printed
    assert "ڤ U+06A4 (1)" in printed
    assert "drop_latin" in printed
    assert "ڤ" not in plan("--replacements", '{"ڤ": "ف"}')[0]


@pytest.mark.parametrize(
    "flag", ["--max_steps=1000000000", "--world_size=1000000000", "--num_train_epochs=1e18"]
)
def test_a_run_past_the_limits_is_refused(cli, tiny_recipe, flag):
    code, _, logged = cli("plan", "--recipe", tiny_recipe, "--max_steps=-1", flag)
    assert code == 2
    assert flag[2:].partition("=")[0] in logged.splitlines()[-1]
