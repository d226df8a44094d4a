"""The table of defaults, as `plan` shows it."""

import json
import shutil
import subprocess
import sys
from dataclasses import fields
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from klaam_pipeline.config import defaults
from klaam_pipeline.config.defaults import KNOWN_MODELS, Machine, ModelFacts
from klaam_pipeline.config.load import load_recipe
from klaam_pipeline.config.recipe import Recipe
from klaam_pipeline.config.training_arguments import DeclaredArguments
from klaam_pipeline.modeling.model_facts import describe_model
from tests.making import LETTERS, tiny_model

W2V_BERT = KNOWN_MODELS["facebook/w2v-bert-2.0"]
ARABIC_W2V_BERT = ModelFacts(is_w2v_bert=True, head="arabic")
CPU = Machine(has_gpu=False)
GPU = Machine(has_gpu=True)


def choose(*flags, model=W2V_BERT, machine=CPU, hours=4.0, longest_clip=7.0, disk_share=0.01, passes=10):
    """Return a run's settings in one mapping."""
    recipe = defaults.with_task_defaults(load_recipe(None, ["--dataset_name=talks", *flags]))
    recipe = defaults.with_model_defaults(recipe, model, machine)
    recipe = defaults.with_length_defaults(recipe, model, machine, hours=hours, longest_clip=longest_clip)
    steps = max(recipe.training_arguments["max_steps"], 1)
    recipe = defaults.with_stage_defaults(recipe, model, machine, hours=hours, steps=steps, has_dev=True)
    recipe = defaults.with_cache_default(
        recipe, model, machine, hours=hours, passes=passes, disk_share=disk_share
    )
    return vars(recipe) | recipe.training_arguments


def test_a_cpu_fine_tunes_the_top_layers_and_a_gpu_all():
    on_cpu = choose()
    on_gpu = choose(machine=GPU)
    assert on_cpu["freeze_layers"] == 13
    assert on_gpu["freeze_layers"] == 0
    for chosen in (on_cpu, on_gpu):
        assert chosen["num_hidden_layers"] == 15
        assert chosen["add_adapter"]
        assert chosen["cache_frozen_layers"]
        assert chosen["dtype"] == "auto"
        assert 0 < chosen["adapter_steps"] < chosen["max_steps"]


@given(
    st.floats(0.001, 20_000),
    st.floats(1, 3),
    st.sampled_from([*KNOWN_MODELS.values(), ARABIC_W2V_BERT]),
    st.sampled_from([CPU, GPU]),
)
def test_more_speech_never_gets_less_training_and_little_gets_a_floor(hours, factor, model, machine):
    smaller = choose(model=model, machine=machine, hours=hours)
    larger = choose(model=model, machine=machine, hours=hours * factor)
    assert smaller["max_steps"] >= 500
    audio = [chosen["max_steps"] * chosen["batch_seconds"] for chosen in (smaller, larger)]
    assert audio[1] >= audio[0] * 0.99


@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_ranks_only_divide_the_audio_in_a_step(ranks):
    alone = choose(machine=GPU, hours=500)
    together = choose(machine=Machine(has_gpu=True, world_size=ranks), hours=500)
    assert together["max_steps"] == alone["max_steps"]
    assert together["batch_seconds"] * ranks == pytest.approx(alone["batch_seconds"], abs=0.1)


def test_every_rank_has_room_for_the_longest_clip():
    assert choose(machine=Machine(has_gpu=True, world_size=8), longest_clip=19.5)["batch_seconds"] == 19.5


def test_a_step_that_many_ranks_enlarge_does_not_multiply_the_passes():
    chosen = choose(machine=Machine(has_gpu=True, world_size=8), hours=20, longest_clip=20)
    tuned_seconds = (chosen["max_steps"] - chosen["adapter_steps"]) * 8 * chosen["batch_seconds"]
    assert tuned_seconds == pytest.approx(10 * 20 * 3600)


def test_given_steps_beat_the_floor_and_cover_both_stages():
    chosen = choose("--max_steps=20")
    assert chosen["max_steps"] == 20
    assert 10 < chosen["adapter_steps"] < 20
    assert choose("--num_train_epochs=2")["max_steps"] == -1


def test_a_given_learning_rate_is_the_encoders_too():
    assert choose()["encoder_learning_rate"] == 1e-4
    assert choose("--learning_rate=3e-5")["encoder_learning_rate"] is None
    assert choose("--learning_rate=1e-3", "--encoder_learning_rate=1e-5")["encoder_learning_rate"] == 1e-5


def test_a_batch_that_is_counted_in_clips_is_not_cut_short():
    assert (
        choose("--per_device_train_batch_size=16", "--gradient_accumulation_steps=2")["batch_seconds"] == 200
    )


@pytest.mark.parametrize(
    ("flags", "conditions"),
    [
        (["--streaming"], {}),
        (["--speed_perturbation", "0.9", "1.1"], {}),
        (["--telephone_prob=0.2"], {}),
        (["--no_cache_frozen_layers"], {}),
        ([], {"machine": Machine(has_gpu=True, world_size=2, is_sharded=True)}),
        ([], {"disk_share": 0.5}),
        (["--max_steps=10"], {"hours": 100, "passes": 0.01}),
    ],
)
def test_what_turns_the_layer_cache_off_keeps_the_stages(flags, conditions):
    chosen = choose(*flags, **conditions)
    assert not chosen["cache_frozen_layers"]
    assert chosen["adapter_steps"]


def test_freezing_every_layer_leaves_one_stage():
    chosen = choose("--freeze_layers=15")
    assert chosen["adapter_steps"] == 0
    assert chosen["cache_frozen_layers"]


def test_an_arabic_head_keeps_its_layers_and_gains_no_adapter():
    chosen = choose(model=ARABIC_W2V_BERT)
    assert chosen["num_hidden_layers"] is None
    assert chosen["add_adapter"] is None
    assert chosen["adapter_steps"] == 0


def test_dev_is_scored_as_training_goes_unless_the_user_says_when():
    chosen = choose()
    assert chosen["eval_strategy"] == "steps"
    assert chosen["load_best_model_at_end"]
    assert chosen["max_steps"] - chosen["adapter_steps"] > 2 * chosen["eval_steps"]
    assert choose("--eval_strategy=no")["average_checkpoints"] is None
    assert "load_best_model_at_end" not in choose("--save_strategy=no")


@pytest.mark.parametrize(
    ("settings", "head"),
    [
        ({"head": False}, "none"),
        ({}, "other script"),
        ({"tokens": ["<pad>", "<unk>", "|", *LETTERS]}, "arabic"),
        ({"tokens": ["<pad>", "<unk>", "|", *"AbtvjHxd*$<>}&"]}, "arabic"),
    ],
)
def test_a_checkpoints_head_is_read_from_its_small_files(tmp_path, settings, head):
    facts = describe_model(str(tiny_model(tmp_path, "w2v-bert", **settings)))
    assert facts == ModelFacts(is_w2v_bert=True, layers=2, width=32, attention_heads=2, head=head)


def test_plan_shows_the_choice_without_torch_or_a_download(tiny_recipe, tmp_path):
    program = "import sys; from klaam_pipeline.cli import main; main(sys.argv[1:]); "
    program += "assert 'torch' not in sys.modules"
    flags = [f"--dataset_name={tiny_recipe.with_name('large')}", f"--cache_dir={tmp_path}", "--use_cpu"]
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path), "PYTHONPATH": ":".join(sys.path)}
    command = [sys.executable, "-c", program, "plan", *flags, "--preprocessing_num_workers=1"]
    done = subprocess.run(command, env=offline, capture_output=True, text=True, check=True)
    assert "facebook/w2v-bert-2.0, its lowest 15 layers, and a new adapter" in done.stdout
    assert "2,000 steps train the adapter and the head at 0.002, on cached layers" in done.stdout
    assert "steps fine-tune the top 2 layers at 0.0001" in done.stdout
    assert "expect roughly" in done.stdout
    assert "assumes" not in done.stderr


def test_a_nearly_full_disk_turns_the_cache_off(tiny_recipe, cli, monkeypatch):
    flags = ["plan", f"--recipe={tiny_recipe}", "--model=facebook/w2v-bert-2.0", "--use_cpu", "--json"]
    assert json.loads(cli(*flags)[1])["method"]["defaults"]["cache_frozen_layers"]
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=30e6))
    assert not json.loads(cli(*flags)[1])["method"]["defaults"]["cache_frozen_layers"]


def test_a_classifier_keeps_its_model_and_schedule():
    recipe = defaults.with_task_defaults(load_recipe(None, ["--dataset_name=adi5", "--task=classification"]))
    assert recipe.model_name_or_path == "facebook/wav2vec2-xls-r-300m"
    assert recipe.batch_seconds == 200
    assert recipe.training_arguments["num_train_epochs"] == 3


def test_forty_minutes_of_real_speech_plan_enough_steps_to_learn(real_data, cli, tmp_path):
    corpus = real_data / "arabic/commonlanguage/train.tsv"
    _, printed, _ = cli("plan", f"--dataset_name={corpus}", f"--cache_dir={tmp_path}", "--json")
    assert json.loads(printed)["steps"] >= 2000


@pytest.mark.parametrize("model", [*KNOWN_MODELS.values(), ARABIC_W2V_BERT])
def test_help_states_no_default_that_the_table_replaces(model):
    chosen = choose(model=model)["defaults"]
    stated = {field.name: field.default for field in [*fields(Recipe), *fields(DeclaredArguments)]}
    replaced = {key for key, value in chosen.items() if stated[key] not in (value, None, False)}
    assert replaced <= defaults.VARYING_KEYS


def test_diacritized_text_keeps_every_frame():
    assert choose()["adapter_stride"] == 2
    assert choose("--normalization=diacritized")["adapter_stride"] == 1


WHISPER = ModelFacts(layers=12, width=768, decoder_layers=12)


@pytest.mark.parametrize(
    ("flags", "rank", "rate"),
    [
        ([], 32, 3e-4),
        (["--lora_rank=0"], 0, 1e-5),
        (["--learning_rate=1e-5"], 0, 1e-5),
        (["--learning_rate=1e-3"], 32, 1e-3),
    ],
)
def test_whisper_gets_lora_unless_the_rate_suits_whole_layers(flags, rank, rate):
    chosen = choose(*flags, model=WHISPER)
    assert chosen["lora_rank"] == rank
    assert chosen["learning_rate"] == rate


@given(st.floats(0.01, 5000), st.integers(1, 16), st.booleans())
def test_a_batch_of_whispers_is_whole_windows(hours, ranks, has_gpu):
    chosen = choose(model=WHISPER, machine=Machine(has_gpu=has_gpu, world_size=ranks), hours=hours)
    assert chosen["batch_seconds"] % 30 == 0
    assert chosen["eval_on_start"]
    assert (chosen["max_eval_samples"] is None) == has_gpu


def test_lora_raises_the_rate_of_a_ctc_models_layers_and_not_of_its_head():
    chosen = choose("--lora_rank=8")
    assert chosen["encoder_learning_rate"] == pytest.approx(5e-4)
    assert chosen["learning_rate"] == 2e-3
