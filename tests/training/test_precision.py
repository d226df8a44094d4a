import pytest
import torch
from transformers import AutoModelForCTC

from klaam_pipeline import InputError, Recognizer
from klaam_pipeline.modeling import precision
from klaam_pipeline.sampling.schedule import PlannedBatch
from klaam_pipeline.training.model_setup import precision_arguments
from tests.inference.speech import programme, text_of
from tests.making import recording, tiny_model, write
from tests.training.running import stored, trainer_for

CPU = torch.device("cpu")
CUDA = torch.device("cuda")


@pytest.fixture
def hardware(monkeypatch):
    def pretend(*, cpu_has_bf16=False, capability=(9, 0)):
        monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: cpu_has_bf16)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: capability)

    return pretend


@pytest.fixture
def computed_in():
    """List the type of the logits, and whether TF32 was off, for each pass through a CTC head."""
    passes = []

    def note(module, _inputs):
        if hasattr(module, "lm_head"):
            module.lm_head.register_forward_hook(note_head)

    def note_head(_head, _inputs, logits):
        settings = (torch.backends.cudnn.conv, torch.backends.cuda.matmul)
        passes.append((logits.dtype, all(setting.fp32_precision == "ieee" for setting in settings)))

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        yield passes


@pytest.mark.parametrize(
    ("dtype", "flags", "launched_with", "device", "machine", "expected"),
    [
        (None, {}, "no", CUDA, {"capability": (7, 5)}, "fp16"),
        (None, {}, "no", CUDA, {"capability": (8, 0)}, "bf16"),
        (None, {}, "fp16", CUDA, {}, "fp16"),
        (None, {"bf16": False}, "bf16", CUDA, {}, "no"),
        (None, {"fp16": False}, "bf16", CUDA, {}, "bf16"),
        (None, {"fp16": True}, "bf16", CUDA, {}, "fp16"),
        ("float32", {}, "bf16", CUDA, {}, "no"),
        ("auto", {"bf16": False}, "no", CUDA, {}, "no"),
        (None, {}, "no", CPU, {"cpu_has_bf16": True}, "no"),
        ("auto", {}, "no", CPU, {"cpu_has_bf16": True}, "bf16"),
        ("auto", {}, "no", CPU, {}, "no"),
        ("bfloat16", {}, "no", CPU, {}, "bf16"),
        ("float16", {}, "no", CPU, {}, "no"),
    ],
)
def test_the_training_precision(
    hardware, monkeypatch, dtype, flags, launched_with, device, machine, expected
):
    hardware(**machine)
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", launched_with)
    assert precision_arguments(dtype, flags, device) == {
        "bf16": expected == "bf16",
        "fp16": expected == "fp16",
    }


@pytest.mark.parametrize(
    ("dtype", "flags", "message"),
    [
        ("float32", {"bf16": True}, "dtype is float32, but bf16 is true"),
        (None, {"bf16": True, "fp16": True}, "both set"),
    ],
)
def test_a_contradictory_precision_is_refused(dtype, flags, message):
    with pytest.raises(InputError, match=message):
        precision_arguments(dtype, flags, CPU)


def test_no_bf16_wins_over_an_accelerate_config(tiny_recipe, tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    assert trainer_for(tiny_recipe, tmp_path, "--no_bf16", "--use_cpu").accelerator.mixed_precision == "no"


def test_only_a_runs_last_evaluation_is_in_true_float32(tiny_recipe, tmp_path, computed_in):
    flags = ["--use_cpu", "--bf16", "--eval_strategy=steps", "--eval_steps=4"]
    trainer = trainer_for(tiny_recipe, tmp_path, *flags)
    computed_in.clear()
    trainer.fit()
    assert trainer.latest_validation
    assert {dtype for dtype, _ in computed_in} == {torch.bfloat16}
    computed_in.clear()
    trainer.final_metrics()
    assert set(computed_in) == {(torch.float32, True)}
    assert torch.backends.cudnn.allow_tf32


@pytest.mark.parametrize(
    ("command", "flags", "cpu_has_bf16", "expected"),
    [
        ("transcribe", [], True, torch.bfloat16),
        ("transcribe", [], False, torch.float32),
        ("transcribe", ["--dtype=float32"], True, torch.float32),
        ("transcribe", ["--dtype=float16"], False, torch.float16),
        ("align", [], True, torch.bfloat16),
        ("evaluate", [], True, torch.float32),
        ("evaluate", ["--dtype=bfloat16"], False, torch.bfloat16),
        ("prepare", [], True, torch.float32),
        ("prepare", ["--dtype=auto"], True, torch.bfloat16),
    ],
)
@pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU would decide")
def test_each_commands_dtype(
    cli, speller, tiny_recipe, tmp_path, hardware, computed_in, command, flags, cpu_has_bf16, expected
):
    hardware(cpu_has_bf16=cpu_has_bf16)
    samples, spans = programme(10)
    file = recording(tmp_path / "a.wav", samples)
    corpus = tiny_recipe.with_name("small")
    words = {
        "transcribe": [file, "--model", speller],
        "align": [file, write(tmp_path / "a.txt", text_of(spans)), "--model", speller],
        "evaluate": [corpus, "--model", speller, "--output_dir", tmp_path / "out", "--cache_dir", tmp_path],
        "prepare": [corpus, "--align_model", speller, "--output_dir", tmp_path / "out"],
    }
    code, out, err = cli(command, *words[command], *flags)
    assert code == 0, err
    dtype, tf32_was_off = computed_in[-1]
    assert dtype == expected
    assert tf32_was_off == (expected == torch.float32)
    if command == "transcribe":
        assert " ".join(out.split()) == text_of(spans)
    if command == "evaluate":
        assert stored(tmp_path / "out/metrics.json")["dtype"] == precision.dtype_name(expected)


def test_a_large_key_bias_does_not_spoil_bfloat16(tiny_recipe, tmp_path):
    """base-960h has one in its top layer. In float32 it changes nothing."""
    model = AutoModelForCTC.from_pretrained(tiny_model(tmp_path / "model"))
    model.base_model.encoder.layers[1].attention.k_proj.bias.data.normal_(0, 500)
    model.save_pretrained(tmp_path / "model")

    def gradient(dtype):
        flags = [f"--model_name_or_path={tmp_path}/model", "--use_cpu", f"--dtype={dtype}"]
        trainer = trainer_for(tiny_recipe, tmp_path / dtype, *flags)
        batch = trainer.train_dataset[PlannedBatch.as_recorded([0, 1])]
        with precision.computing_in(getattr(torch, dtype), CPU):
            trainer.compute_loss(trainer.model.eval(), batch, num_items_in_batch=1).backward()
        return trainer.model.base_model.encoder.layers[1].attention.q_proj.weight.grad

    exact = gradient("float32")
    assert (gradient("bfloat16") - exact).norm() < 0.05 * exact.norm()


def test_an_unknown_dtype_is_refused(speller):
    with pytest.raises(InputError, match="dtype is 'int8'; use one of auto, float32, bfloat16, float16"):
        Recognizer(speller, dtype="int8")
