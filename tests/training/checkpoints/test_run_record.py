"""What klaam_run.json stores, and which differences from it count as changes."""

import json
from dataclasses import fields, replace

import pytest
from transformers import TrainingArguments

from klaam_pipeline import InputError
from klaam_pipeline.config.load import load_recipe
from klaam_pipeline.config.recipe import Recipe
from klaam_pipeline.data.load import load_data
from klaam_pipeline.training.arguments import make_arguments
from klaam_pipeline.training.checkpoints.changes import IGNORED_ON_RESUME, MUST_MATCH, Changes, find_changes
from klaam_pipeline.training.checkpoints.run_record import RunRecord, collect_settings
from klaam_pipeline.training.loader.augmentation import Augmentation
from tests.making import ROOT
from tests.training.running import every_augmentation, stored, trainer_for

NO_CHANGES = Changes(forbidden=[], adjustable=[])
RELEASED_CHECKPOINT = ROOT / "tests/release/v1/interrupted/checkpoint-396"


@pytest.fixture(scope="module")
def start_run(tiny_recipe):
    """Return a function that gives the recipe and the record of a run with these flags, without a model."""
    train, evaluation = load_data(load_recipe(tiny_recipe))

    def start(*flags):
        recipe = load_recipe(tiny_recipe, ["--output_dir=unused", "--use_cpu", *flags])
        settings = collect_settings(
            recipe,
            make_arguments(recipe),
            train=train,
            lora_base=None,
            evaluation=evaluation,
            vocabulary={"a": 0},
            augmentation=Augmentation.of(recipe),
            commits={},
        )
        return recipe, RunRecord(settings=settings, batch_seconds=4.0)

    return start


@pytest.fixture
def changes_since(start_run):
    def compare(earlier, *flags):
        recipe, current = start_run(*flags)
        return find_changes(earlier, current.settings, recipe)

    return compare


def with_values(record, values):
    return replace(record, settings=replace(record.settings, values=values))


def test_the_record_holds_every_setting_under_its_key_and_no_token(tiny_recipe, tmp_path):
    trainer_for(tiny_recipe, tmp_path, "--hub_token=hf_secret", "--use_cpu", "--learning_rate=1e-3")
    assert "hf_secret" not in (tmp_path / "klaam_run.json").read_text(encoding="utf-8")
    record = stored(tmp_path / "klaam_run.json")
    assert record["format_version"] == 3
    values = record["settings"]["values"]
    keys = {field.name for owner in (Recipe, TrainingArguments) for field in fields(owner) if field.init}
    assert keys - values.keys() == {"train", "eval", "training_arguments", "given", "defaults", "hub_token"}
    assert values["learning_rate"] == 1e-3
    assert values["weight_decay"] == 0
    assert values["lr_scheduler_type"] == "linear"
    assert values["noise_prob"] == 0.5
    assert values["per_device_train_batch_size"] is None  # transformers' default of 8 does not apply
    large, small = record["settings"]["train_corpora"]
    assert large["name"] == "large"
    assert small["probability"] == 0.3


def test_the_keys_that_must_match_are_settings_and_are_not_ignored(start_run):
    _, record = start_run()
    assert not IGNORED_ON_RESUME & MUST_MATCH
    assert not MUST_MATCH - record.settings.values.keys()


@pytest.mark.parametrize(
    "flags",
    [
        ["--weight_decay=0", "--adam_beta2=0.999", "--lr_scheduler_type=linear", "--max_grad_norm=1"],
        ["--dtype=float32", "--no_bf16", "--no_torch_compile", "--metric_for_best_model=wer"],
        [
            "--output_dir=elsewhere",
            "--dataloader_num_workers=3",
            "--gradient_checkpointing",
            "--save_steps=7",
        ],
    ],
)
def test_spelling_out_a_default_or_changing_an_ignored_key_is_no_change(start_run, changes_since, flags):
    _, earlier = start_run()
    assert changes_since(earlier, *flags) == NO_CHANGES


def test_a_changed_default_is_named(start_run, changes_since):
    _, record = start_run()
    earlier = with_values(record, record.settings.values | {"weight_decay": 0.01, "noise_prob": 0.25})
    changes = changes_since(earlier)
    assert changes.forbidden == ["weight_decay was 0.01 and is 0"]
    assert changes.adjustable == ["noise_prob was 0.25 and is 0.5"]


def test_a_key_from_a_later_release_is_no_change_while_it_has_its_default(start_run, changes_since):
    _, record = start_run()
    in_the_recipe = {key: record.settings.values[key] for key in ("model_name_or_path", "max_steps")}
    earlier = with_values(record, in_the_recipe | {"removed_since": 1})
    assert changes_since(earlier) == NO_CHANGES
    assert changes_since(earlier, "--telephone_prob=0.2").adjustable == ["telephone_prob was 0 and is 0.2"]


def test_precision_is_a_change_only_if_the_user_changes_it(start_run, changes_since):
    _, on_cpu = start_run()
    on_gpu = with_values(on_cpu, on_cpu.settings.values | {"mixed_precision": "bf16", "use_cpu": False})
    assert changes_since(on_gpu) == NO_CHANGES
    assert changes_since(on_gpu, "--dtype=float32").adjustable == ["dtype was not set and is float32"]
    assert changes_since(on_cpu, "--bf16").adjustable == ["bf16 was not set and is true"]


def test_early_stopping_may_be_added_to_a_run(start_run, changes_since):
    _, earlier = start_run()
    changes = changes_since(earlier, "--early_stopping_patience=3")
    assert changes.forbidden == []
    assert "early_stopping_patience was not set and is 3" in changes.adjustable


def test_the_learning_rate_must_match_where_the_scheduler_stores_it(start_run, changes_since):
    flags = ["--lr_scheduler_type=reduce_lr_on_plateau", "--eval_strategy=steps"]
    _, earlier = start_run(*flags)
    changes = changes_since(earlier, *flags, "--learning_rate=0.1")
    assert changes.forbidden == ["learning_rate was 0.0003 and is 0.1"]


def test_noise_is_compared_by_its_files_and_may_move(start_run, changes_since, tmp_path):
    flags = every_augmentation(tmp_path / "first")
    _, earlier = start_run(*flags)
    moved_flags = every_augmentation(tmp_path / "moved")
    assert changes_since(earlier, *moved_flags) == NO_CHANGES
    (tmp_path / "moved/noise/short.wav").unlink()
    assert changes_since(earlier, *moved_flags).adjustable == ["noise_dir has other files"]
    assert "reverb_dir was set and is not set" in changes_since(earlier).adjustable


def test_a_record_is_read_as_it_was_written(start_run, tmp_path):
    _, record = start_run("--speed_perturbation", "0.9", "1.1")
    record.write(tmp_path)
    assert RunRecord.read(tmp_path) == record


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"format_version": 4}, "has format version 4; upgrade klaam-pipeline"),
        ({"format_version": 2, "settings": {}}, "is damaged"),
        ({"format_version": 1}, "is damaged"),
        ([], "is damaged"),
    ],
)
def test_a_newer_or_damaged_record_is_refused(tmp_path, content, message):
    (tmp_path / "klaam_run.json").write_text(json.dumps(content))
    with pytest.raises(InputError, match=message):
        RunRecord.read(tmp_path)


def test_migration_of_version_1_fills_in_that_releases_defaults():
    record = RunRecord.read(RELEASED_CHECKPOINT)
    assert record.step == 396
    assert record.sums.run["labels/tones"] == 6930
    assert record.settings.batches_per_step == 1
    assert record.settings.values["adam_beta2"] == 0.98
    assert record.settings.values["warmup_steps"] == 0.1
    assert record.settings.values["weight_decay"] == 0
    assert all(key.isidentifier() for key in record.settings.values)
    (corpus,) = record.settings.eval_corpora
    assert corpus.name == "tones"
    assert corpus.transcripts == "cb6d3dad3e1628fb"


def test_migration_of_version_1_keeps_noise_files_and_a_default_rate_stored_as_null(tmp_path):
    content = stored(RELEASED_CHECKPOINT / "klaam_run.json")
    content["identity"]["fixed"] |= {"lr_scheduler_type": "greedy", "learning_rate": None}
    content["identity"]["adjustable"] = {"noise_dir": {"files": "0123"}}
    (tmp_path / "klaam_run.json").write_text(json.dumps(content))
    settings = RunRecord.read(tmp_path).settings
    assert settings.values["learning_rate"] == 3e-4
    assert settings.noise_files == "0123"
    assert settings.reverb_files is None


def test_migration_of_version_2_gives_the_defaults_that_the_run_used():
    runs = ROOT / "tests/release/v2/interrupted"
    settings = RunRecord.read(runs / "defaults").settings
    assert settings.rules_version == 1
    assert settings.defaults["normalization"] == "default"
    assert settings.defaults["learning_rate"] == 3e-4
    assert settings.defaults["max_steps"] == -1
    assert settings.defaults["auto_dev"] is False
    assert "model_name_or_path" not in settings.defaults
    assert RunRecord.read(runs / "classifier").settings.defaults["learning_rate"] == 5e-5


def with_corpus(settings, role, number=0, **changes):
    corpora = list(getattr(settings, role))
    corpora[number] = replace(corpora[number], **changes)
    return replace(settings, **{role: corpora})


@pytest.mark.parametrize(
    ("rules_version", "corrected_in", "role", "parts", "is_accepted"),
    [
        (1, 2, "train_corpora", ["transcripts"], True),
        (1, 2, "train_corpora", ["clips", "transcripts", "audio"], True),
        (1, 2, "eval_corpora", ["transcripts"], True),
        (2, 2, "train_corpora", ["transcripts"], False),  # the run already had the corrected rules
        (1, 0, "train_corpora", ["transcripts"], False),  # no correction concerns this corpus
        (1, 2, "train_corpora", ["audio"], False),
        (1, 2, "eval_corpora", ["clips"], False),
    ],
)
def test_corrected_rules_excuse_only_what_they_can_change(
    start_run, rules_version, corrected_in, role, parts, is_accepted
):
    recipe, record = start_run()
    earlier = replace(record, settings=replace(record.settings, rules_version=rules_version))
    current = with_corpus(record.settings, role, corrected_in=corrected_in, **dict.fromkeys(parts, "other"))
    changes = find_changes(earlier, current, recipe)
    phrase = f"{role.removesuffix('_corpora')} corpus large has other {' and '.join(parts)}"
    assert changes.corrected == ([phrase] if is_accepted else [])
    assert changes.forbidden == ([] if is_accepted else [phrase])
    assert changes.has_stale_scores == (role == "eval_corpora")


@pytest.mark.parametrize(
    ("flag", "change"),
    [("--min_char_count=2", {"clips": "other"}), ("--balance_by=dialect", {"probability": 0.4})],
)
def test_a_correction_reaches_another_corpus_only_through_counts_and_balance(start_run, flag, change):
    for flags, is_accepted in (([], False), ([flag], True)):
        recipe, record = start_run(*flags)
        earlier = replace(record, settings=replace(record.settings, rules_version=1))
        current = with_corpus(record.settings, "train_corpora", corrected_in=2, clips="other")
        current = with_corpus(current, "train_corpora", 1, **change)
        assert (find_changes(earlier, current, recipe).forbidden == []) == is_accepted
