import json
import sys

import pytest

from klaam_pipeline import build_dataset
from klaam_pipeline.text import normalize
from tests.making import ROOT, recording, run_process, write_rows


@pytest.mark.parametrize("command", [[], ["train"]])
def test_help_imports_nothing_heavy(command):
    result = run_process(sys.executable, "-X", "importtime", "-m", "klaam_pipeline", *command, "--help")
    assert ("--batch_seconds" if command else "prepare") in result.stdout
    assert "numpy" not in result.stderr
    assert ("pydantic" in result.stderr) == bool(command)  # which describes the flags


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "required: COMMAND"),
        ("prepare nowhere --output_dir out", "nowhere: no such file or folder"),
        ("prepare . --output_dir out", "found no transcripts"),
        ("prepare . --output_dir out --format mgb9", "use one of arrow, mgb2"),
        ("prepare . --output_dir out --max_second 3", "did you mean '--max_seconds'"),
        ("prepare . --output_dir out --workers=2", "did you mean '--num_workers'"),
        ("prepare . --output_dir out --colour red", "see klaam-pipeline prepare --help"),
        ("prepare . --output_dir out --channel 0", "channels count from 1"),
        ("push . me/name", "neither a prepared dataset nor a finished run"),
        ("plan --recipe none.yaml", "none.yaml: No such file"),
        ("plan settings", "--recipe FILE"),
        ("report .", "has nothing to report"),
        ("score --hypothesis h --reference r", "h: file not found"),
        ("transcribe . --model m", "holds no audio files"),
        ("transcribe a.wav --model .", "cannot be loaded"),
        ("transcribe a.wav --model . --beam_size 0", "beam_size is 0"),
        ("transcribe a.wav b.wav --model m --format srt", "give --output_dir"),
        ("align a.wav a.txt --model m", "a.wav: file not found"),
        ("prepare . --output_dir out --min_align_score 0.5", "give --align_model"),
        ("train --dataset_name . --batch_secs 3", "did you mean 'batch_seconds'"),
        ("train --dataset_name .", "give --output_dir"),
        ("train --dataset_name . --output_dir out --lr_scheduler_type wavy", "wavy"),
    ],
)
def test_a_mistake_gets_one_message_and_exit_code_2(cli, tmp_path, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    code, _, err = cli(*words.split())
    assert code == 2
    assert message in err
    assert err.count("\n") == 1
    assert not list(tmp_path.iterdir())


def test_plan_reads_dataset_name_with_corpus_flags_and_warns_once(cli, tmp_path):
    recording(tmp_path / "c/a.wav")
    write_rows(tmp_path / "c/a.jsonl", [{"audio": "a.wav", "kalam": "نعم"}])
    flags = ["--text_column=kalam", "--model=base", "--hub_strategy=end", f"--cache_dir={tmp_path}/cache"]
    code, out, err = cli("plan", "--json", "--dataset_name", tmp_path / "c", *flags)
    assert code == 0
    assert json.loads(out)["corpora"][0]["clips"] == 1
    assert err.count("warning: --hub_strategy: hub_strategy has no effect") == 1


def test_a_data_file_cannot_steer_the_terminal(cli, tmp_path):
    recording(tmp_path / "c/a.wav")
    write_rows(
        tmp_path / "c/a.jsonl", [{"audio": name, "text": "x"} for name in ("a.wav", "[bold]\x1b[2J.wav")]
    )
    _, out, _ = cli("prepare", tmp_path / "c", "--output_dir", tmp_path / "out")
    assert "[bold]\\x1b[2J.wav" in out


def test_the_demo_runs_twice_and_shows_before_and_after(cli, tiny_model, tmp_path):
    for _ in range(2):
        code, out, _ = cli(
            "demo",
            "--output_dir",
            tmp_path,
            "--model_name_or_path",
            tiny_model,
            "--max_steps=2",
            "--num_hidden_layers=2",
        )
        assert code == 0
    assert f"CER after:  {json.loads((tmp_path / 'all_results.json').read_text())['eval_cer']:.1%}" in out
    assert out.count("before:") == 5


def test_the_demo_is_small_and_never_trains_on_its_dev_sentences(tmp_path):
    corpora = ROOT / "klaam_pipeline/demo/corpora"
    assert sum(file.stat().st_size for file in corpora.rglob("*")) < 3e6
    splits = []
    for name in ("programmes", "subtitled"):
        splits += build_dataset(corpora / name, tmp_path / name).values()
    texts = [normalize(text) for split in splits for text in split["text"][:]]
    assert len(set(texts)) == len(texts) == 176


def test_output_survives_a_locale_without_arabic(tmp_path):
    recording(tmp_path / "حلقات/a.wav")
    write_rows(tmp_path / "حلقات/a.jsonl", [{"audio": "a.wav", "text": "x"}])
    words = ["prepare", tmp_path / "حلقات", "--output_dir", tmp_path / "out"]
    result = run_process(sys.executable, "-m", "klaam_pipeline", *words, PYTHONIOENCODING="ascii")
    assert result.returncode == 0
    assert "Rejected rows: none" in result.stdout
