from unittest.mock import Mock

import pytest
import torch

from klaam_pipeline import InputError, Recognizer
from klaam_pipeline.config.load import load_recipe
from klaam_pipeline.modeling import devices
from klaam_pipeline.training import arguments
from tests.making import write
from tests.training.running import trainer_for

without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Folders that stand for /dev and the PCI bus, which holds a network card by NVIDIA."""
    monkeypatch.setattr(devices, "_DEVICE_FILES", tmp_path / "dev")
    monkeypatch.setattr(devices, "_PCI_DEVICES", tmp_path / "pci")
    write(tmp_path / "pci/0000:01/vendor", "0x10de\n")
    write(tmp_path / "pci/0000:01/class", "0x020000\n")
    return tmp_path


@without_gpu
@pytest.mark.parametrize(("file", "content"), [("dev/nvidia0", ""), ("pci/0000:01/class", "0x030200\n")])
def test_an_unusable_nvidia_card_gets_a_warning_unless_the_cpu_is_asked_for(
    machine, tiny_recipe, speller, caplog, file, content
):
    def warnings(*flags):
        caplog.clear()
        arguments.make_arguments(load_recipe(tiny_recipe, [f"--output_dir={machine}/run", *flags]))
        return caplog.text

    assert "NVIDIA" not in warnings()
    write(machine / file, content)
    assert "has an NVIDIA GPU, but the CPU is used" in warnings()
    assert "driver" in warnings() or "built without CUDA" in warnings()
    assert "NVIDIA" not in warnings("--use_cpu")
    Recognizer(speller)
    assert "Give --device cpu" in caplog.text


def test_the_first_line_names_the_device_the_precision_and_the_path(tiny_recipe, tmp_path, cli, caplog):
    cli("train", "--recipe", tiny_recipe, "--output_dir", tmp_path, "--use_cpu")
    first_line = caplog.messages[0]
    assert first_line.startswith("Training on cpu")
    assert first_line.endswith("in float32, with the fast path")


def test_cudnn_attention_is_off_for_training_and_decoding(tiny_recipe, tmp_path, speller):
    for start in (lambda: trainer_for(tiny_recipe, tmp_path), lambda: Recognizer(speller)):
        torch.backends.cuda.enable_cudnn_sdp(True)
        start()
        assert not torch.backends.cuda.cudnn_sdp_enabled()


def test_full_determinism_is_refused_on_a_gpu(tiny_recipe, tmp_path, monkeypatch):
    monkeypatch.setattr(arguments, "find_accelerator", Mock(return_value=torch.device("cuda")))
    with pytest.raises(InputError, match="no deterministic CTC gradient on a GPU"):
        arguments.make_arguments(load_recipe(tiny_recipe, [f"--output_dir={tmp_path}", "--full_determinism"]))


@pytest.mark.parametrize(("cores", "ranks", "workers"), [(2, 1, 1), (4, 8, 1), (32, 8, 3), (96, 1, 8)])
def test_loader_workers_follow_a_ranks_cores(monkeypatch, cores, ranks, workers):
    monkeypatch.setattr(arguments.joblib, "cpu_count", lambda: cores)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    assert arguments.count_loader_workers() == workers
