"""Finding a model, on disk or on a Hub that runs on loopback."""

import json
import shutil
import socket
from pathlib import Path
from threading import Thread
from types import SimpleNamespace

import pytest
import torch
from huggingface_hub import constants
from huggingface_hub.utils import _http

from klaam_pipeline.config.recipe import Recipe
from klaam_pipeline.errors import HubUnreachableError, InputError
from klaam_pipeline.modeling import pretrained
from klaam_pipeline.modeling.ctc.model import load_checkpoint
from klaam_pipeline.modeling.model_facts import describe_model
from klaam_pipeline.storage.records import NewerFormatError
from tests.hub.server import Hub, Repo
from tests.making import write


def point_client_at(url, monkeypatch):
    """Do what HF_ENDPOINT does, which is read only on import."""
    monkeypatch.setattr(constants, "ENDPOINT", url)
    template = url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", url)
    monkeypatch.setattr("transformers.utils.hub._hf_api", None, raising=False)  # it keeps its first address


@pytest.fixture(autouse=True)
def closed_port(tmp_path, monkeypatch):
    """Start in an empty home folder, with an empty cache and a Hub address at which nothing listens."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{reserved.getsockname()[1]}"
        point_client_at(url, monkeypatch)
        yield url


@pytest.fixture(autouse=True)
def retry_waits(monkeypatch):
    """The waits between the Hub client's retries, which are recorded and skipped."""
    waits = []
    monkeypatch.setattr(_http, "time", SimpleNamespace(**vars(_http.time) | {"sleep": waits.append}))
    return waits


@pytest.fixture
def hub(closed_port, tiny_model, monkeypatch):
    """A Hub that holds the model owner/tiny."""
    with Hub() as server:
        files = {file.name: file.read_bytes() for file in tiny_model.iterdir()}
        server.repos["model", "owner/tiny"] = Repo(private=False, files=files)
        Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        point_client_at(server.url, monkeypatch)
        yield server
        server.shutdown()


def load(name):
    model, _ = pretrained.load_model(name, pretrained.load_config(name))
    return model


def edit_config(folder, **changes):
    file = Path(folder, "config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize("name", ["./x", "../x/y", "/no/such/model", "~/x", "~nobody-here/x", "a/b/c", "a/"])
def test_missing_model_path_does_not_mention_the_hub(name, caplog):
    with pytest.raises(InputError) as raised:
        load(name)
    assert str(raised.value) == f"{name}: folder not found; check the path"
    assert "Hub" not in caplog.text


def test_mistyped_model_path_is_named_without_retrying_the_network(caplog, retry_waits):
    write(Path("runs/egyptian/config.json"), "{}")
    with pytest.raises(InputError, match=r"folder not found.*did you mean runs/egyptian\?") as raised:
        load("runs/egyptain")
    assert not isinstance(raised.value, HubUnreachableError)
    assert "runs/egyptain: folder not found" in caplog.text
    assert not retry_waits


def test_model_path_may_start_at_the_home_folder(tiny_model, tmp_path):
    shutil.copytree(tiny_model, tmp_path / "tiny")
    assert load("~/tiny").config.hidden_size == 32
    assert pretrained.load_tokenizer("~/tiny") is not None


def test_model_folder_without_a_config():
    with pytest.raises(InputError, match=r"cannot be loaded, because the folder has no config\.json; give"):
        load(".")
    write(Path("checkpoint-5/config.json"), "{}")
    with pytest.raises(InputError, match="one of its checkpoint-N folders"):
        load(".")


def test_model_file_in_place_of_its_folder(tiny_model):
    with pytest.raises(InputError, match="is a file; give the folder"):
        load(str(tiny_model / "model.safetensors"))


def test_hub_id_loads_beside_a_folder_named_as_its_owner(hub, closed_port, monkeypatch):
    Path("owner").mkdir()
    assert load("owner/tiny").config.hidden_size == 32
    point_client_at(closed_port, monkeypatch)
    assert load("owner/tiny").config.hidden_size == 32


def test_unknown_hub_id_may_be_a_path_or_a_private_model(hub):
    with pytest.raises(InputError, match=r"folder not found, and no Hub model.*hf auth login") as raised:
        load("owner/other")
    assert not isinstance(raised.value, HubUnreachableError)


def test_unreachable_hub_has_its_own_error(closed_port):
    with pytest.raises(HubUnreachableError, match=f"folder not found, .*{closed_port}: cannot be reached"):
        load("owner/tiny")


def test_unreachable_hub_with_only_the_config_cached(hub, closed_port, monkeypatch):
    pretrained.load_config("owner/tiny")
    point_client_at(closed_port, monkeypatch)
    with pytest.raises(HubUnreachableError):
        load("owner/tiny")


def test_offline_mode_is_named_when_the_model_is_not_cached(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(HubUnreachableError, match="HF_HUB_OFFLINE is set"):
        load("owner/tiny")


def test_model_of_a_newer_format_version_is_refused(tiny_model):
    shutil.copytree(tiny_model, "model")
    edit_config("model", klaam_pipeline={"format_version": pretrained.MODEL_FORMAT_VERSION})
    load("model")
    edit_config("model", klaam_pipeline={"format_version": 99})
    with pytest.raises(NewerFormatError, match=r"model/config\.json: has format version 99; upgrade"):
        load("model")


def test_model_config_with_a_value_of_the_wrong_type(tiny_model):
    shutil.copytree(tiny_model, "model")
    edit_config("model", hidden_size="wide")
    with pytest.raises(InputError, match=r"cannot be loaded.*hidden_size"):
        load("model")


@pytest.mark.parametrize("fault", [(503, {}), (500, {}), (429, {}), (403, {}), "drop"])
@pytest.mark.parametrize("file", ["vocab.json", "tokenizer_config.json"])
def test_a_passing_hub_error_does_not_lose_a_trained_head(hub, fault, file):
    recipe = Recipe(model_name_or_path="owner/tiny")
    hub.fault = lambda _, path: fault if path.endswith(file) else None
    with pytest.raises(HubUnreachableError, match=f"{file} is not cached, and cannot be downloaded"):
        load_checkpoint(recipe)
    hub.fault = lambda _, path: None
    assert "A" in load_checkpoint(recipe).head_rows


def test_a_mirrors_plain_404_is_a_missing_file(hub):
    files = hub.repos["model", "owner/tiny"].files
    hub.fault = lambda _, path: (404, {}) if "/resolve/" in path and Path(path).name not in files else None
    assert "A" in load_checkpoint(Recipe(model_name_or_path="owner/tiny")).head_rows
    assert describe_model("owner/tiny").head == "other script"
    del files["vocab.json"]
    hub.repos["model", "owner/headless"] = Repo(private=False, files=files)
    assert describe_model("owner/headless").head == "none"


def test_a_damaged_vocabulary_does_not_lose_a_trained_head(tiny_model):
    shutil.copytree(tiny_model, "model")
    write(Path("model/vocab.json"), '{"<pad>": 0, "A"')
    with pytest.raises(InputError, match="tokenizer"):
        load_checkpoint(Recipe(model_name_or_path="model"))


def test_a_model_without_safetensors_is_downloaded_once(hub, tiny_model, monkeypatch):
    files = hub.repos["model", "owner/tiny"].files
    torch.save(load(str(tiny_model)).state_dict(), "weights.bin")
    files["pytorch_model.bin"] = Path("weights.bin").read_bytes()
    del files["model.safetensors"]
    started = []
    start = Thread.start
    monkeypatch.setattr(Thread, "start", lambda thread: (started.append(thread.name), start(thread)))
    assert load("owner/tiny").config.hidden_size == 32
    assert not [name for name in started if "conversion" in name]
