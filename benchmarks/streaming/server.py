"""A distant Hub in a process of its own, and a corpus that it serves many times over."""

import ctypes
import multiprocessing
import os
import socket
import time
from collections.abc import Mapping
from functools import cache
from multiprocessing.synchronize import Event
from pathlib import Path
from types import TracebackType
from typing import Self

from benchmarks.common import corpora
from klaam_pipeline.hub.dataset_upload import UploadShard
from klaam_pipeline.sampling.bucketing import Lengths

LATENCY_SECONDS = 0.05
SHARD_CLIPS = 4_000  # about 500 MB, as `push` writes them

Datasets = Mapping[str, Mapping[str, Path]]  # by id, the file that stands behind each name


class Server:
    """Every process that starts after this one is made takes it for the Hub."""

    def __init__(self, datasets: Datasets, home: Path) -> None:
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._port = free.getsockname()[1]
        self.url = f"http://127.0.0.1:{self._port}"
        self._datasets = datasets
        self._context = multiprocessing.get_context("spawn")
        self.bytes_sent = self._context.RawValue(ctypes.c_int64)
        os.environ |= {
            "HF_ENDPOINT": self.url,
            "HF_HOME": str(home),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }

    def start(self) -> None:
        arguments = (self._datasets, self._port, self.bytes_sent, ready := self._context.Event())
        self._process = self._context.Process(target=_serve, args=arguments, daemon=True)
        self._process.start()
        if not ready.wait(120):
            raise TimeoutError("the server did not start")

    def kill(self) -> None:
        self._process.kill()
        self._process.join()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self.kill()


def write_shard(folder: Path, lengths: Lengths, copies: int = 1) -> Path:
    """Write noise as a shard of `push`. The folder `once` has the same clips, and `prepared` their copies."""
    from klaam_pipeline.hub.dataset_upload import DatasetUpload
    from klaam_pipeline.prepare import prepared_folder

    corpora.write_prepared(folder, lengths, copies)
    clips = prepared_folder.load(folder / "once")["train"]
    whole = UploadShard(name="", split="train", clips=clips, estimated_bytes=0)
    DatasetUpload(folder / "once", None).write_shard(whole, folder / "shard.parquet")
    return folder / "shard.parquet"


def repeat_shard(shard: Path, copies: int) -> dict[str, Path]:
    return {f"data/train-{number:05d}.parquet": shard for number in range(copies)}


def _serve(datasets: Datasets, port: int, bytes_sent: ctypes.c_int64, ready: Event) -> None:
    from tests.hub.server import Hub, Repo

    read = cache(Path.read_bytes)
    hub = Hub(port)
    hub.handle_error = lambda *_: None  # clients are killed
    hub.fault = lambda *_: time.sleep(LATENCY_SECONDS)
    for repo_id, files in datasets.items():
        repo = Repo(private=False, files={name: read(file) for name, file in files.items()})
        hub.repos["dataset", repo_id] = repo.at(None)  # which hashes the files
    hub.service_actions = lambda: setattr(bytes_sent, "value", hub.bytes_sent)
    ready.set()
    hub.serve_forever()
