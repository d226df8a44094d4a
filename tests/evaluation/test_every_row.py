"""A score counts every row of a test set, and says which it selected."""

import pytest

import klaam_pipeline as kp
from tests.making import noise, read_rows, recording, small_corpus, write, write_rows
from tests.training.running import stored


def with_column(corpus, name, values):
    for file in corpus.glob("*.jsonl"):
        write_rows(file, [row | {name: value} for row, value in zip(read_rows(file), values, strict=False)])
    return corpus


def test_a_corpus_its_prepared_folder_and_its_shards_give_the_same_counts(
    tmp_path, cli, tiny_model, loopback_hub
):
    texts = ["نعم", "طويل جدا", "قصير", "بلا ملف هنا", "ملف تالف لا يقرأ"]
    corpus = with_column(small_corpus(tmp_path / "corpus", train=["باب"], dev=texts), "dialect", "aaaab")
    recording(corpus / "dev1.wav", noise(22, 1))
    recording(corpus / "dev2.wav", noise(0.2, 2))
    (corpus / "dev3.wav").unlink()
    write(corpus / "dev4.wav", b"not audio")
    clips = kp.build_dataset(corpus, tmp_path / "prepared", num_workers=1)
    assert cli("push", tmp_path / "prepared", "me/clips")[0] == 0
    for source in (corpus, tmp_path / "prepared", "me/clips", clips, clips["dev"]):
        metrics = kp.evaluate(source, model=tiny_model, cache_dir=tmp_path, output_dir=tmp_path / "scores")
        assert metrics["utterances"] == 5
        assert metrics["words"]["reference"] == 11
        assert metrics["words"]["deletions"] >= 7
        assert sorted(metrics["missing_audio_rows"]) == ["dev3", "dev4"]
        assert (
            kp.evaluate(source, model=tiny_model, cache_dir=tmp_path, where="dialect=a")["words"]["reference"]
            == 7
        )
    assert "counted as deleted words: 2" in (tmp_path / "scores/report.html").read_text()


@pytest.mark.parametrize("is_prepared", [False, True])
def test_a_row_without_audio_gets_the_cells_of_a_metadata_file(tmp_path, cli, tiny_model, is_prepared):
    corpus = small_corpus(tmp_path / "corpus", train=["باب"], dev=["مال", "سال", "لا لم"])
    (corpus / "dev2.wav").unlink()
    write_rows(
        corpus / "dev.jsonl", [*read_rows(corpus / "dev.jsonl"), {"id": "a", "audio": "", "text": "بل"}]
    )
    if is_prepared:
        kp.build_dataset(corpus, corpus := tmp_path / "prepared", num_workers=1)
    table = write(tmp_path / "more.csv", "id,dialect\ndev0,Najdi\ndev1,Gulf\ndev2,Najdi\na,Najdi\n")
    flags = [f"--metadata_file={table}", "--where=dialect=Najdi", f"--cache_dir={tmp_path}"]
    assert cli("evaluate", corpus, "--model", tiny_model, *flags, "--output_dir", tmp_path / "out")[0] == 0
    metrics = stored(tmp_path / "out/metrics.json")
    assert metrics["missing_audio_rows"] == ["dev2", "a"]
    assert metrics["words"]["reference"] == 4


def test_a_runs_score_counts_missing_audio_and_does_not_call_it_blank(tmp_path, one_step):
    corpus = small_corpus(tmp_path / "corpus", train=["باب"], dev=["مال", "سال بل", "لا لم"])
    for name in ("dev1.wav", "dev2.wav"):
        (corpus / name).unlink()
    code, printed, logged = one_step(corpus)
    assert code == 0
    assert "count as errors: 2" in printed + logged
    assert stored(tmp_path / "run/metrics.json")["words"]["reference"] == 5
    assert stored(tmp_path / "run/all_results.json")["eval_empty"] == 0


def test_long_dev_clips_are_not_trained_on(tmp_path, one_step):
    corpus = small_corpus(tmp_path / "corpus")
    recording(corpus / "dev1.wav", noise(22, 1))
    kp.build_dataset(corpus, tmp_path / "prepared", num_workers=1)
    assert one_step(tmp_path / "prepared", "--train_split_name=train+dev")[0] == 0
    assert [row["reason"] for row in read_rows(tmp_path / "run/left_out.jsonl")] == ["too_long"]


@pytest.mark.parametrize(
    ("flag", "trained", "scored"),
    [
        ("--where=snr>=20", 2, ["dev0", "dev1", "dev2", "dev3"]),
        ("--where=dialect=b", 2, ["dev1", "dev3"]),
        ("--max_eval_samples=2", 4, ["dev0", "dev2"]),
    ],
)
def test_a_threshold_spares_dev_and_any_selection_is_stated(tmp_path, one_step, flag, trained, scored):
    corpus = small_corpus(tmp_path / "corpus", train=["باب"] * 4, dev=["مال"] * 4)
    with_column(with_column(corpus, "snr", [0, 10, 20, 30]), "dialect", "abab")
    code, printed, logged = one_step(corpus, flag)
    assert code == 0
    run = tmp_path / "run"
    assert stored(run / "plan.json")["corpora"][0]["clips"] == trained
    assert [row["id"] for row in read_rows(run / "hypotheses.jsonl")] == scored
    assert bool(stored(run / "metrics.json")["selection"]) == (len(scored) < 4)
    assert ("Only a part of corpus is scored" in printed + logged) == (len(scored) < 4)
    assert kp.evaluate(recipe=run)["utterances"] == len(scored)


def test_the_threshold_of_evaluate_itself_does_select(tmp_path, tiny_model):
    corpus = with_column(small_corpus(tmp_path / "corpus"), "snr", [0, 30, 0, 0])
    metrics = kp.evaluate(corpus, model=tiny_model, cache_dir=tmp_path, where="snr>=20")
    assert metrics["selection"] == {"corpus": ["snr>=20.0 keeps 1 of 2 clips"]}
