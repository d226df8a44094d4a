"""Ctrl-C saves the run, however it was launched."""

import os
import pty
import signal
import sys
import time

import pytest
from transformers import TrainerCallback

from klaam_pipeline.training.checkpoints.folders import find_checkpoints, step_of
from tests.making import ROOT
from tests.training.running import ON_LOOPBACK, Job, launcher, logged_steps, run_recipe

# Makes its first argument the terminal of a new session, and runs the others in it.
IN_TERMINAL = """
import fcntl, os, sys, termios
os.setsid()
terminal = os.open(sys.argv[1], os.O_RDWR)
fcntl.ioctl(terminal, termios.TIOCSCTTY, 0)
os.execv(sys.argv[2], sys.argv[2:])
"""
# A save that takes longer than the 5 s for which accelerate's launcher waits.
SLOW_SAVER = """
import sys, time
from klaam_pipeline.cli import main
from klaam_pipeline.training.trainer import SpeechTrainer
save = SpeechTrainer.write_checkpoint
SpeechTrainer.write_checkpoint = lambda trainer: (time.sleep(7), save(trainer))
sys.exit(main(["train", *sys.argv[1:]]))
"""


class PressCtrlC(TrainerCallback):
    def __init__(self, times):
        self._times = times

    def on_step_begin(self, args, state, control, **_):
        for _ in range(self._times if state.global_step == 1 else 0):
            signal.raise_signal(signal.SIGINT)


def test_ctrl_c_saves_and_the_same_command_resumes(tiny_recipe, tmp_path):
    handler = signal.getsignal(signal.SIGINT)
    stopped = run_recipe(tiny_recipe, tmp_path, "--use_cpu", callbacks=[PressCtrlC(1)])
    assert not stopped.finished
    assert [step_of(checkpoint) for checkpoint in find_checkpoints(tmp_path)] == [2]
    assert signal.getsignal(signal.SIGINT) is handler
    assert run_recipe(tiny_recipe, tmp_path, "--use_cpu").finished


def test_a_second_ctrl_c_ends_the_run_at_once(tiny_recipe, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        run_recipe(tiny_recipe, tmp_path, "--use_cpu", callbacks=[PressCtrlC(2)])
    assert not find_checkpoints(tmp_path)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.slow
def test_ctrl_c_in_a_terminal_outlasts_the_launcher(tiny_recipe, tmp_path, ranks):
    keyboard, terminal = pty.openpty()
    (tmp_path / "slow_saver.py").write_text(SLOW_SAVER)
    command = [sys.executable, "-c", IN_TERMINAL, os.ttyname(terminal), *launcher(ranks)[:-1]]
    command += [tmp_path / "slow_saver.py", f"--recipe={tiny_recipe}", f"--output_dir={tmp_path}/run"]
    command += ["--max_steps=99999", "--eval_strategy=no", "--save_steps=99999", "--logging_steps=1"]
    with Job(command, tmp_path / "log", ON_LOOPBACK | {"PYTHONPATH": str(ROOT)}) as job:
        job.wait_until(lambda: logged_steps(job.printed))
        time.sleep(1)  # the relay is starting
        os.write(keyboard, b"\x03")
        job.process.wait(120)
    os.close(keyboard)
    os.close(terminal)
    assert "Stopped after step" in job.printed
    assert "Traceback" not in job.printed
    assert len(find_checkpoints(tmp_path / "run")) == 1
