"""Write one set of clips as each kind of shard."""

import io
import json
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import soundfile

from tests.hub.server import Repo
from tests.making import sentence, spoken

LAYOUTS = ("parquet", "nemo", "parquet_without_lengths", "webdataset")
DIALECTS = ("Najdi", "Hijazi", "Gulf")


def make_clips(count, seed=0):
    rng = np.random.default_rng(seed)
    clips = []
    for number in range(count):
        text = sentence(rng, rng.integers(1, 4))
        samples = spoken(text, rng)
        clip = {"id": f"clip{number:03d}", "text": text, "dialect": DIALECTS[number % 3]}
        clips.append(clip | {"duration": len(samples) / 16_000, "audio": encoded(samples)})
    return clips


def encoded(samples):
    file = io.BytesIO()
    soundfile.write(file, samples, 16_000, format="WAV")
    return file.getvalue()


def write_shards(folder, layout, clips, shard_clips=8, split="train"):
    (folder / split).mkdir(parents=True, exist_ok=True)
    parts = [clips[first : first + shard_clips] for first in range(0, len(clips), shard_clips)]
    manifest = []
    for number, part in enumerate(parts):
        if layout.startswith("parquet"):
            rows = [clip | {"audio": {"bytes": clip["audio"], "path": f"{clip['id']}.wav"}} for clip in part]
            table = pa.Table.from_pylist(rows)
            table = table if layout == "parquet" else table.drop_columns("duration")
            pq.write_table(
                table, folder / split / f"{number:04d}.parquet", row_group_size=4, compression="none"
            )
            continue
        members = {}
        for clip in part:
            fields = {name: value for name, value in clip.items() if name != "audio"}
            members[f"{clip['id']}.wav"] = clip["audio"]
            if layout == "webdataset":
                members[f"{clip['id']}.json"] = json.dumps(fields).encode()
            manifest.append(fields | {"audio_filepath": f"{clip['id']}.wav", "shard_id": number})
        write_tar(folder / split / f"audio_{number}.tar", members)
    if layout == "nemo":
        (folder / split / "tarred_audio_manifest.json").write_text("\n".join(map(json.dumps, manifest)))
    return folder


def write_tar(file, members, mode="w"):
    with tarfile.open(file, mode) as tar:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            tar.addfile(info, io.BytesIO(content))


def publish(hub, folder, repo_id="them/clips"):
    files = {
        file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*") if file.is_file()
    }
    hub.repos["dataset", repo_id] = repo = Repo(private=False, files=files)
    return repo
