import json

import pytest

from klaam_pipeline import build_dataset, evaluate, score
from tests.making import read_rows, recording, spelling_corpus, write, write_rows
from tests.training.running import stored

DIALECTS = ["Najdi"] * 6 + ["Hijazi"] * 3 + ["Khaliji"]


@pytest.fixture(scope="module")
def sada(tmp_path_factory):
    folder = spelling_corpus(tmp_path_factory.mktemp("corpora") / "sada", {"train": 100, "dev": 20}, seed=0)
    for file in folder.glob("*.jsonl"):
        rows = read_rows(file)
        for number, row in enumerate(rows):
            row |= {"dialect": DIALECTS[number % 10], "gender": [None, "f", "m", "m"][number % 4]}
            row |= {"age": 20 + number % 5, "code": ["1.10", "1.1"][number % 2]}
        write_rows(file, rows)
    build_dataset(folder, folder.with_name("prepared"), num_workers=1)
    return folder.with_name("prepared")


@pytest.fixture
def plan(cli, sada, tmp_path):
    def run(*flags, recipe=None):
        data = ["--recipe", write(tmp_path / "recipe.yaml", recipe)] if recipe else ["--dataset_name", sada]
        code, printed, logged = cli("plan", "--json", *data, f"--data_root={sada.parent}", *flags)
        return json.loads(printed) if code == 0 else logged

    return run


@pytest.mark.parametrize(
    ("conditions", "clips"),
    [
        (["dialect=Najdi,Hijazi"], 90),
        (["dialect!=Najdi"], 40),
        (["dialect=Najdi", "age>=21"], 40),
        (["age<21"], 20),
        (["age=22.0"], 20),
        (["gender="], 25),
        (["gender!="], 75),
        (["code=1.10"], 50),
    ],
)
def test_where_flags(plan, conditions, clips):
    flags = [word for condition in conditions for word in ("--where", condition)]
    assert plan(*flags)["corpora"][0]["clips"] == clips


@pytest.mark.parametrize(
    ("where", "clips"),
    [
        ("{dialect: [Najdi, Hijazi], age: {min: 21, max: 22}}", 40),
        ("{code: 1.10, dialect: {not: Najdi}}", 20),
        ("{gender: null}", 25),
    ],
)
def test_where_in_a_recipe(plan, where, clips):
    assert plan(recipe=f"train: [{{path: prepared, where: {where}}}]")["corpora"][0]["clips"] == clips


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--where=dialet=Najdi", "no column dialet for where; use one of id, corpus, "),
        ("--where=dialect=Najdi,Hejazi", "no clip has dialect=Hejazi; use one of Najdi, Hijazi, Khaliji"),
        ("--where=dialect>2", "does not hold numbers"),
        ("--where=age>99", "none of its 100 clips has age>99"),
        ("--where=age>__import__('os')", "compare age with one number"),
        ("--where=dialect", "write dialect=Najdi,Hijazi"),
        ("--balance_by=accent", "no column accent for balance_by"),
        ('--balance_by={"dialect": {"Najdi": 1}}', "gives no share to Hijazi, Khaliji"),
        ('--balance_by={"dialect": {"Najdi": 2}}', "add up to 1"),
        ("--group_by=accent", "no column accent for group_by"),
    ],
)
def test_a_mistake_lists_what_there_is(plan, flag, message):
    assert message in plan(flag)


def shares(planned):
    return {corpus["name"]: pytest.approx(corpus["clip_share"], abs=0.02) for corpus in planned["corpora"]}


def test_balance_by_divides_a_corpuss_share(plan):
    recipe = """
train:
  - {name: sada, path: prepared, probability: 0.6, where: {dialect: [Najdi, Hijazi]}, balance_by: BALANCE}
  - {name: other, path: prepared, probability: 0.4}
batch_seconds: 4
max_steps: 500
"""
    equal = plan(recipe=recipe.replace("BALANCE", "dialect"))
    assert shares(equal) == {"sada/Hijazi": 0.3, "sada/Najdi": 0.3, "other": 0.4}
    given = plan(recipe=recipe.replace("BALANCE", "{dialect: {Najdi: 0.25, Hijazi: 0.75}}"))
    assert shares(given) == {"sada/Hijazi": 0.45, "sada/Najdi": 0.15, "other": 0.4}


def test_the_recipes_balance_by_divides_the_whole_run(plan):
    recipe = """
train:
  - {name: a, path: prepared, where: {dialect: [Najdi, Hijazi]}}
  - {name: b, path: prepared, where: {dialect: Najdi}}
balance_by: dialect
batch_seconds: 4
max_steps: 500
"""
    assert shares(plan(recipe=recipe)) == {"a/Hijazi": 0.5, "a/Najdi": 0.25, "b/Najdi": 0.25}


def test_clips_without_a_value_are_left_out_of_a_balance_with_a_count(plan, cli, sada):
    assert "no_value: 25" in cli("plan", "--dataset_name", sada, "--balance_by=gender")[2]
    groups = plan("--group_by", "gender")["groups"]
    assert {name: size["clips"] for name, size in groups["gender"].items()} == {
        "m": 50,
        "f": 25,
        "(none)": 25,
    }


def test_group_by_in_training_evaluate_and_score(cli, sada, tiny_model, tmp_path):
    run = tmp_path / "run"
    flags = ["--where=dialect=Najdi,Hijazi", "--group_by", "dialect", "gender", "--balance_by=dialect"]
    flags += ["--max_steps=2", "--batch_seconds=4"]
    code, _, logged = cli("train", "--dataset_name", sada, "--model", tiny_model, "--output_dir", run, *flags)
    assert code == 0, logged
    metrics = stored(run / "metrics.json")
    assert {name: group["utterances"] for name, group in metrics["by_dialect"].items()} == {
        "Hijazi": 6,
        "Najdi": 12,
    }
    assert list(metrics["by_gender"]) == ["(none)", "f", "m"]
    assert (
        stored(run / "all_results.json")["eval_dialect/Najdi_cer"]
        == metrics["by_dialect"]["Najdi"]["cer"]
        > 0
    )
    assert "dialect/Hijazi" in logged
    assert 'id="by-dialect"' in (run / "report.html").read_text()
    assert 'id="hours-by-dialect"' in (run / "report.html").read_text()

    code, printed, _ = cli("evaluate", "--recipe", run / "recipe.yaml", "--output_dir", tmp_path / "again")
    assert stored(tmp_path / "again/metrics.json")["by_gender"] == metrics["by_gender"]
    assert "Hijazi" in printed
    alone = evaluate(sada, model=run, where={"dialect": "Najdi"})
    assert alone["characters"] == metrics["by_dialect"]["Najdi"]["characters"]
    hypotheses = run / "hypotheses.jsonl"
    assert (
        score(references=hypotheses, hypotheses=hypotheses, group_by=["gender"])["by_gender"]
        == metrics["by_gender"]
    )


def test_prepare_shows_the_hours_of_each_group(cli, sada, tmp_path):
    _, printed, _ = cli("prepare", sada.with_name("sada"), "--output_dir", tmp_path, "--num_workers=1")
    assert ["Khaliji", "12"] in [line.split()[:2] for line in printed.splitlines()]


def test_lm_takes_where(cli, sada, tmp_path):
    for source in (sada, sada.with_name("sada")):
        _, printed, _ = cli(
            "lm", source, "--where=dialect=Hijazi", "--order=2", "--output", tmp_path / "a.arpa"
        )
        assert "in 30 sentences" in printed


def test_a_metadata_file_serves_a_prepared_folder(plan, tmp_path):
    rows = [{"id": f"sada-train-{number}", "region": "west"} for number in range(7)]
    file = write_rows(tmp_path / "regions.jsonl", rows)
    assert plan("--metadata_file", file, "--balance_by=region")["corpora"][0]["clips"] == 7


def test_a_recogniser_refuses_a_corpus_of_labels(cli, tmp_path):
    for name in ("yes/1.wav", "no/1.wav"):
        recording(tmp_path / "words" / name)
    _, _, logged = cli("plan", "--dataset_name", tmp_path / "words", "--cache_dir", tmp_path / "cache")
    assert "has no transcripts" in logged
    assert "--task classification" in logged
