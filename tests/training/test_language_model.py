"""A run's own language model, from its text to decoding and pushing with it."""

import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from huggingface_hub import ModelCard
from hypothesis import given
from hypothesis import strategies as st

import klaam_pipeline as kp
from klaam_pipeline.config.load import load_recipe
from klaam_pipeline.config.recipe import Recipe
from klaam_pipeline.data.load import load_data
from klaam_pipeline.errors import HubUnreachableError
from klaam_pipeline.hub.push import send
from klaam_pipeline.hub.repository import Repository
from klaam_pipeline.inference import beam_search
from klaam_pipeline.lm import arpa
from klaam_pipeline.lm.sentences import HeldOutText
from klaam_pipeline.run_layout import LM_NAME
from klaam_pipeline.storage import outputs
from klaam_pipeline.training import lm_text
from tests.making import noise, read_rows, recording, spoken, tone, write, write_rows
from tests.training.running import Job, SendSigterm, launcher, stored

RIGHT = "سلم باب"
MISHEARD = "سلم بام"


def mumbled(text, clearness=0.44):
    """Speech whose last letter, a ب, sounds a little more like a م."""
    doubtful = clearness * tone(0.04, 1300) + (1 - clearness) * tone(0.04, 4000)
    return np.concatenate([spoken(text[:-1], np.random.default_rng(0)), doubtful, np.zeros(900, np.float32)])


def make_corpus(folder, *, is_dev_clear=False):
    rng = np.random.default_rng(0)
    texts = ["باب سلم", "سلم سلم باب", "باب باب", "سلم"] * 3
    clips = {  # as tones, some training clips would be copies of dev clips
        "train": [(text, noise(2, number)) for number, text in enumerate(texts)],
        "dev": [(RIGHT, spoken(RIGHT, rng) if is_dev_clear else mumbled(RIGHT)), ("لبس", spoken("لبس", rng))],
    }
    for split, pairs in clips.items():
        rows = []
        for number, (text, samples) in enumerate(pairs):
            recording(folder / f"{split}{number}.wav", samples)
            rows.append({"audio": f"{split}{number}.wav", "text": text})
        write_rows(folder / f"{split}.jsonl", rows)
    return folder


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return make_corpus(tmp_path_factory.mktemp("lm") / "tones")


@pytest.fixture(scope="module")
def train(speller, corpus):
    """Runs one step that leaves the speller as it is."""

    def run(folder, **keys):
        defaults = {
            "train": [corpus],
            "eval": [corpus],
            "model": speller,
            "max_steps": 1,
            "learning_rate": 1e-9,
            "batch_seconds": 4,
            "use_cpu": True,
            "bf16": False,
            "cache_dir": corpus.parent / "cache",
            "preprocessing_num_workers": 1,
        }
        return kp.train(output_dir=folder, **defaults | keys)

    return run


@pytest.fixture(scope="module")
def run(train, corpus):
    more = write(corpus.parent / "private/more.txt", "بلسم، (موسيقى) باب\nلبس\n")
    return train(corpus.parent / "run", lm_text=[str(more)])


def test_run_keeps_a_language_model_that_helps(run):
    assert run.metrics["lm_used"] is True
    assert run.metrics["lm_tuned"] is False
    assert run.metrics["eval_wer"] == pytest.approx(1 / 3)
    assert run.metrics["lm_greedy_wer"] == run.metrics["eval_wer"]
    assert run.metrics["lm_wer"] == 0
    assert run.metrics["lm_eval_tones_cer"] == 0


def test_language_model_has_lm_text_in_the_runs_profile_and_no_dev_text(run):
    assert set(arpa.read_words(run.output_dir / LM_NAME)) == {"باب", "سلم", "بلسم"}


def test_own_language_model_is_used_unless_turned_off(run, corpus, cli, tmp_path):
    model = run.output_dir
    assert kp.Recognizer(model).transcribe(corpus / "dev0.wav").text == RIGHT
    assert kp.Recognizer(model, lm=False).transcribe(corpus / "dev0.wav").text == MISHEARD
    assert cli("transcribe", corpus / "dev0.wav", "--model", model)[1].strip() == RIGHT
    assert cli("transcribe", corpus / "dev0.wav", "--model", model, "--no_lm")[1].strip() == MISHEARD
    assert kp.evaluate(recipe=model)["wer"] == run.metrics["lm_wer"]
    assert kp.evaluate(recipe=model, lm=False)["wer"] == run.metrics["eval_wer"]

    labelling = ["label", corpus / "dev0.wav", "--model", model, "--output_dir", tmp_path / "labels"]
    assert cli(*labelling)[0] == 0
    assert "holds labels made with another lm" in cli(*labelling, "--no_lm")[2]


def test_tune_takes_the_own_language_model(run, corpus, speller, cli, tmp_path):
    model = shutil.copytree(run.output_dir, tmp_path / "model")
    flags = ["--cache_dir", corpus.parent / "cache"]
    assert "These are the untuned weights" in cli("tune", corpus, "--model", model, *flags)[1]
    assert "give one with --lm" in cli("tune", corpus, "--model", speller, *flags)[2]


def test_weights_of_another_language_model_are_not_used_with_the_own(run, tmp_path):
    model = shutil.copytree(run.output_dir, tmp_path / "model")
    weights = {"lm_weight": 0, "word_bonus": 0, "unknown_penalty": 0}
    write(model / "lm_weights.json", json.dumps({"format_version": 1, "lm": "x", "clips": "y", **weights}))
    assert kp.evaluate(recipe=model)["lm"]["lm_weight"] == 0.5


def test_arpa_files_beside_a_model_are_not_its_own(run, speller, corpus, tmp_path):
    model = shutil.copytree(speller, tmp_path / "model")
    for name in ("lm.arpa", LM_NAME):
        shutil.copy(run.output_dir / LM_NAME, model / name)
    assert kp.Recognizer(model).transcribe(corpus / "dev0.wav").text == MISHEARD


def test_new_run_drops_the_old_language_model_and_keeps_none_that_does_not_help(run, train, tmp_path):
    folder = shutil.copytree(run.output_dir, tmp_path / "run")
    outputs.write_text(folder / "lm_weights.json", "{}")
    clear = make_corpus(tmp_path / "clear", is_dev_clear=True)
    metrics = train(folder, eval=[clear], overwrite_output_dir=True).metrics
    assert metrics["lm_used"] is False
    assert metrics["lm_wer"] == metrics["eval_wer"]
    assert not (folder / LM_NAME).exists()
    assert not (folder / "lm_weights.json").exists()
    assert "has_language_model" not in stored(folder / "config.json")["klaam_pipeline"]


def test_resumed_run_builds_its_language_model(train, tmp_path):
    assert not train(tmp_path, max_steps=2, callbacks=[SendSigterm(1)]).finished
    assert not (tmp_path / LM_NAME).exists()
    assert train(tmp_path, max_steps=2).metrics["lm_wer"] == 0


def test_streamed_corpus_gives_its_text(train, corpus, tmp_path):
    rows = [
        {"audio": {"bytes": (corpus / row["audio"]).read_bytes(), "path": row["audio"]}, "text": row["text"]}
        for row in read_rows(corpus / "train.jsonl")
    ]
    (tmp_path / "shards").mkdir()
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "shards/train.parquet")
    metrics = train(tmp_path / "run", train=[{"path": tmp_path / "shards", "streaming": True}]).metrics
    assert metrics["lm_words"] == 24
    assert metrics["lm_wer"] == 0


@pytest.mark.slow
def test_two_ranks_judge_the_language_model_on_the_clips_of_both(run, tmp_path):
    flags = [f"--recipe={run.output_dir}/recipe.yaml", f"--output_dir={tmp_path}/run"]
    with Job([*launcher(2), *flags, "--per_device_eval_batch_size=1"], tmp_path / "log") as job:
        job.finish()
    results = stored(tmp_path / "run/all_results.json")
    assert results["lm_clips"] == 2
    assert results["lm_used"] is True


@pytest.mark.parametrize(("text", "is_tuned"), [("سلم باب", True), ("باب باب", False)])
def test_weights_are_tuned_on_new_sentences_alone(train, tmp_path, text, is_tuned):
    recording(tmp_path / "dev/a.wav", mumbled(text, clearness=0.33))
    rows = [{"id": str(number), "audio": f"{number}.wav", "text": text} for number in range(20)]
    for row in rows:
        shutil.copy(tmp_path / "dev/a.wav", tmp_path / "dev" / row["audio"])
    result = train(tmp_path / "run", eval=[write_rows(tmp_path / "dev/dev.jsonl", rows)])
    assert result.metrics["lm_tuned"] is is_tuned
    if is_tuned:
        metrics = kp.evaluate(recipe=result.output_dir)
        assert metrics["wer"] == result.metrics["lm_wer"]
        assert metrics["lm"]["tuned_on_these_clips"]


def test_run_without_dev_keeps_a_language_model_only_for_lm_text(train, tmp_path, caplog):
    caplog.set_level("INFO", "klaam_pipeline")
    assert train(tmp_path / "plain", eval=[]).metrics["lm_used"] is False
    assert "no dev score can show that it helps" in caplog.text
    more = write(tmp_path / "more.txt", "بلسم باب\n")
    metrics = train(tmp_path / "asked", eval=[], lm_text=[str(more)]).metrics
    assert metrics["lm_used"] is True
    assert "lm_wer" not in metrics


def test_model_that_does_not_spell_gets_no_language_model(train, tiny_model, tmp_path):
    metrics = train(tmp_path, model=tiny_model).metrics
    assert metrics["lm_used"] is False
    assert "lm_words" not in metrics


def test_failure_to_build_the_language_model_keeps_the_run(train, tmp_path, monkeypatch, caplog):
    def run_out_of_memory(*_):
        raise MemoryError

    monkeypatch.setattr(beam_search, "BeamSearch", run_out_of_memory)
    result = train(tmp_path)
    assert result.finished
    assert result.metrics["lm_used"] is False
    assert "could not be built (MemoryError)" in caplog.text
    assert not (tmp_path / LM_NAME).exists()


def test_without_a_decoder_training_and_transcribing_go_on(run, train, corpus, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(beam_search, "missing_decoder", lambda: "there is no wheel")
    assert train(tmp_path).metrics["lm_used"] is False
    assert "builds no language model, since there is no wheel" in caplog.text
    assert kp.Recognizer(run.output_dir).transcribe(corpus / "dev0.wav").text == MISHEARD
    assert "is decoded greedily" in caplog.text


@pytest.mark.parametrize(
    ("name", "message"), [("texts/gone.txt", "file not found"), ("signs.txt", "no words")]
)
def test_bad_lm_text_is_refused_before_training(train, tmp_path, monkeypatch, name, message):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "signs.txt", "؟!\n")
    with pytest.raises(kp.InputError, match=message):
        train(tmp_path / "run", lm_text=[name])
    assert not (tmp_path / "run/plan.json").exists()


def test_huge_text_is_sampled_and_spares_the_transcripts(run, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(lm_text, "MAX_WORDS", 100)
    huge = write(tmp_path / "huge.txt", "بلسم بلسم\n" * 1000)
    corpora, dev = load_data(load_recipe(run.output_dir / "recipe.yaml"))
    sentences = list(lm_text.LMText(Recipe(lm_text=[str(huge)])).sentences(corpora, dev))
    assert sentences[:12] == list(corpora[0].targets)
    assert len(" ".join(sentences).split()) == 100
    assert "an even sample of 100 of the text's 2,024 words" in caplog.text


words = st.lists(st.sampled_from("abc"), max_size=12)


@given(before=words, dev=st.lists(st.sampled_from("xyz"), min_size=5, max_size=14), after=words)
def test_dev_transcript_is_cut_out_of_a_longer_line(before, dev, after):
    kept = HeldOutText([" ".join(dev)]).remove_from([" ".join(before + dev + after)], "text")
    assert list(kept) == [" ".join(part) for part in (before, after) if part]


def test_private_push_holds_the_language_model_and_leads_with_its_score(run, corpus, loopback_hub, cli):
    assert cli("push", run.output_dir, "me/tiny")[0] == 0
    files = loopback_hub.repos["model", "me/tiny"].files
    card = ModelCard(files["README.md"].decode())
    assert [result.metric_value for result in card.data.eval_results] == [0, 0]
    assert card.text.index("| tones | 0.00%") < card.text.index("| tones | 33.33%")
    assert str(corpus.parent) not in card.text

    loopback_hub.fault = lambda _method, path: (503, {}) if LM_NAME in path else None
    with pytest.raises(HubUnreachableError, match="--no_lm"):
        kp.Recognizer("me/tiny")
    loopback_hub.fault = lambda _method, _path: None
    assert kp.Recognizer("me/tiny").transcribe(corpus / "dev0.wav").text == RIGHT
    loopback_hub.is_down = True
    assert kp.Recognizer("me/tiny").transcribe(corpus / "dev0.wav").text == RIGHT


def test_public_push_holds_the_language_model_only_when_asked(run, corpus, loopback_hub, cli):
    push = ["push", run.output_dir, "me/tiny", "--public"]
    assert LM_NAME not in cli(*push, "--dry_run")[1]
    assert cli(*push, "--with_lm")[0] == 0
    assert LM_NAME in loopback_hub.repos["model", "me/tiny"].files

    assert "--with_lm" in cli(*push)[1]
    files = loopback_hub.repos["model", "me/tiny"].files
    assert LM_NAME not in files
    assert "lm_wer" not in json.loads(files["all_results.json"])
    card = ModelCard(files["README.md"].decode())
    assert card.data.eval_results[0].metric_value == 33.33
    assert "| tones | 0.00%" not in card.text
    assert kp.Recognizer("me/tiny").transcribe(corpus / "dev0.wav").text == MISHEARD


def test_repository_made_public_during_training_gets_no_language_model(run, loopback_hub):
    repository = Repository("me/tiny", "model", public=False)
    repository.commit("Start", {"README.md": b"x"})
    loopback_hub.repos["model", "me/tiny"].private = False
    with pytest.raises(kp.InputError, match="is public"):
        send(run.output_dir, repository)
    assert LM_NAME not in loopback_hub.repos["model", "me/tiny"].files


def test_lm_of_a_run_takes_its_profile_and_edits(train, corpus, cli, tmp_path):
    rows = [row | {"text": "ذهب إلى المدرسة"} for row in read_rows(corpus / "train.jsonl")[1:2]]
    shutil.copy(corpus / "train1.wav", tmp_path)
    manifest = write_rows(tmp_path / "train.jsonl", rows)
    edits = {"normalization": "folded", "replacements": {"ذ": "ذذ"}, "chars_to_ignore": ["ب"]}
    train(tmp_path / "run", train=[manifest], eval=[], **edits)
    more = write(tmp_path / "more.txt", "إذن باب\n")
    lm = tmp_path / "lm.arpa"
    assert cli("lm", tmp_path / "run", more, "--output", lm)[0] == 0
    assert set(arpa.read_words(lm)) == {"ذذه", "الي", "المدرسه", "اذذن", "ا"}

    assert cli("lm", more, "--output", lm)[0] == 0
    with pytest.raises(kp.InputError, match=r"built from spoken text, .* --normalization folded"):
        kp.Recognizer(tmp_path / "run", lm=lm)


def test_a_dev_sentence_is_kept_from_the_language_model_whatever_its_punctuation():
    texts = ["هل قال Ali نعم؟", "«هل قال ali: نعم»", "قال نعم."]
    assert list(HeldOutText(["هل قال Ali، نعم."]).remove_from(texts, "text")) == ["قال نعم."]
