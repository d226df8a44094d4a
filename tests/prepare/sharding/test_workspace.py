"""Preparation that is killed, runs out of disk, or runs in several processes. All of them are real."""

import os
import sys

import numpy as np
import pytest

from klaam_pipeline import InputError, build_dataset
from klaam_pipeline.prepare import prepared_folder
from klaam_pipeline.prepare.sharding.jobs import run_jobs
from klaam_pipeline.prepare.sharding.workspace import Workspace
from tests.making import recording, run_process, write

RECORDINGS = 8
# The command line, noting each recording that it decodes. PRELUDE may arrange a mishap.
SCRIPT = """
import os, pathlib, resource, signal, sys, time
from klaam_pipeline import audio, cli

stream = audio.stream
rename = pathlib.Path.rename
rank = os.environ.get("RANK", "0")
before_decoding = before_renaming = lambda path: None
kill = lambda: os.kill(os.getpid(), signal.SIGKILL)

def noting(file, *options):
    before_decoding(file)
    with open("decoded.log", "a") as log:
        print(file.name, rank, file=log)
    return stream(file, *options)

audio.stream = noting
pathlib.Path.rename = lambda path, target: before_renaming(path) or rename(path, target)
PRELUDE
sys.exit(cli.main(["prepare", "c", "--output_dir=out", "--num_workers=1", *sys.argv[1:]]))
"""


@pytest.fixture
def prepare(tmp_path):
    for number in range(RECORDINGS):
        recording(
            tmp_path / f"c/{number}.wav",
            np.random.default_rng(number).uniform(-0.5, 0.5, 16_000 * (number + 1)),
        )
        write(tmp_path / f"c/{number}.txt", "نعم")

    def run(prelude="", *, launcher=()):
        log = write(tmp_path / "decoded.log", "")
        script = write(tmp_path / "script.py", SCRIPT.replace("PRELUDE", prelude))
        result = run_process(sys.executable, *launcher, script, cwd=tmp_path)
        return result, [line.split() for line in log.read_text().splitlines()]

    return run


def clip_count(tmp_path):
    return len(prepared_folder.load(tmp_path / "out")["train"])


def test_after_a_kill_only_the_missing_recordings_are_cut(prepare, tmp_path):
    result, _ = prepare("before_decoding = lambda file: file.name == '5.wav' and kill()")
    assert result.returncode == -9
    assert not (tmp_path / "out").exists()
    write(tmp_path / "c/1.txt", "لا")
    _, decoded = prepare()
    assert [name for name, _ in decoded] == ["1.wav", "5.wav", "6.wav", "7.wav"]
    assert (
        prepared_folder.load(tmp_path / "out")["train"][:]
        == build_dataset(tmp_path / "c", tmp_path / "unbroken")["train"][:]
    )
    assert not (tmp_path / ".out.klaam").exists()


@pytest.mark.parametrize(("moving", "left"), [("out", 2), ("draft", None), ("parts", RECORDINGS)])
def test_a_kill_while_replacing_loses_neither_result(prepare, tmp_path, moving, left):
    build_dataset(tmp_path / "c", tmp_path / "out", max_seconds=2)
    result, _ = prepare(f"before_renaming = lambda path: path.name == {moving!r} and kill()")
    assert result.returncode == -9
    assert (clip_count(tmp_path) if (tmp_path / "out").exists() else None) == left
    result, decoded = prepare()
    assert result.returncode == 0
    assert decoded == []
    assert clip_count(tmp_path) == RECORDINGS


def test_a_failed_write_is_explained_and_spares_the_earlier_result(prepare, tmp_path):
    build_dataset(tmp_path / "c", tmp_path / "out", max_seconds=2)
    result, _ = prepare("resource.setrlimit(resource.RLIMIT_FSIZE, (150_000, 150_000))")
    assert result.returncode == 2
    assert clip_count(tmp_path) == 2
    assert "free space" in result.stderr
    assert "Traceback" not in result.stderr
    _, decoded = prepare()
    assert len(decoded) == 4
    assert clip_count(tmp_path) == RECORDINGS


def test_a_replaced_recording_is_noticed_even_with_its_size_and_date_kept(prepare, tmp_path):
    before = build_dataset(tmp_path / "c", tmp_path / "out")["train"][0]
    status = (tmp_path / "c/0.wav").stat()
    os.utime(recording(tmp_path / "c/0.wav", np.zeros(16_000)), ns=(status.st_atime_ns, status.st_mtime_ns))
    assert build_dataset(tmp_path / "c", tmp_path / "out")["train"][0] != before


def test_ranks_divide_the_recordings_and_cut_each_once(prepare, tmp_path):
    # Each rank holds its first recording until the others have one too.
    meet = """
def before_decoding(file):
    pathlib.Path(f"here-{rank}").touch()
    for _ in range(600):
        if len(list(pathlib.Path().glob("here-*"))) == 3:
            break
        time.sleep(0.1)
"""
    launcher = [
        "-m",
        "accelerate.commands.launch",
        "--multi_gpu",
        "--num_processes=3",
        "--main_process_port=0",
    ]
    result, decoded = prepare(meet, launcher=launcher)
    assert result.returncode == 0, result.stderr
    assert sorted(name for name, _ in decoded) == [f"{number}.wav" for number in range(RECORDINGS)]
    assert {rank for _, rank in decoded} == {"0", "1", "2"}
    assert clip_count(tmp_path) == RECORDINGS


def test_a_killed_worker_gets_one_message(tmp_path):
    class Fatal:
        segment_count = 1
        stats_file = tmp_path / "none"

        def __reduce__(self):
            return os._exit, (9,)

    with pytest.raises(InputError, match="worker that cut audio was killed"):
        run_jobs([Fatal(), Fatal()], 2)


def test_other_settings_at_the_same_time_are_refused(tmp_path):
    other = Workspace(tmp_path / "out", "b")
    with (
        Workspace(tmp_path / "out", "a").entered(),
        pytest.raises(InputError, match="other settings"),
        other.entered(),
    ):
        pass
