"""A miniature of each well-known Arabic dataset on the Hub, which must load both prepared and streamed."""

import io
import json
from collections import Counter
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st

from klaam_pipeline import HubUnreachableError, InputError, audio, build_dataset
from klaam_pipeline.config.load import load_recipe
from klaam_pipeline.corpora import hub_errors
from klaam_pipeline.corpora.configs import choose_config
from klaam_pipeline.data.load import load_data
from klaam_pipeline.hub import dataset_upload
from klaam_pipeline.prepare.max_hours import order_row_groups
from tests.data.streaming.shards import encoded, make_clips, publish, write_shards, write_tar
from tests.hub.server import Repo
from tests.making import pitch, spelling_corpus, tone, write, write_rows

CLIPS = {400: "نعم", 600: "لا", 800: "ربما"}  # each lasts a second


def parquet(rows, audio_features=(), **options):
    features = {name: {"_type": "Audio"} for name in audio_features}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})} if features else None
    file = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows, metadata=metadata), file, **options)
    return file.getvalue()


def cell(*pitches, seconds=1, path=None):
    return {"bytes": encoded(np.concatenate([tone(seconds, hertz) for hertz in pitches])), "path": path}


def rows_of(make):
    return [make(number, hertz, text) for number, (hertz, text) in enumerate(CLIPS.items())]


def one_shard(make, **options):
    return {"data/train-00000-of-00001.parquet": parquet(rows_of(make), **options)}


def card(**paths_by_config):
    configs = [
        {"config_name": name, "data_files": [{"split": split, "path": path} for split, path in paths.items()]}
        for name, paths in paths_by_config.items()
    ]
    return {"README.md": f"---\n{json.dumps({'configs': configs})}\n---\n".encode()}


def plain(column="text"):
    return parquet(rows_of(lambda n, hertz, text: {"audio": cell(hertz), column: text}))


def foreign(column="text"):
    return parquet([{"audio": cell(1000), column: "guten Tag"}])


def common_voice_tars(tmp_path):
    files = {"clips.py": b"raise SystemExit"}
    for language, clips in {"ar": CLIPS, "de": {1000: "guten Tag"}}.items():
        lines = "".join(f"s{hertz}\t{language}_{hertz}.mp3\t{text}\n" for hertz, text in clips.items())
        for split in ("train", "validated"):
            files[f"transcript/{language}/{split}.tsv"] = f"client_id\tpath\tsentence\n{lines}".encode()
        for number, hertz in enumerate(clips):
            write_tar(
                tmp_path / "a.tar",
                {f"{language}_train_{number}/{language}_{hertz}.mp3": cell(hertz)["bytes"]},
            )
            files[f"audio/{language}/train/{language}_train_{number}.tar"] = (tmp_path / "a.tar").read_bytes()
    return files


SEGMENTS = rows_of(lambda n, hertz, text: {"start": 2 * n + 0.5, "end": 2 * n + 1.5, "transcript": text})
# The files of each dataset, and the options that it needs.
DATASETS = {
    "MASC-Arabic": lambda _: (
        one_shard(
            lambda n, hertz, text: {
                "video_id": "v",
                "start": 9.0 * n,
                "end": 9.0 * n + 1,
                "duration": 1.0,
                "text": text,
                "audio": cell(hertz),
            }
        ),
        {},
    ),
    "SADA22": lambda _: (
        one_shard(lambda n, hertz, text: {"audio": cell(hertz), "text": text, "speaker_dialect": "Najdi"}),
        {},
    ),
    "sada2022": lambda _: (
        one_shard(
            lambda n, hertz, text: {
                "audio": cell(*CLIPS, seconds=2),
                "start": 2 * n + 0.5,
                "end": 2 * n + 1.5,
                "text": text,
            }
        ),
        {},
    ),
    "fleurs": lambda _: (
        card(ar_eg={"train": "parquet-data/ar_eg/train-*"}, de_de={"train": "parquet-data/de_de/train-*"})
        | {
            "parquet-data/ar_eg/train-0.parquet": parquet(
                rows_of(
                    lambda n, hertz, text: {
                        "id": 7,
                        "num_samples": 16_000,
                        "path": f"/a/{n}.wav",
                        "audio": cell(hertz, path=f"{n}.wav"),
                        "transcription": text,
                    }
                )
            ),
            "parquet-data/de_de/train-0.parquet": foreign("transcription"),
        },
        {"config": "ar_eg"},
    ),
    "ClArTTS": lambda _: (
        one_shard(
            lambda n, hertz, text: {
                "text": text,
                "file": f"{n}.wav",
                "audio": tone(1, hertz, 40_100).tolist(),
                "sampling_rate": 40_100,
                "duration": 1.0,
            }
        ),
        {},
    ),
    "arrays": lambda _: (
        one_shard(
            lambda n, hertz, text: {
                "audio": {"path": None, "array": tone(1, hertz, 8_000).tolist(), "sampling_rate": 8_000},
                "sentence": text,
            }
        ),
        {},
    ),
    "ArVoice": lambda _: (
        one_shard(
            lambda n, hertz, text: {
                "original_wav": cell(hertz),
                "normalized_wav": cell(1000),
                "transcription": text,
            },
            audio_features=["original_wav", "normalized_wav"],
        ),
        {},
    ),
    "Emilia": lambda _: (
        one_shard(
            lambda n, hertz, text: {
                "json": {"text": text, "duration": 1.0},
                "mp3": cell(hertz),
                "__key__": f"k{n}",
            }
        ),
        {},
    ),
    "linto": lambda _: (
        {
            "data/train-0.parquet": parquet(
                [
                    {
                        "audio_id": "show",
                        "audio": cell(*CLIPS, seconds=2),
                        "segments": SEGMENTS,
                        "transcript": "كل",
                    }
                ]
            )
        },
        {},
    ),
    "linto-as-lists": lambda _: (
        {
            "data/train-0.parquet": parquet(
                [{"audio": cell(*CLIPS, seconds=2), "segments": pa.Table.from_pylist(SEGMENTS).to_pydict()}]
            )
        },
        {},
    ),
    "omnilingual": lambda _: (
        card(default={"train": "data/*/train-*"}, arz_Arab={"train": "data/arz_Arab/train-*"})
        | {
            "data/arz_Arab/train-0.parquet": plain("raw_text"),
            "data/deu_Latn/train-0.parquet": foreign("raw_text"),
        },
        {},
    ),
    "DODa": lambda _: (
        one_shard(
            lambda n, hertz, text: {
                "audio": cell(hertz),
                "darija_Arab_old": "كل",
                "darija_Arab_new": text,
                "english": "yes",
            }
        ),
        {"text_column": "darija_Arab_new"},
    ),
    "common_voice": lambda _: (
        card(ar={split: f"ar/{split}-*" for split in ("train", "validated", "other")})
        | {
            "ar/train-0.parquet": plain("sentence"),
            "ar/validated-0.parquet": foreign(),
            "ar/other-0.parquet": foreign(),
        },
        {"config": "ar"},
    ),
    "common_voice_tars": lambda folder: (common_voice_tars(folder), {"config": "ar"}),
    "converted": lambda _: (
        {
            "ar/partial-train/0000.parquet": plain(),
            "ar/other/0000.parquet": foreign(),
            "de/train/0000.parquet": foreign(),
        },
        {"config": "ar"},
    ),
    "folders-without-a-card": lambda _: (
        {"egy/train.parquet": plain(), "glf/train.parquet": foreign()},
        {"config": "egy"},
    ),
}


def put(hub, files):
    hub.repos["dataset", "them/clips"] = Repo(private=False, files=files)


def prepared(source="them/clips", **options):
    return build_dataset(source, cache_dir="cache", num_workers=1, **options)["train"]


def streamed(source="them/clips", **options):
    flags = [
        f"--{'dataset_config_name' if name == 'config' else name}={value}" for name, value in options.items()
    ]
    (corpus,), _ = load_data(
        load_recipe(None, [f"--dataset_name={source}", "--streaming", "--cache_dir=cache", *flags])
    )
    return corpus


def heard(corpus):
    """Return the pitch, the target and the seconds of each streamed clip."""
    rows = np.arange(len(corpus.seconds))
    examples = corpus.reader().read(rows, np.full(len(rows), -1), [None] * len(rows))
    return sorted((pitch(clip.samples), clip.target, len(clip.samples) / 16_000) for clip in examples)


@pytest.mark.parametrize("name", DATASETS)
def test_a_published_dataset_loads_prepared_and_streamed(name, loopback_hub, tmp_path):
    files, options = DATASETS[name](tmp_path)
    put(loopback_hub, files)
    expected = [(hertz, text, 1.0) for hertz, text in CLIPS.items()]
    assert heard(streamed(**options)) == expected
    clips = prepared(**options)
    assert (
        sorted((pitch(audio.from_flac(row["audio"]["bytes"])), row["text"], row["seconds"]) for row in clips)
        == expected
    )


@pytest.mark.parametrize("name", ["sada2022", "MASC-Arabic", "ClArTTS", "ArVoice", "Emilia", "linto"])
def test_a_dataset_in_memory_loads_as_its_parquet_does(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (content,) = DATASETS[name](tmp_path)[0].values()
    clips = prepared(Dataset(pq.read_table(io.BytesIO(content)).replace_schema_metadata()))
    assert [(pitch(audio.from_flac(row["audio"]["bytes"])), row["text"]) for row in clips] == list(
        CLIPS.items()
    )


def test_shards_without_lengths_train_with_no_flag_and_tags_are_not_learnt(
    loopback_hub, tiny_model, cli, tmp_path
):
    put(
        loopback_hub,
        one_shard(lambda n, hertz, text: {"audio": cell(hertz), "raw_text": f"{text} <hesitation>"}),
    )
    flags = ["--dataset_name=them/clips", "--streaming", "--cache_dir=cache", f"--model={tiny_model}"]
    assert json.loads(cli("plan", "--json", *flags)[1])["corpora"][0]["clips"] == 3
    assert (
        cli(
            "train", *flags, "--num_train_epochs=1", "--init_head=random", "--output_dir=run", "--no_build_lm"
        )[0]
        == 0
    )
    assert "h" not in json.loads((tmp_path / "run/vocab.json").read_bytes())


def test_a_repeated_recording_without_a_name_stays_in_one_split(tmp_path):
    rows = [
        {"audio": cell(hertz, hertz + 50, hertz + 100), "start": start, "end": start + 1, "text": "نعم"}
        for start in range(3)
        for hertz in (300, 500, 700, 900)
    ]
    (tmp_path / "talks").mkdir()
    (tmp_path / "talks" / "train.parquet").write_bytes(parquet(rows, row_group_size=5))
    splits = build_dataset(tmp_path / "talks", tmp_path / "clips", dev_share=0.25, num_workers=1)
    assert {split: sorted(Counter(clips["recording"][:]).values()) for split, clips in splits.items()} == {
        "train": [3, 3, 3],
        "dev": [3],
    }


def test_rows_that_last_a_minute_are_kept(loopback_hub):
    put(
        loopback_hub,
        one_shard(
            lambda n, hertz, text: {"audio": cell(hertz, seconds=60), "duration": 60.0, "raw_text": text}
        ),
    )
    assert prepared()["seconds"][:] == [60] * 3
    assert streamed().bounds.max_seconds == 61


@pytest.mark.parametrize("column", ["dialect", "label"])
def test_a_dataset_of_labels_alone(column, loopback_hub, cli):
    put(
        loopback_hub, one_shard(lambda n, hertz, text: {"id": f"c{n}", "audio": cell(hertz), column: f"D{n}"})
    )
    assert "--text_column" in cli("plan", "--dataset_name=them/clips", "--cache_dir=cache")[2]
    assert loopback_hub.bytes_sent <= 2**16
    assert prepared()[column][:] == ["D0", "D1", "D2"]
    if column == "label":
        with pytest.raises(InputError, match="--label_column"):
            streamed(task="classification")
    assert list(streamed(task="classification", label_column=column).targets) == ["D0", "D1", "D2"]


def test_columns_are_checked_in_one_footer_before_the_download(loopback_hub):
    rows = [{"audio": cell(400, seconds=9), "darija": "نعم", "dialect": "MOR"}]
    put(
        loopback_hub,
        {f"data/train-{number}.parquet": parquet(rows, compression="none") for number in range(9)},
    )
    with pytest.raises(InputError, match="--text_column"):
        prepared()
    assert loopback_hub.bytes_sent < 2 * 2**16


def test_converted_parquet_names_a_partial_split_and_never_mixes_configs(loopback_hub, tmp_path, caplog):
    put(loopback_hub, DATASETS["converted"](tmp_path)[0])
    for load in (prepared, streamed):
        caplog.clear()
        load()
        assert "only the first 5 GB of partial-train" in caplog.text
    with pytest.raises(InputError, match="has no config fr, but ar, de"):
        prepared(config="fr")
    put(loopback_hub, {f"{name}/train/0000.parquet": plain() for name in ("all", "clean")})
    with pytest.raises(InputError, match="several corpora: all, clean; name one with --config"):
        prepared()
    put(
        loopback_hub,
        {f"data/{name}/train-0.parquet": plain() for name in ("deu_Latn", "arz_Arab", "ary_Arab")},
    )
    with pytest.raises(InputError, match="ary_Arab, arz_Arab, deu_Latn; name one"):
        prepared()


@pytest.mark.parametrize("has_lengths", [True, False])
def test_max_hours_samples_row_groups_of_all_sorted_shards(has_lengths, loopback_hub, tmp_path):
    for shard in range(8):
        length = {"duration": 2.0} if has_lengths else {}
        rows = [
            {"audio": cell(300 + 100 * shard + n, seconds=2), "dialect": f"D{shard}", **length}
            for n in range(24)
        ]
        write(
            tmp_path / f"shards/data/train-{shard}.parquet",
            parquet(rows, row_group_size=2, compression="none"),
        )
    total = sum(map(len, publish(loopback_hub, tmp_path / "shards").files.values()))
    hours = 96 / 3600
    sample = prepared(max_hours=hours)
    assert Counter(sample["dialect"][:]) == {f"D{shard}": 6 for shard in range(8)}
    assert loopback_hub.bytes_sent < 0.33 * total
    assert sorted(prepared(tmp_path / "shards", max_hours=hours)["id"][:]) == sorted(sample["id"][:])
    stream = streamed(max_hours=hours, task="classification")
    assert sorted(stream.column("id")) == sorted(sample["id"][:])


@given(st.lists(st.integers(0, 30), min_size=1, max_size=12))
def test_every_row_group_comes_once_and_each_shard_keeps_its_share(counts):
    groups = {f"shard{number}": count for number, count in enumerate(counts)}
    order = list(order_row_groups({name: 1000 * count for name, count in groups.items()}, groups.get))
    assert sorted(order) == sorted((name, group) for name, count in groups.items() for group in range(count))
    half = Counter(name for name, _ in islice(order, len(order) // 2))
    assert all(abs(half[name] - count / 2) <= 2 + count / 8 for name, count in groups.items())


def test_a_pushed_dataset_starts_in_requests_that_do_not_follow_its_row_groups(
    loopback_hub, cli, monkeypatch, tmp_path
):
    build_dataset(
        spelling_corpus(tmp_path / "tones", {"train": 200}, seed=0), tmp_path / "clips", num_workers=1
    )
    requests = []
    for clips_in_group in (100, 5):
        monkeypatch.setattr(dataset_upload, "ROW_GROUP_CLIPS", clips_in_group)
        assert cli("push", tmp_path / "clips", f"me/clips{clips_in_group}")[0] == 0
        loopback_hub.downloads.clear()
        assert len(streamed(f"me/clips{clips_in_group}").seconds) == 200
        requests.append(sum(name.endswith(".parquet") for name in loopback_hub.downloads))
    assert max(requests) <= 2


@pytest.mark.parametrize("limited", ["/api/datasets/", ".parquet"])
def test_a_rate_limit_is_waited_out_as_its_header_says(limited, loopback_hub):
    put(loopback_hub, {"data/train-0.parquet": plain()})
    limit = (429, {"RateLimit": '"api";r=0;t=280', "RateLimit-Policy": '"fixed window";"api";q=500;w=300'})
    loopback_hub.fault = lambda _, path: limit if limited in path and sum(loopback_hub.waits) < 280 else None
    assert len(streamed().seconds) == 3
    assert loopback_hub.waits == [281]


def test_before_training_an_outage_is_given_up_within_a_minute(loopback_hub, tmp_path):
    publish(loopback_hub, write_shards(tmp_path / "shards", "parquet", make_clips(8)))
    loopback_hub.fault = lambda _, path: (503, {}) if "/resolve/" in path and "parquet" in path else None
    with pytest.raises(HubUnreachableError):
        streamed()
    assert 0 < sum(loopback_hub.waits) < 60


def test_training_rides_out_ten_minutes_unless_it_is_stopped(loopback_hub, tmp_path):
    publish(loopback_hub, write_shards(tmp_path / "shards", "parquet", make_clips(8)))
    corpus = streamed()
    shard = corpus.shards.store.blocks[0].shard
    loopback_hub.fault = lambda *_: "drop" if sum(loopback_hub.waits) < 600 else None
    with hub_errors.riding_out_outages():
        assert len(heard(corpus)) == 8
        loopback_hub.waits.clear()
        loopback_hub.fault = lambda *_: hub_errors.stop_waiting() or (503, {})
        with pytest.raises(HubUnreachableError):
            shard.read(0, 4)
    assert not loopback_hub.waits


def nemo(folder, suffix=".wav"):
    rows = rows_of(
        lambda n, hertz, text: {
            "audio_filepath": f"_data_c{n}.wav",
            "duration": 1.0,
            "text": text,
            "shard_id": n,
        }
    )
    for number, hertz in enumerate(CLIPS):
        write_rows(folder / f"sharded_manifests/manifest_{number}.json", [rows[number]])
        write_tar(folder / f"audio_{number}.tar", {f"_data_c{number}{suffix}": cell(hertz)["bytes"]})
    return write_rows(folder / "tarred_audio_manifest.json", rows)


def test_nemos_concatenated_manifests_and_forced_codec(loopback_hub, tmp_path):
    manifest = nemo(tmp_path / "nemo", ".flac")
    write(manifest.with_stem("tarred_audio_manifest_version_1"), manifest.read_bytes())
    write(manifest, "".join(manifest.read_text().splitlines(keepends=True)[:2]))
    publish(loopback_hub, manifest.parent)
    for source in (manifest.parent, "them/clips"):
        assert heard(streamed(source)) == [(hertz, text, 1.0) for hertz, text in CLIPS.items()]
        assert len(prepared(source)) == 3


@pytest.mark.parametrize(
    "pattern", ["audio__OP_0..1_CL_.tar", "audio_{0..1}.tar", "sharded_manifests/manifest__OP_0..1_CL_.json"]
)
def test_a_range_in_a_path_names_shards(pattern, loopback_hub, tmp_path):
    folder = nemo(tmp_path / "nemo").parent
    assert sorted(prepared(folder / pattern)["text"][:]) == sorted(["نعم", "لا"])
    assert [hertz for hertz, *_ in heard(streamed(folder / pattern))] == [400, 600]
    with pytest.raises(InputError, match=r"_3\.\w+: file not found"):
        prepared(folder / pattern.replace("..1", "..3"))


@pytest.mark.parametrize("folders", ["ara eng fra", "arz eng", "Arabic French German"])
def test_only_the_arabic_folder_is_read_and_the_others_are_named(folders, caplog):
    arabic, *others = folders.split()
    assert choose_config(folders.split(), None, "corpus") == arabic
    assert ", ".join(others) in caplog.text
