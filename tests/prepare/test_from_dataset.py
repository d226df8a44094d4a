"""A `datasets.Dataset`, or its saved folder, serves as a corpus."""

import json
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pytest
from datasets import Audio, Dataset, DatasetDict

from klaam_pipeline import InputError, audio, build_dataset, interleave
from klaam_pipeline.config.load import load_recipe
from klaam_pipeline.data.load import load_data, load_for_scoring
from klaam_pipeline.prepare import from_dataset, prepared_folder
from klaam_pipeline.prepare.from_dataset import as_corpus_folder
from tests.making import read_rows, recording, run_process, tone, write, write_rows


def prepare_corpus(folder, spans, **settings):
    recording(folder / "episode.wav", np.random.default_rng(0).uniform(-0.1, 0.1, 16_000 * 130))
    rows = [
        {"audio": "episode.wav", "start": start, "end": end, "text": f"نعم {start}", "speaker": "sara"}
        for start, end in spans
    ]
    write_rows(folder / "dev.jsonl", rows)
    return build_dataset(folder, folder.with_suffix(".out"), num_workers=1, **settings)["dev"]


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    spans = [(number + 0.123456789, number + 0.9) for number in range(1, 7)]
    return prepare_corpus(tmp_path_factory.mktemp("clips") / "talks", spans)


@pytest.fixture
def build(tmp_path):
    def run(source, **settings):
        return build_dataset(
            source, tmp_path / "out", cache_dir=tmp_path / "cache", num_workers=1, **settings
        )

    return run


def rejections(tmp_path):
    """Return the reason for each rejected row, by its number."""
    return {row.line: row.reason for row in prepared_folder.read_rejections(tmp_path / "out")}


def saved(dataset, folder):
    dataset.save_to_disk(str(folder))
    return folder


def load(folder, tmp_path, *flags):
    """Return a folder's clips for training, and for evaluation."""
    flags = [f"--cache_dir={tmp_path}", "--preprocessing_num_workers=1", *flags]
    recipe = write(tmp_path / "r.yaml", f"train: [{{path: {folder}}}]\neval: []")
    loaded = load_recipe(recipe, flags)
    (train,), () = load_data(loaded)
    dev = load_for_scoring(loaded.train[0], loaded)
    return train, dev


def encoded(tmp_path, seconds, hertz=440, rate=16_000):
    return recording(tmp_path / "scratch.wav", tone(seconds, hertz, rate), rate).read_bytes()


def assert_tone(row, seconds, hertz=440):
    samples = audio.from_flac(row["audio"]["bytes"])
    assert np.allclose(samples[100:-100], tone(seconds, hertz)[100:-100], atol=5e-3)


@pytest.mark.parametrize("from_disk", [False, True])
def test_prepared_rows_keep_their_order_and_every_column(clips, build, tmp_path, from_disk):
    edited = clips.add_column("align_score", [0.1, 0.2, 0.3, 0.4, 0.5, 0.6])
    edited = edited.map(lambda row: {"references": [row["text"], "لا"]})
    edited = edited.filter(lambda row: row["start"] > 2).shuffle(seed=0).select([3, 0, 2])
    (rebuilt,) = build(saved(edited, tmp_path / "saved") if from_disk else edited).values()
    assert rebuilt[:] == edited[:]


def test_prepared_audio_keeps_its_bytes_and_replaced_audio_is_converted(clips, build, tmp_path):
    flac = recording(tmp_path / "a.flac", tone(1), compression_level=0).read_bytes()
    contents = [flac, encoded(tmp_path, 2, rate=8_000), b"junk"]
    edited = clips.select(range(3)).remove_columns("audio")
    edited = edited.add_column("audio", [{"bytes": content, "path": None} for content in contents])
    kept, converted = build(edited)["train"]
    assert flac != audio.to_flac(audio.from_flac(flac))
    assert kept["audio"]["bytes"] == flac
    assert converted["seconds"] == 2
    assert_tone(converted, 2)
    assert rejections(tmp_path) == {3: "corrupt_audio"}


def test_a_changed_text_wins_over_stale_references(clips, build, tmp_path):
    texts = ["لا", "", "Hb $ms Al|n", *clips["text"][3:]]
    edited = clips.map(lambda _, row: {"text": texts[row]}, with_indices=True)
    rebuilt = build(edited)["train"]
    assert rebuilt["text"][:] == [text for text in texts if text]
    assert rebuilt["references"][:] == [[text] for text in texts if text]
    assert rejections(tmp_path) == {2: "no_text"}


def test_prepared_rows_take_their_text_from_text_column(clips, build):
    edited = clips.add_column("corrected", ["لا"] * 6)
    rebuilt = build(edited, text_column="corrected")["train"]
    assert rebuilt["references"][:] == [["لا"]] * 6
    assert rebuilt["start"][:] == clips["start"][:]


def test_an_interleaved_dataset_keeps_its_repeats_and_corpora(clips, build, tmp_path):
    small = prepare_corpus(tmp_path / "small", [(10, 11), (12, 13)]).add_column("align_score", [0.5, 0.5])
    mix = interleave([clips, small], [0.5, 0.5])
    rebuilt = build(mix)["train"]
    assert rebuilt.remove_columns("id")[:] == mix.remove_columns("id")[:]
    assert [id.partition("#")[0] for id in rebuilt["id"]] == mix["id"][:]
    assert len(set(rebuilt["id"])) == 12


def test_clips_with_wider_bounds_are_kept_for_training_and_evaluation(tmp_path):
    wide = prepare_corpus(tmp_path / "wide", [(0, 0.1), (1, 3), (4, 126.5)], min_seconds=0, max_seconds=200)
    folder = as_corpus_folder(wide, tmp_path)
    train, dev = load(folder, tmp_path)
    assert train.seconds.tolist() == [0.1, 2, 122.5]
    assert dev.seconds.tolist() == [0.1, 2, 122.5]
    narrowed, _ = load(folder, tmp_path, "--max_seconds=10")
    assert narrowed.seconds.tolist() == [0.1, 2]


@pytest.mark.parametrize("decode", [False, True])
def test_an_audio_feature_with_bytes_or_paths(build, tmp_path, decode):
    cells = [
        {"bytes": encoded(tmp_path, 1, rate=44_100), "path": "inside.wav"},
        {"bytes": None, "path": str(recording(tmp_path / "outside.wav", tone(2)))},
        {"bytes": None, "path": str(tmp_path / "absent.wav")},
        None,
    ]
    dataset = Dataset.from_dict({"audio": cells, "sentence": list("أبجد"), "split": ["other"] * 4})
    rows = {row["text"]: row for row in build(dataset.cast_column("audio", Audio(decode=decode)))["train"]}
    assert rows["أ"]["id"] == "inside"
    assert_tone(rows["أ"], 1)
    assert_tone(rows["ب"], 2)
    assert rejections(tmp_path) == {3: "missing_audio", 4: "missing_audio"}


@pytest.mark.parametrize("form", ["strings", "feature", "saved feature"])
def test_paths_with_times_are_cut(build, tmp_path, form):
    file = recording(tmp_path / "long.wav", np.concatenate([tone(1, 300), tone(2, 900)]))
    dataset = Dataset.from_dict(
        {"audio": [str(file)] * 2, "text": ["أ", "ب"], "start": [0, 1], "end": [1, 3]}
    )
    if form != "strings":
        dataset = Dataset(dataset.data.set_column(0, "audio", pa.array([{"path": str(file)}] * 2)))
        dataset = dataset.cast_column("audio", Audio(decode=False))
    first, second = build(saved(dataset, tmp_path / "saved") if form == "saved feature" else dataset)["train"]
    assert_tone(first, 1, 300)
    assert_tone(second, 2, 900)


def test_embedded_clips_are_not_cut_by_their_times(build, tmp_path):
    cells = [{"bytes": encoded(tmp_path, 2, hertz), "path": "episode.wav"} for hertz in (300, 900)]
    dataset = Dataset.from_dict({"audio": cells, "text": ["أ", "ب"], "start": [0, 1], "end": [1, 2]})
    assert build(dataset)["train"]["seconds"][:] == [2, 2]


def test_relative_paths_start_at_the_working_directory_of_the_call(build, tmp_path, monkeypatch):
    recording(tmp_path / "project/wav/a.wav", tone(1))
    recording(tmp_path / "wav/a.wav", tone(5))  # lies above the cache
    monkeypatch.chdir(tmp_path / "project")
    folder = as_corpus_folder(Dataset.from_dict({"path": ["wav/a.wav"], "text": ["نعم"]}), tmp_path / "cache")
    monkeypatch.chdir(tmp_path)
    assert build(folder)["train"]["seconds"][:] == [1]


def test_arrays_with_sampling_rates_in_named_columns(build, tmp_path):
    cells = [
        {"array": tone(1, rate=8_000), "sampling_rate": 8_000},
        {"array": tone(1), "sampling_rate": None},
        {"array": np.full(16_000, np.nan, np.float32), "sampling_rate": 16_000},
        {"array": np.empty(0, np.float32), "sampling_rate": 16_000},
    ]
    dataset = Dataset.from_dict({"sound": cells, "line": list("أبجد"), "who": [7] * 4}).with_format("numpy")
    (row,) = build(dataset, audio_column="sound", text_column="line", speaker_column="who")["train"]
    assert_tone(row, 1)
    assert row["speaker"] == "7"
    assert rejections(tmp_path) == {2: "malformed_row", 3: "corrupt_audio", 4: "corrupt_audio"}


def test_stereo_arrays_of_integers(build, tmp_path):
    pcm = np.rint(tone(1) * 2**15).astype(int).tolist()
    cells = [{"array": array, "sampling_rate": 16_000} for array in ([pcm, pcm], [pcm, pcm[:-1]])]
    (row,) = build(Dataset.from_dict({"audio": cells, "text": ["أ", "ب"]}))["train"]
    assert_tone(row, 1)
    assert rejections(tmp_path) == {2: "corrupt_audio"}


def test_unnamed_audio_of_two_datasets_is_not_taken_for_a_leak(tmp_path, caplog):
    train, dev = (
        as_corpus_folder(
            Dataset.from_dict({"audio": [encoded(tmp_path, seconds)], "text": ["نعم"]}), tmp_path
        )
        for seconds in (1, 2)
    )
    recipe = write(tmp_path / "r.yaml", f"train: [{{path: {train}}}]\neval: [{{path: {dev}}}]")
    load_data(load_recipe(recipe, [f"--cache_dir={tmp_path}"]))
    assert "in both" not in caplog.text


@pytest.mark.parametrize("from_disk", [False, True])
def test_a_dataset_dict_keeps_its_splits(clips, build, tmp_path, caplog, from_disk):
    rows = {"train": [0, 1], "validation": [2], "test.clean": [3], "test.other": [4], "invalidated": [5]}
    splits = DatasetDict({name: clips.select(chosen) for name, chosen in rows.items()})
    rebuilt = build(saved(splits, tmp_path / "saved") if from_disk else splits)
    assert rebuilt.num_rows == {"train": 2, "dev": 1, "test": 2}
    assert "not train, dev or test: invalidated" in caplog.text


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        (Dataset.from_dict({"audio": ["a.wav"], "text": ["a"]}).to_iterable_dataset(), "without streaming"),
        (Dataset.from_dict({"audio": ["a.wav"], "line": ["a"]}), "the dataset: has no text column among"),
        (Dataset.from_dict({"text": ["a"]}), "the dataset: has no audio column among text"),
        (Dataset.from_dict({"audio": [[0.0]], "text": ["a"]}), "no column gives their rate"),
        (Dataset.from_dict({"audio": [], "text": []}), "has no rows"),
        (DatasetDict(train=Dataset.from_dict({}), other=Dataset.from_dict({"text": ["a"]})), "has no rows"),
        (DatasetDict(), "has no rows"),
        ([{"audio": "a.wav", "text": "a"}], "the corpus is a list"),
    ],
)
def test_an_unusable_dataset_is_refused_before_it_is_copied(build, tmp_path, dataset, message):
    with pytest.raises(InputError, match=message):
        build(dataset)
    assert not (tmp_path / "cache").exists()


def test_the_folder_is_named_by_the_values_alone(clips, tmp_path):
    rows = clips.select([4, 1, 2])
    folder = as_corpus_folder(rows, tmp_path)
    written = (folder / "data.arrow").stat().st_mtime_ns
    copies = [
        Dataset.from_dict(rows[:]),
        datasets.concatenate_datasets([clips.select([4]), clips.select(range(1, 3))]),
        rows.cast_column("audio", Audio(decode=True)),
    ]
    assert {as_corpus_folder(copy, tmp_path) for copy in copies} == {folder}
    assert (folder / "data.arrow").stat().st_mtime_ns == written

    columns = rows[:]
    same_length = columns["audio"][0]["bytes"][:-1] + b"?"
    changes = [
        {"audio": [{"bytes": same_length, "path": None}, *columns["audio"][1:]]},
        {"speaker": ["sar", "asara", "sara"]},
        {"speaker": ["sara", None, "sara"]},
        {"start": [0.0, *columns["start"][1:]]},
        {"references": [[], *columns["references"][1:]]},
    ]
    others = [rows.select([1, 0, 2]), *(Dataset.from_dict(columns | change) for change in changes)]
    assert len({folder, *(as_corpus_folder(other, tmp_path) for other in others)}) == 7


def test_another_process_gets_the_same_folder(tmp_path):
    columns = {"audio": ["/a.wav", None], "text": ["yes", "no"], "checked": [True, False]}
    script = f"""
from datasets import Dataset
from klaam_pipeline.prepare.from_dataset import as_corpus_folder
print(as_corpus_folder(Dataset.from_dict({columns}), {str(tmp_path)!r}))
"""
    result = run_process(sys.executable, "-c", script)
    assert Path(result.stdout.strip()) == as_corpus_folder(Dataset.from_dict(columns), tmp_path), (
        result.stderr
    )


def test_callers_at_once_write_the_folder_once(clips, tmp_path, monkeypatch):
    write_rows_to = from_dataset._write_rows
    files = []
    monkeypatch.setattr(
        from_dataset, "_write_rows", lambda file, rows: files.append(file) or write_rows_to(file, rows)
    )
    with ThreadPoolExecutor(4) as pool:
        folders = set(pool.map(as_corpus_folder, [clips] * 4, [tmp_path] * 4))
    assert len(folders) == 1
    assert len(files) == 1


def test_a_failed_write_leaves_no_folder(clips, tmp_path, monkeypatch):
    def fail(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(from_dataset, "write_json", fail)
    with pytest.raises(OSError, match="No space"):
        as_corpus_folder(clips, tmp_path)
    assert list((tmp_path / "klaam_pipeline").glob("[!.]*/")) == []


def test_the_audio_is_not_held_in_memory(clips, tmp_path, monkeypatch):
    monkeypatch.setattr(from_dataset, "_BATCH_BYTES", 2**18)
    repeated = clips.select([0, 3, 5] * 200)
    default_pool = pa.default_memory_pool()
    allocated = [default_pool.bytes_allocated()]
    join = from_dataset._joined
    monkeypatch.setattr(
        from_dataset, "_joined", lambda rows: allocated.append(default_pool.bytes_allocated()) or join(rows)
    )
    tracemalloc.start()
    folder = as_corpus_folder(repeated, tmp_path)
    _, python_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    arrow_bytes = max(allocated) - allocated[0]
    assert python_bytes + arrow_bytes < (folder / "data.arrow").stat().st_size / 4


def test_commands_detect_a_saved_dataset(clips, cli, tiny_model, tmp_path):
    folder = saved(clips.select(range(4)), tmp_path / "saved")
    datasets.load_from_disk(str(folder)).map(lambda _: {"text": "لا"})  # leaves a cache file in the folder
    cache = f"--cache_dir={tmp_path}"

    code, printed, _ = cli("prepare", folder, "--output_dir", tmp_path / "out", "--num_workers=1", "--strict")
    assert code == 0
    assert "(arrow)" in printed
    assert prepared_folder.load(tmp_path / "out")["train"][:] == clips[:4]

    _, printed, _ = cli(
        "plan",
        f"--dataset_name={folder}",
        f"--model={tiny_model}",
        cache,
        "--preprocessing_num_workers=1",
        "--normalization=default",  # spelt out, the times in these texts are too long for their clips
        "--json",
    )
    assert json.loads(printed)["corpora"][0]["clips"] == 4

    _, printed, _ = cli("lm", folder, "--output", tmp_path / "lm.arpa")
    assert "in 4 sentences" in printed

    assert cli("evaluate", folder, f"--model={tiny_model}", f"--output_dir={tmp_path}/scores", cache)[0] == 0
    assert [row["id"] for row in read_rows(tmp_path / "scores/hypotheses.jsonl")] == clips["id"][:4]

    flags = [
        f"--model_name_or_path={tiny_model}",
        f"--output_dir={tmp_path}/run",
        "--max_steps=1",
        "--use_cpu",
        "--normalization=default",
    ]
    assert cli("train", f"--dataset_name={folder}", cache, *flags)[0] == 0


def test_a_split_of_a_prepared_folder_is_a_saved_dataset(clips, build):
    assert build(Path(clips.cache_files[0]["filename"]).parent)["train"][:] == clips[:]


def test_a_damaged_shard_costs_only_its_rows(clips, build, tmp_path):
    clips.save_to_disk(str(tmp_path / "saved"), num_shards=2)
    shard = tmp_path / "saved/data-00001-of-00002.arrow"
    write(shard, shard.read_bytes()[:20_000])
    assert build(tmp_path / "saved")["train"]["id"][:] == clips["id"][:3]
    assert rejections(tmp_path) == {0: "malformed_row"}


def test_an_interrupted_save_is_refused(clips, build, tmp_path):
    folder = saved(DatasetDict(train=clips, test=clips), tmp_path / "saved")
    (folder / "test/state.json").unlink()
    with pytest.raises(InputError, match=r"state\.json: is missing or damaged; save the dataset again"):
        build(folder)
