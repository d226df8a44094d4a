"""A command changes only the files that it wrote, and that nobody has edited."""

import errno
import json
import random
import shutil

import datasets
import pytest

from klaam_pipeline.storage import outputs
from klaam_pipeline.storage.atomic import atomic_write
from tests.making import demo_speech, read_rows, recording, small_corpus, write, write_rows

# Names that some command writes, and names that none does.
NAMES = [
    "all_results.json",
    "comparison.json",
    "config.json",
    "dataset_dict.json",
    "hypotheses.jsonl",
    "klaam_lm.arpa",
    "labels.jsonl",
    "left_out.jsonl",
    "lm.arpa",
    "lm.arpa.profile.json",
    "lm_weights.json",
    "metrics.json",
    "model.safetensors",
    "plan.json",
    "recipe.yaml",
    "rejected.jsonl",
    "report.html",
    "skipped_steps.jsonl",
    "talk.jsonl",
    "talk.srt",
    "tokenizer.json",
    "train.jsonl",
    "train/state.json",
    "trainer_state.json",
    "training_args.bin",
    "vocab.json",
    "worst_clips.jsonl",
]
BYSTANDERS = ["README.md", "my_config.json", "notes/draft.txt", "train/notes.txt", "dev/take 2.wav"]


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    small_corpus(folder / "corpus")
    recording(folder / "audio/talk.wav", demo_speech(0, 4))
    write(folder / "talk.txt", "AB BA\n")
    write(folder / "first.txt", "a نعم\nb لا\n")
    write(folder / "second.txt", "a نعم\nb نعم\n")
    return folder


@pytest.fixture
def command_for(inputs, tiny_model):
    def command_for(name, out):
        corpus, talk, model = inputs / "corpus", inputs / "audio/talk.wav", f"--model={tiny_model}"
        folder, cache = f"--output_dir={out}", f"--cache_dir={inputs / 'cache'}"
        steps = ["--max_steps=1", "--use_cpu", "--preprocessing_num_workers=1"]
        flags = {
            "prepare": [corpus, folder, "--num_workers=1"],
            "train": [f"--dataset_name={corpus}", model, folder, cache, *steps],
            "evaluate": [corpus, model, folder, cache],
            "compare": [
                inputs / "first.txt",
                inputs / "second.txt",
                "--reference",
                inputs / "first.txt",
                folder,
            ],
            "transcribe": [talk, model, folder, "--format=srt"],
            "align": [talk, inputs / "talk.txt", model, folder],
            "label": [talk, model, folder],
            "lm": [corpus, f"--output={out / 'lm.arpa'}"],
        }
        return [name, *flags[name]]

    return command_for


COMMANDS = ["prepare", "train", "evaluate", "compare", "transcribe", "align", "label", "lm"]


@pytest.mark.parametrize("name", COMMANDS)
def test_no_command_changes_a_byte_of_someone_elses_files(tmp_path, cli, command_for, name):
    rng = random.Random(name)
    codes = set()
    samples = [rng.sample(NAMES, count) for count in (0, 1, 2, 4, len(NAMES))]
    for number, names in enumerate([*samples, ["report.html", "talk.srt", "talk.jsonl", "lm.arpa"]]):
        out = tmp_path / str(number)
        theirs = {file: rng.randbytes(20) for file in [*BYSTANDERS, *names]}
        for file, content in theirs.items():
            write(out / file, content)
        code, _, logged = cli(*command_for(name, out))
        assert {file: (out / file).read_bytes() for file in theirs} == theirs
        assert code == 0 or (
            names and ("--overwrite" in logged or "own" in logged or "is a file" in logged)
        ), logged
        codes.add((code, "--overwrite" in logged))
    assert (0, False) in codes
    assert any(names_the_flag for _, names_the_flag in codes)


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("evaluate", "hypotheses.jsonl"),
        ("compare", "report.html"),
        ("transcribe", "talk.srt"),
        ("align", "talk.jsonl"),
        ("label", "train.jsonl"),
        ("lm", "lm.arpa"),
    ],
)
def test_untouched_output_is_replaced_and_edited_output_only_with_overwrite(
    tmp_path, cli, command_for, name, file
):
    command = command_for(name, tmp_path)
    assert cli(*command)[0] == 0
    code, _, logged = cli(*command)
    assert code == 0
    assert "--overwrite" not in logged

    edited = write(tmp_path / file, '{"text": "تصحيح"}\n')
    _, _, logged = cli(*command)
    assert file in logged
    assert "--overwrite" in logged
    assert "تصحيح" in edited.read_text()
    assert cli(*command, "--overwrite")[0] == 0
    assert "تصحيح" not in edited.read_text()


@pytest.mark.parametrize("name", ["evaluate", "compare", "label"])
def test_a_folder_of_a_release_without_ledgers_is_still_ours(tmp_path, cli, command_for, name):
    command = command_for(name, tmp_path)
    assert cli(*command)[0] == 0
    (tmp_path / outputs.LEDGER_NAME).unlink()
    assert cli(*command)[0] == 0


def test_corrected_labels_are_known_without_a_ledger(tmp_path, cli, command_for):
    command = command_for("label", tmp_path)
    assert cli(*command)[0] == 0
    (tmp_path / outputs.LEDGER_NAME).unlink()
    write_rows(
        tmp_path / "train.jsonl", [row | {"text": "نعم"} for row in read_rows(tmp_path / "train.jsonl")]
    )
    assert cli(*command)[0] == 2


def test_overwrite_keeps_checkpoints_and_a_finished_run_needs_no_flag(tmp_path, one_step):
    corpus = small_corpus(tmp_path / "corpus")
    assert one_step(corpus)[0] == 0
    report = write(tmp_path / "run/report.html", "mine")
    assert one_step(corpus)[0] == 0
    assert report.read_text() == "mine"

    longer = ["--max_steps=2", "--resume_from_checkpoint=last"]
    for flags in (longer, ["--overwrite_output_dir"]):
        code, _, logged = one_step(corpus, *flags)
        assert code == 2
        assert "report.html" in logged
    code, _, logged = one_step(corpus, *longer, "--overwrite")
    assert code == 0
    assert "Going on from" in logged


def test_a_run_refuses_a_prepared_folder(tmp_path, cli, one_step):
    assert (
        cli(
            "prepare", small_corpus(tmp_path / "corpus"), "--output_dir", tmp_path / "run", "--num_workers=1"
        )[0]
        == 0
    )
    code, _, logged = one_step(tmp_path / "run", "--overwrite")
    assert code == 2
    assert "holds a corpus" in logged


def test_preparing_again_keeps_the_files_beside_the_clips(tmp_path, cli):
    corpus = small_corpus(tmp_path / "corpus")
    command = ["prepare", corpus, "--output_dir", tmp_path / "out", "--num_workers=1"]
    assert cli(*command)[0] == 0
    readme = write(tmp_path / "out/README.md", "mine")
    assert cli(*command, "--split=train", "--overwrite")[0] == 0
    assert readme.read_text() == "mine"
    assert json.loads((tmp_path / "out/dataset_dict.json").read_text())["splits"] == ["train"]
    assert not (tmp_path / "out/dev").exists()
    assert cli(*command)[0] == 0


def test_transcribe_resumes_an_archive(tmp_path, cli, tiny_model):
    for number in range(3):
        recording(tmp_path / f"audio/{number}.wav", demo_speech(4 * number, 4))
    model = shutil.copytree(tiny_model, tmp_path / "model")

    def written(*flags):
        code, _, logged = cli(
            "transcribe", tmp_path / "audio", "--model", model, "--output_dir", tmp_path, *flags
        )
        assert code == 0
        return [line[-5:] for line in logged.splitlines() if line.endswith(".txt")]

    write(tmp_path / "0.txt", "an editor's")
    assert written() == ["1.txt", "2.txt"]
    assert written() == []
    recording(tmp_path / "audio/2.wav", demo_speech(20, 4))
    assert written() == ["2.txt"]
    assert written("--no_vad") == ["1.txt", "2.txt"]
    write(model / "vocab.json", (model / "vocab.json").read_text().replace('"A"', '"a"'))
    assert written("--no_vad") == ["1.txt", "2.txt"]
    assert (tmp_path / "0.txt").read_text() == "an editor's"


def test_a_line_that_was_cut_short_spoils_no_later_entry(tmp_path):
    write(tmp_path / outputs.LEDGER_NAME, '{"name": "a.txt", "xx')
    outputs.write_text(tmp_path / "b.txt", "ours")
    assert not outputs.Ledgers().is_foreign(tmp_path / "b.txt")


def test_a_full_disk_is_named_with_its_path(tmp_path):
    with pytest.raises(OSError, match=r"disk is full.*scores\.json"), atomic_write(tmp_path / "scores.json"):
        raise OSError(errno.ENOSPC, "write failed")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("edit", ["corrected", "filtered", "described"])
def test_edited_clips_are_not_prepared_over_and_are_pushed_anew(tmp_path, cli, loopback_hub, edit):
    out = tmp_path / "out"
    prepare = ["prepare", small_corpus(tmp_path / "corpus"), "--output_dir", out, "--num_workers=1"]
    assert cli(*prepare)[0] == cli("push", out, "me/clips")[0] == 0
    pushed = set(loopback_hub.repos["dataset", "me/clips"].files)
    clips = datasets.load_from_disk(str(out / "train"), keep_in_memory=True)
    if edit == "described":
        info = json.loads((out / "train/dataset_info.json").read_bytes())
        write(out / "train/dataset_info.json", json.dumps(info | {"description": "mine"}))
    else:
        edited = clips.select([0, 2]) if edit == "filtered" else clips.map(lambda _: {"text": "صحيح"})
        edited.save_to_disk(str(tmp_path / "edited"))
        shutil.copytree(tmp_path / "edited", out / "train", dirs_exist_ok=True)
    before = {file: file.read_bytes() for file in (out / "train").iterdir()}
    assert "--overwrite" in cli(*prepare, "--max_seconds=5")[2]
    assert {file: file.read_bytes() for file in before} == before
    if edit == "corrected":
        assert cli("push", out, "me/clips")[0] == 0
        assert pushed != set(loopback_hub.repos["dataset", "me/clips"].files)
    assert cli(*prepare, "--max_seconds=5", "--overwrite")[0] == 0
