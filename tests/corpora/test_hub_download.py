"""An unreachable Hub is told from a dataset that is not there. The Hub is always a port on loopback."""

import socket
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import pytest
from huggingface_hub import HfApi, constants

from klaam_pipeline import InputError, build_dataset
from klaam_pipeline.corpora import hub_errors
from klaam_pipeline.errors import HubUnreachableError


@pytest.fixture
def error_from_port(monkeypatch, tmp_path):
    def build(port, *, offline=False):
        url = f"http://127.0.0.1:{port}"
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(hub_errors, "RETRY_SECONDS", (0,))
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        assert HfApi().endpoint == url
        with pytest.raises(InputError) as caught:
            build_dataset("them/clips", tmp_path / "out")
        return caught.value

    return build


@pytest.mark.parametrize("offline", [False, True])
def test_a_closed_port_is_an_unreachable_hub(error_from_port, offline):
    with socket.socket() as reserved:  # bound and not listening, so that nothing else can answer
        reserved.bind(("127.0.0.1", 0))
        error = error_from_port(reserved.getsockname()[1], offline=offline)
    assert isinstance(error, HubUnreachableError)
    assert str(error).startswith("them/clips: no such file or folder; check the path")
    assert "the Hub cannot be reached" in str(error)


@pytest.mark.parametrize(
    ("status", "code", "expected"),
    [(404, "RepoNotFound", InputError), (403, "GatedRepo", InputError), (503, "", HubUnreachableError)],
)
def test_a_missing_or_gated_dataset_is_not_an_unreachable_hub(error_from_port, status, code, expected):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.send_header("Content-Length", "0")
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        error = error_from_port(server.server_port)
        server.shutdown()
    assert type(error) is expected
    assert str(status) in str(error)


@pytest.mark.parametrize("offline", [False, True])
@pytest.mark.parametrize("path", ["corpora/talks", "data/train.csv"])
def test_a_mistyped_path_is_reported_as_missing(cli, loopback_hub, monkeypatch, tmp_path, path, offline):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
    code, _, logged = cli("plan", "--dataset_name", path)
    assert code
    assert f"{path}: no such file or folder" in logged
    assert "login" not in logged
    assert ("If it is a Hub id" in logged) == (path == "corpora/talks")
