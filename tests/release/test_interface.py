"""The flags, recipe keys and exported names of the releases still work."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import yaml

import klaam_pipeline
from klaam_pipeline import BucketBatchSampler, InputError, Recognizer, build_dataset, interleave
from klaam_pipeline.cli.parser import make_parser
from klaam_pipeline.config.load import load_recipe
from klaam_pipeline.text import normalize, to_arabic, to_buckwalter
from tests.making import recording, spelling_corpus, spoken

HERE = Path(__file__).parent
FLAGS = json.loads((HERE / "v1/flags.json").read_bytes())
LATER_FLAGS = json.loads((HERE / "v2/flags.json").read_bytes())
KEYS = yaml.safe_load((HERE / "every_key.yaml").read_bytes())
CORPUS_LISTS = {name: KEYS.pop(name) for name in ("train", "eval")}
REQUIRED = {
    "prepare": "corpus --output_dir=out",
    "evaluate": "corpus --model=m --output_dir=out",
    "score": "--hypothesis=h --reference=r",
    "transcribe": "a.wav --model=m",
    "align": "a.wav a.txt --model=m",
    "lm": "corpus --output=lm.arpa",
    "tune": "corpus --model=m --lm=lm.arpa",
    "push": "folder me/name",
    "report": "folder",
}
SWITCHES = {"--strict", "--json", "--public", "--dry_run", "--fast_path", "--no_fast_path"}
VALUES = {"--protocol": "mgb3", "--normalization": "folded", "--script": "native", "--format": "srt"}

# These had no effect, and the changelog names them.
REMOVED = {"lm": {"--channel", "--audio_track", "--join_seconds", "--word_times"}, "tune": {"--label_column"}}


@pytest.mark.parametrize("command", sorted(FLAGS.keys() - {"train"}))
def test_flags_are_still_parsed(command):
    for flag in set(FLAGS[command]) - REMOVED.get(command, set()):
        words = [flag] if flag in SWITCHES else [flag, VALUES.get(flag, "2")]
        _, unknown = make_parser().parse_known_args([command, *REQUIRED.get(command, "").split(), *words])
        assert not unknown


@pytest.mark.parametrize("command", sorted(LATER_FLAGS))
def test_flags_of_the_second_release_are_still_listed(command, capsys):
    with pytest.raises(SystemExit):
        make_parser().parse_known_args([command, "--help_all" if command == "train" else "--help"])
    assert set(LATER_FLAGS[command]) - REMOVED.get(command, set()) <= set(
        re.findall(r"--\w+", capsys.readouterr().out)
    )


def test_the_stored_keys_are_all_that_train_had():
    assert {flag.removeprefix("--") for flag in FLAGS["train"]} == {"recipe", "dataset_name", *KEYS}


def test_recipe_keys_keep_their_meaning():
    recipe = load_recipe(HERE / "every_key.yaml")
    assert {key: getattr(recipe, key) for key in KEYS} == KEYS
    for name, (written,) in CORPUS_LISTS.items():
        (entry,) = getattr(recipe, name)
        assert {key: getattr(entry, key) for key in written} == written


def test_recipe_keys_are_still_flags():
    flags = ["--dataset_name", "corpus"]
    for key, value in KEYS.items():
        flags += [f"--{key}", *map(str, value if isinstance(value, list) else [value])]
    recipe = load_recipe(None, flags)
    assert {key: getattr(recipe, key) for key in KEYS} == KEYS


def test_names_from_klaams_scripts():
    flags = "--evaluation_strategy steps --no_freeze_feature_extractor --max_val_samples 7 --warmup_ratio 0.2"
    recipe = load_recipe(None, ["--dataset_name=corpus", *flags.split()])
    assert recipe.training_arguments["eval_strategy"] == "steps"
    assert recipe.training_arguments["warmup_steps"] == 0.2
    assert not recipe.freeze_feature_encoder
    assert recipe.max_eval_samples == 7


def test_exported_names():
    released = {"BucketBatchSampler", "InputError", "Recognizer", "build_dataset", "interleave"}
    assert released <= set(klaam_pipeline.__all__)
    assert issubclass(InputError, ValueError)
    assert normalize("كَتَبَ إلى", "folded") == "كتب الي"
    assert to_arabic(to_buckwalter("شمس")) == "شمس"


def test_a_program_that_builds_mixes_and_buckets(tmp_path):
    corpus = spelling_corpus(tmp_path / "tones", {"train": 6, "dev": 2}, seed=0)
    options = {"format": "jsonl", "script": "native", "channel": 1, "text_column": "text"}
    bounds = {"min_seconds": 0.1, "max_seconds": 10}
    clips = build_dataset(corpus, None, split="train", cache_dir=tmp_path, num_workers=1, **bounds, **options)
    assert clips.num_rows == {"train": 6}

    mixed = interleave([clips["train"]] * 2, [0.5, 0.5], mix_by="clips", temperature=None, seed=1, epoch=0)
    sampler = BucketBatchSampler(mixed["seconds"], 4, seed=1, world_size=1, group_by_length=True, max_clips=3)
    sampler.set_epoch(1)
    assert sorted(row for batch in sampler for row in batch) == list(range(12))


def test_a_program_that_transcribes_and_aligns(speller, tmp_path):
    samples = spoken("باب سلم", np.random.default_rng(0))
    file = recording(tmp_path / "a.wav", samples)
    recognizer = Recognizer(speller, device="cpu", batch_seconds=10, window_seconds=8, fast_path=False)

    transcript = recognizer.transcribe(audio=samples, sampling_rate=16_000)
    assert transcript.text == "باب سلم"
    assert transcript.seconds == pytest.approx(len(samples) / 16_000)
    first = transcript.words[0]
    assert first.text == "باب"
    assert 0 <= first.start < first.end
    assert first.confidence > 0.5

    assert [(path, result.text) for path, result in recognizer.transcribe_all([file])] == [(file, "باب سلم")]

    (utterance,) = recognizer.align(file, "باب سلم", max_seconds=10).utterances
    assert utterance.text == "باب سلم"
    assert utterance.start < utterance.end
    assert utterance.score > 0.5
