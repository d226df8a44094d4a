"""Point this process's Hub client at the loopback server."""

from contextlib import contextmanager
from threading import Thread
from types import SimpleNamespace

import datasets
from huggingface_hub import HfApi, HfFileSystem, constants, hf_hub_url
from huggingface_hub.utils import _http

from klaam_pipeline.corpora import hub_errors
from tests.hub.server import TOKEN, Hub


@contextmanager
def serving_this_process(monkeypatch, folder):
    with Hub() as hub:
        Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        settings = {
            "ENDPOINT": hub.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(folder / "home/hub"),
            "HF_ASSETS_CACHE": str(folder / "home/assets"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_XET": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(datasets.config, "HF_ENDPOINT", hub.url)
        monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", folder / "home/datasets")
        monkeypatch.setattr(datasets.config, "USE_PARQUET_EXPORT", False)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        monkeypatch.chdir(folder)
        hub.waits = []
        monkeypatch.setattr(hub_errors, "time", SimpleNamespace(sleep=hub.waits.append))
        monkeypatch.setattr(_http, "time", SimpleNamespace(**vars(_http.time) | {"sleep": hub.waits.append}))
        HfFileSystem.clear_instance_cache()
        assert HfApi().endpoint == hub.url
        assert hf_hub_url("a/b", "c").startswith(hub.url)
        yield hub
        hub.shutdown()
