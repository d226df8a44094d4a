"""A Hub that does not answer is told from one that refuses. Every address here is on loopback."""

import socket
from threading import Thread

import pytest
from huggingface_hub import HfApi, constants

from klaam_pipeline.errors import HubUnreachableError, InputError
from klaam_pipeline.hub.repository import Repository
from tests.hub.server import TOKEN, Hub


@pytest.fixture
def use_endpoint(monkeypatch):
    """Return a function that points the Hub's client at a URL."""

    def use(url):
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        assert HfApi().endpoint == url

    return use


@pytest.fixture
def hub(use_endpoint):
    with Hub() as server:
        Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        use_endpoint(server.url)
        yield server
        server.shutdown()


def open_repository(token=TOKEN):
    return Repository("me/clips", "dataset", public=False, token=token)


def test_hub_unreachable_on_a_closed_port(use_endpoint):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # reserved, but never listening
        use_endpoint(f"http://127.0.0.1:{closed.getsockname()[1]}")
        with pytest.raises(HubUnreachableError, match="me/clips: the Hugging Face Hub cannot be reached"):
            open_repository()


def test_hub_unreachable_in_offline_mode(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(HubUnreachableError, match="HF_HUB_OFFLINE"):
        open_repository()


def test_hub_unreachable_when_it_goes_down_during_a_push(hub, monkeypatch):
    monkeypatch.setattr("klaam_pipeline.corpora.hub_errors.RETRY_SECONDS", [0])
    repository = open_repository()
    hub.is_down = True
    with pytest.raises(HubUnreachableError, match="run the same push again"):
        repository.commit("Add a file", {"a.txt": b"a"})


def test_hub_refusing_a_token_is_not_unreachable(hub):
    with pytest.raises(InputError, match="your token") as raised:
        open_repository(token="hf_wrong")
    assert not isinstance(raised.value, HubUnreachableError)
