"""What run() returns, and what it does with the user's callbacks."""

import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from transformers import EarlyStoppingCallback, TrainerCallback

from klaam_pipeline import InputError
from tests.making import run_process
from tests.training.running import SendSigterm, logs, run_recipe, stored


class EventRecorder(TrainerCallback):
    def __init__(self):
        self.events = []

    def on_step_end(self, args, state, control, **_):
        self.events.append(f"step {state.global_step}")

    def on_evaluate(self, args, state, control, metrics, **_):
        self.events.append(f"evaluation of {metrics['eval_samples']} clips")

    def on_save(self, args, state, control, **_):
        self.events.append("save")


def test_the_result_of_a_stopped_a_resumed_and_a_finished_run(tiny_recipe, tmp_path):
    handler_before = signal.getsignal(signal.SIGTERM)
    recorder = EventRecorder()
    stopped = run_recipe(tiny_recipe, tmp_path, "--eval_on_start", callbacks=[SendSigterm(2), recorder])
    assert not stopped.finished
    assert stopped.step == 2
    assert stopped.metrics == {}
    assert stopped.first_validation.step == 0
    assert recorder.events == ["evaluation of 27 clips", "step 1", "step 2", "save"]
    assert signal.getsignal(signal.SIGTERM) == handler_before

    resumed = run_recipe(tiny_recipe, tmp_path)
    assert resumed.finished
    assert resumed.step == 4
    assert resumed.output_dir == tmp_path
    assert resumed.metrics == stored(tmp_path / "all_results.json")
    assert resumed.latest_validation.metrics["wer"] == resumed.metrics["eval_wer"]
    assert "utterances" not in repr(resumed)

    repeated = run_recipe(tiny_recipe, tmp_path)
    assert repeated.finished
    assert repeated.step == 4
    assert repeated.metrics == resumed.metrics
    assert repeated.latest_validation is None

    (tmp_path / "all_results.json").write_text("{")
    with pytest.raises(InputError, match=r"all_results\.json: is damaged"):
        run_recipe(tiny_recipe, tmp_path)


def test_a_run_in_a_thread_that_cannot_handle_signals(tiny_recipe, tmp_path):
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(run_recipe, tiny_recipe, tmp_path).result().finished


def test_transformers_early_stopping_callback_sees_improvements_and_keeps_its_count(tiny_recipe, tmp_path):
    flags = ["--max_steps=30", "--eval_steps=1", "--metric_for_best_model=loss", "--use_cpu"]
    flags += ["--warmup_steps=0", "--restore_callback_states_from_checkpoint"]

    class StopLearning(TrainerCallback):
        """Makes step 3 the last to improve the model."""

        def on_pre_optimizer_step(self, args, state, control, model, **_):
            if state.global_step >= 3:
                model.zero_grad(set_to_none=True)

    callbacks = [StopLearning(), EarlyStoppingCallback(3), SendSigterm(5)]
    assert run_recipe(tiny_recipe, tmp_path, *flags, callbacks=callbacks).step == 5
    callbacks = [StopLearning(), EarlyStoppingCallback(3)]
    assert run_recipe(tiny_recipe, tmp_path, *flags, callbacks=callbacks).step == 6
    assert [entry["step"] for entry in logs(tmp_path, "eval_loss")] == [1, 2, 3, 4, 5, 6]


def test_importing_the_result_class_does_not_import_torch():
    script = "import sys, klaam_pipeline.training.result; sys.exit('torch' in sys.modules)"
    assert run_process(sys.executable, "-c", script).returncode == 0
