"""What training prints to a log file, to a terminal and in a notebook."""

import builtins
import logging
import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress

import pytest
from huggingface_hub.utils import are_progress_bars_disabled
from transformers import TrainerCallback

from tests.training.running import logged_steps, logs, run_recipe

FLAGS = ["--logging_steps=2", "--eval_strategy=steps", "--eval_steps=2", "--disable_tqdm=false", "--use_cpu"]
DETAILS = r"loss \d+\.\d{3}  lr \d\.\de-\d\d  [\d,.]+ audio s/s  [\d.]+ (s|min) left"
HIDE_CURSOR = "\x1b[?25l"
SHOW_CURSOR = "\x1b[?25h"


class PseudoTerminal:
    """Stands in for the user's terminal while the block runs, and keeps what is written to it."""

    written = ""

    @contextmanager
    def attached(self):
        controller, device = os.openpty()
        with ThreadPoolExecutor(1) as pool:
            reading = pool.submit(self._read, controller)
            with (
                os.fdopen(device, "w", encoding="utf-8") as stream,
                redirect_stdout(stream),
                redirect_stderr(stream),
            ):
                yield stream
        reading.result()

    def _read(self, controller):
        content = b""
        with (
            os.fdopen(controller, "rb", buffering=0) as file,
            suppress(OSError),
        ):  # raised once the device closes
            while block := file.read(4096):
                content += block
                self.written = content.decode(errors="replace")

    def screen(self):
        """Return the lines that remain once the bar has erased and redrawn itself."""
        lines = [line.rpartition("\r\x1b[2K")[2] for line in self.written.split("\r\n")]
        return [re.sub(r"\x1b\[[\d;?]*[a-zA-Z]", "", line) for line in lines]


@pytest.fixture
def terminal(monkeypatch):
    if not hasattr(os, "openpty"):
        pytest.skip("needs a pseudo-terminal")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "90")
    return PseudoTerminal()


def test_off_a_terminal_each_log_is_one_plain_line_and_each_evaluation_a_table(tiny_recipe, tmp_path, capfd):
    result = run_recipe(tiny_recipe, tmp_path, *FLAGS)
    out, err = capfd.readouterr()
    assert out == ""
    assert "\r" not in err
    assert "\x1b" not in err
    assert logged_steps(err) == [2, 4]
    assert re.search(rf"^step 2/4  epoch 0\.\d\d  {DETAILS}$", err, re.MULTILINE)
    assert f"loss {logs(tmp_path)[0]['loss']:.3f}  " in err

    assert err.count("Evaluation at step") == 2
    table = [line.split() for line in err.partition("Evaluation at step 4")[2].splitlines()]
    metrics = result.metrics
    assert table[1] == ["corpus", "WER", "CER", "folded", "WER", "folded", "CER", "clips", "empty"]
    assert table[4][:3] == [
        "small",
        f"{metrics['eval_small_wer']:.1%}",
        f"{metrics['eval_small_cer']:.1%}",
    ]
    assert table[4][5] == "5"
    assert table[5][:3] == ["all", f"{metrics['eval_wer']:.1%}", f"{metrics['eval_cer']:.1%}"]
    assert table[5][3:6] == [f"{metrics['eval_folded_wer']:.1%}", f"{metrics['eval_folded_cer']:.1%}", "27"]
    assert f"  reference:  {result.latest_validation.utterances[0].references[0]}\n" in err


def test_a_terminal_shows_one_bar_below_warnings_and_tables(tiny_recipe, tmp_path, terminal, monkeypatch):
    other_library = logging.getLogger("other_library")
    monkeypatch.setattr(other_library, "propagate", False)
    downloads_were_hidden = are_progress_bars_disabled()

    class Interrupter(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            assert are_progress_bars_disabled() == downloads_were_hidden
            if state.global_step == 1:
                other_library.warning("a [bold] warning")
                print("a printed line")

    with terminal.attached() as stream:
        monkeypatch.setattr(other_library, "handlers", [logging.StreamHandler()])
        run_recipe(tiny_recipe, tmp_path, *FLAGS, callbacks=[Interrupter()])
        assert other_library.handlers[0].stream is stream
        assert sys.stderr is stream

    screen = terminal.screen()
    (bar,) = (line for line in screen if "audio s/s" in line)
    assert re.fullmatch(rf"Trained 4/4 ━+ {DETAILS}", bar)
    assert "a [bold] warning" in screen
    assert "a printed line" in screen
    assert screen.index("Evaluation at step 4 (normalisation: spoken)") < screen.index(bar)
    assert "Evaluating 2/4" in terminal.written
    assert "Loading weights" not in terminal.written
    assert "Writing model shards" not in terminal.written


def test_the_bar_gives_the_cursor_back_after_ctrl_c(tiny_recipe, tmp_path, terminal):
    class CtrlC(TrainerCallback):
        def on_step_end(self, *_, **__):
            raise KeyboardInterrupt

    with terminal.attached(), pytest.raises(KeyboardInterrupt):
        run_recipe(tiny_recipe, tmp_path, *FLAGS, callbacks=[CtrlC()])
    assert 0 <= terminal.written.rfind(HIDE_CURSOR) < terminal.written.rfind(SHOW_CURSOR)


def test_disable_tqdm_gives_plain_lines_on_a_terminal(tiny_recipe, tmp_path, terminal):
    with terminal.attached():
        run_recipe(tiny_recipe, tmp_path, "--logging_steps=2", "--disable_tqdm", "--no_do_eval")
    assert logged_steps(terminal.written) == [2, 4]
    assert "Training 0/4" not in terminal.written


def test_a_notebook_gets_plain_lines_on_standard_output(tiny_recipe, tmp_path, capsys, monkeypatch):
    class PretendToBeJupyter(TrainerCallback):
        def on_init_end(self, *_, **__):
            shell = type("ZMQInteractiveShell", (), {})()
            monkeypatch.setattr(builtins, "get_ipython", lambda: shell, raising=False)

    run_recipe(tiny_recipe, tmp_path, *FLAGS, callbacks=[PretendToBeJupyter()])
    out = capsys.readouterr().out
    assert logged_steps(out) == [2, 4]
    assert "Evaluation at step 4" in out
