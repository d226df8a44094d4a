"""The Python interface, as a user's program calls it."""

import json
import os
import signal
import sys
from dataclasses import fields

import pytest
import yaml
from transformers import TrainerCallback

import klaam_pipeline as kp
from klaam_pipeline.config.options import CorpusKeywords, CorpusOptions, DecodingKeywords, DecodingOptions
from klaam_pipeline.training.trainer import SpeechTrainer
from tests.making import run_process, write


@pytest.fixture(scope="module")
def clips(tiny_recipe, tmp_path_factory):
    return kp.build_dataset(tiny_recipe.with_name("large"), tmp_path_factory.mktemp("clips"), num_workers=1)


class StepRecorder(TrainerCallback):
    def __init__(self):
        self.steps = []

    def on_step_end(self, args, state, control, **_):
        self.steps.append(state.global_step)


def test_every_export_is_listed_and_documented():
    assert {"train", "evaluate", "score", "CTCCollator", "ErrorRates", "TrainingRun"} <= set(dir(kp))
    for name in kp.__all__:
        assert getattr(kp, name).__doc__, name


def test_error_kinds_are_input_errors():
    for kind in (kp.OutOfMemoryError, kp.DivergenceError, kp.HubUnreachableError):
        assert issubclass(kind, kp.InputError)


def test_train_takes_a_recipe_overrides_and_callbacks(tiny_recipe, tmp_path):
    recorder = StepRecorder()
    run = kp.train(tiny_recipe, output_dir=tmp_path, max_steps=2, callbacks=[recorder], mask_time_prob=0.1)
    assert recorder.steps == [1, 2]
    assert run.finished
    assert run.output_dir == tmp_path
    assert run.metrics == json.loads((tmp_path / "all_results.json").read_bytes())
    assert yaml.safe_load((tmp_path / "recipe.yaml").read_bytes())["mask_time_prob"] == 0.1

    as_dict = yaml.safe_load(tiny_recipe.read_bytes()) | {"mask_time_prob": 0.1}
    again = kp.train(as_dict, output_dir=tmp_path, max_steps=2, callbacks=[recorder])
    assert again.metrics == run.metrics
    assert recorder.steps == [1, 2]


def test_train_on_datasets_saves_a_recipe_that_the_command_line_follows(clips, tiny_model, tmp_path, cli):
    short = clips["train"].filter(lambda row: row["seconds"] < 1)
    long = clips["train"].filter(lambda row: row["seconds"] >= 1)
    run = kp.train(
        train=[{"path": short, "probability": 0.7}, {"path": long, "probability": 0.3}],
        eval=[clips["dev"]],
        model=tiny_model,
        output_dir=tmp_path / "run",
        cache_dir=tmp_path / "cache",
        batch_seconds=4,
        max_steps=2,
        preprocessing_num_workers=1,
    )
    plan = json.loads((run.output_dir / "plan.json").read_bytes())
    assert [(corpus["name"], corpus["clips"]) for corpus in plan["corpora"]] == [
        ("large", len(short)),
        ("large_2", len(long)),
    ]
    assert run.metrics["eval_large_wer"] == run.metrics["eval_wer"]

    code, _, logged = cli("train", "--recipe", run.output_dir / "recipe.yaml")
    assert code == 0
    assert "has finished" in logged


def test_train_names_a_wrong_keyword(tiny_recipe, tmp_path):
    with pytest.raises(kp.InputError, match="learning_rate"):
        kp.train(tiny_recipe, output_dir=tmp_path, lr=1e-3)
    with pytest.raises(kp.InputError, match="noise_prob"):
        kp.train(tiny_recipe, output_dir=tmp_path, noise_prob=7)


def test_an_interrupted_demo_says_so(cli, tiny_model, tmp_path, monkeypatch):
    step = SpeechTrainer.training_step

    def terminate(trainer, *args):
        os.kill(os.getpid(), signal.SIGTERM)
        return step(trainer, *args)

    monkeypatch.setattr(SpeechTrainer, "training_step", terminate)
    flags = [f"--output_dir={tmp_path}", f"--model={tiny_model}", "--num_hidden_layers=2"]
    _, printed, _ = cli("demo", *flags, "--preprocessing_num_workers=1")
    assert "interrupted" in printed
    assert "CER after" not in printed


def test_evaluate_returns_what_it_writes(tiny_recipe, speller, tmp_path):
    corpus = tiny_recipe.with_name("small")
    metrics = kp.evaluate(corpus, model=speller, split="dev", output_dir=tmp_path / "out", cache_dir=tmp_path)
    assert metrics["wer"] == 0
    assert metrics["utterances"] == 5
    assert json.loads(json.dumps(metrics)) == json.loads((tmp_path / "out/metrics.json").read_bytes())
    assert (tmp_path / "out/report.html").is_file()


def test_evaluate_scores_a_dataset_against_its_own_text(clips, speller, tmp_path):
    longer = clips["dev"].select(range(4)).map(lambda row: {"text": row["text"] + " لم"})
    metrics = kp.evaluate(longer, model=speller, cache_dir=tmp_path)
    assert metrics["words"]["deletions"] == metrics["words"]["errors"] == 4
    assert list(metrics["by_corpus"]) == ["large"]


def test_evaluate_has_a_keyword_for_every_option():
    decoding = {field.name for field in fields(DecodingOptions)} - {"window_seconds", "vad"}  # for long audio
    assert decoding == DecodingKeywords.__annotations__.keys()
    assert CorpusKeywords.__annotations__.keys() == {field.name for field in fields(CorpusOptions)}


def test_score_lists():
    assert kp.score(references=["نعم لا"], hypotheses=["نعم"])["wer"] == 0.5
    assert kp.score(references=["إلى"], hypotheses=["الى"])["wer"] == 1
    assert kp.score(references=["إلى"], hypotheses=["الى"], normalization="folded")["wer"] == 0


def test_score_lists_with_several_annotators():
    metrics = kp.score(references=[["نعم لا", "نعم بلى"]], hypotheses=["نعم بلى"])
    assert metrics["wer"] == 0.5
    assert metrics["av_wer"] == 0.25
    assert metrics["mr_wer"] == 0


def test_score_lists_in_buckwalter_and_against_another_system():
    metrics = kp.score(references=["حب شمس"], hypotheses=["Hb $ms"], compare=["hb $ms"])
    assert metrics["wer"] == 0
    assert metrics["comparison"]["wer"]["other"] == 0.5


def test_score_files_pairs_by_id(tmp_path):
    references = write(tmp_path / "ref.txt", "a نعم لا\nb بلى\n")
    hypotheses = write(tmp_path / "hyp.txt", "b بلى\na نعم\n")
    assert kp.score(references=references, hypotheses=hypotheses)["wer"] == pytest.approx(1 / 3)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"references": "ref.txt", "hypotheses": "hyp.txt"}, "give a list of transcripts"),
        ({"references": ["a", "b"], "hypotheses": ["a"]}, "1 hypotheses and 2 references"),
        ({"references": [None], "hypotheses": ["a"]}, r"references\[0\]"),
        ({"references": [[]], "hypotheses": ["a"]}, r"references\[0\]"),
        ({"references": {"id": "a"}, "hypotheses": {"id": "b"}}, "give a list of transcripts"),
        ({"references": [], "hypotheses": []}, "no words"),
        (
            {"references": ["a"], "hypotheses": ["a"], "protocol": "mgb3", "normalization": "none"},
            "remove one",
        ),
    ],
)
def test_score_refuses_what_it_would_misread(keywords, message):
    with pytest.raises(kp.InputError, match=message):
        kp.score(**keywords)


def test_score_does_not_import_torch():
    program = (
        "import sys, klaam_pipeline as kp; kp.score(references=['a'], hypotheses=['b']); print(*sys.modules)"
    )
    modules = run_process(sys.executable, "-c", program).stdout.split()
    assert "jiwer" in modules
    assert "torch" not in modules


def test_build_lm_and_push_from_python(finished, tmp_path):
    text = write(tmp_path / "news.txt", "باب سلم\nسلم باب لا\n")
    lm = kp.build_lm(text, tmp_path / "news.arpa", order=2, prune=False)
    assert (lm.words, lm.sentences) == (5, 2)
    assert f"ngram 2={lm.ngrams[1]}" in lm.file.read_text()
    assert "Would send to the private model me/tones" in kp.push(str(finished), "me/tones", dry_run=True)
