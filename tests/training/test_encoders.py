import json
import re

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import klaam_pipeline as kp
from klaam_pipeline import InputError, audio
from klaam_pipeline.config.load import load_recipe
from klaam_pipeline.config.options import DecodingOptions
from klaam_pipeline.data.load import load_data
from klaam_pipeline.inference.aligner import Aligner
from klaam_pipeline.inference.decoder import load_acoustic_model
from tests.making import ENCODERS, LETTERS, noise, read_rows, small_corpus, tiny_model, write
from tests.training.running import stored, train, weights


def without_prefix(state):
    """Remove the prefix that only the weights of a model with a head have."""
    return {
        re.sub(r"^(wav2vec2|wav2vec2_bert|hubert|wavlm)\.", "", key): value for key, value in state.items()
    }


def changed(before, after):
    """Return the names of the encoder's weights that differ."""
    before = without_prefix(before)
    after = without_prefix(after)
    shared = [key for key in after if key in before and not key.startswith("lm_head")]
    return {key for key in shared if not torch.equal(before[key], after[key])}


@pytest.mark.parametrize("encoder", ENCODERS)
def test_an_encoder_trains_and_loads_with_plain_transformers(tiny_recipe, tmp_path, encoder):
    model = tiny_model(tmp_path / "model", encoder, head=False)
    folder = tmp_path / "run"
    flags = [f"--model_name_or_path={model}", "--max_steps=6", "--eval_on_start", "--gradient_checkpointing"]
    flags += ["--mask_time_prob=0.1", "--mask_feature_prob=0.1", "--mask_feature_length=2", "--layerdrop=0.2"]
    before, after = train(tiny_recipe, folder, *flags, "--use_cpu")
    assert after.metrics["loss"] < before.metrics["loss"]
    assert any(key.startswith("encoder.layers.1") for key in changed(weights(model), weights(folder)))

    reloaded = transformers.AutoModelForCTC.from_pretrained(folder)
    processor = transformers.AutoProcessor.from_pretrained(folder)
    clips = [row["audio"]["bytes"] for row in load_data(load_recipe(tiny_recipe))[1][0].clips]
    scored = [row["text"] for row in read_rows(folder / "hypotheses.jsonl")][: len(clips)]
    texts = []
    for clip in map(audio.from_flac, clips):
        inputs = processor(audio=clip, sampling_rate=16_000, return_tensors="pt")
        frames = reloaded._get_feat_extract_output_lengths(inputs["attention_mask"].sum(-1))
        text = processor.decode(reloaded(**inputs).logits[0, :frames].argmax(-1))
        texts.append(" ".join(text.replace("<unk>", "").split()))
    assert texts == scored
    assert any(texts)


def test_mms_starts_from_its_arabic_adapter_and_trains_only_that(tiny_recipe, tmp_path):
    model = tiny_model(tmp_path / "model", "mms")
    english = json.loads((model / "vocab.json").read_text())
    arabic = ["<pad>", "<s>", "</s>", "<unk>", "|", *LETTERS]
    languages = {"eng": english, "ara": {token: row for row, token in enumerate(arabic)}}
    (model / "vocab.json").write_text(json.dumps(languages))
    transformers.Wav2Vec2CTCTokenizer(str(model / "vocab.json"), target_lang="eng").save_pretrained(model)
    adapter = {key: value + 0.01 for key, value in weights(model).items() if "adapter_layer" in key}
    adapter |= {"lm_head.weight": torch.randn(len(arabic), 32), "lm_head.bias": torch.randn(len(arabic))}
    save_file(adapter, model / "adapter.ara.safetensors")

    train(tiny_recipe, tmp_path / "still", f"--model_name_or_path={model}", "--learning_rate=0")
    torch.testing.assert_close(load_file(tmp_path / "still/adapter.ara.safetensors"), adapter, atol=0, rtol=0)

    train(tiny_recipe, tmp_path / "run", f"--model_name_or_path={model}")
    trained = weights(tmp_path / "run")
    adapter_names = {name for name in without_prefix(adapter) if "adapter" in name}
    assert changed(weights(model) | adapter, trained) == adapter_names
    reloaded = transformers.AutoModelForCTC.from_pretrained(tmp_path / "run", target_lang="ara")
    torch.testing.assert_close(reloaded.state_dict(), trained, atol=0, rtol=0)

    with pytest.raises(InputError, match="has no adapter 'arz'; did you mean 'ara'"):
        train(tiny_recipe, tmp_path / "other", f"--model_name_or_path={model}", "--target_lang=arz")


def test_freeze_encoder_steps_trains_only_the_head_at_first(tiny_recipe, tiny_model, tmp_path):
    flags = ["--freeze_encoder_steps=3", "--save_steps=1", "--save_total_limit=3", "--weight_decay=0.1"]
    train(tiny_recipe, tmp_path, *flags)
    second, third, fourth = (weights(tmp_path / f"checkpoint-{step}") for step in (2, 3, 4))
    assert not changed(weights(tiny_model), third)
    assert not torch.equal(second["lm_head.weight"], third["lm_head.weight"])
    assert "encoder.layers.0.attention.q_proj.weight" in changed(third, fourth)


@pytest.mark.parametrize("encoder", ["wav2vec2", "w2v-bert"])
def test_freeze_layers_leaves_the_lower_layers_unchanged(tiny_recipe, tmp_path, encoder):
    model = tiny_model(tmp_path / "model", encoder)
    flags = ["--freeze_layers=1", "--gradient_checkpointing", "--no_freeze_feature_encoder"]
    train(tiny_recipe, tmp_path / "run", f"--model_name_or_path={model}", *flags)
    assert {key[:16] for key in changed(weights(model), weights(tmp_path / "run"))} == {"encoder.layers.1"}


def test_a_ctc_model_can_learn_written_text_and_is_scored_without_its_signs(tmp_path, tiny_model):
    corpus = small_corpus(tmp_path / "corpus", train=["باب، 3", "سلم!", "بل؟"], dev=["مال، 2."])
    keys = {"model_name_or_path": tiny_model, "cache_dir": tmp_path / "cache", "max_steps": 1}
    run = kp.train(dataset_name=corpus, normalization="written", output_dir=tmp_path / "run", **keys)
    assert set("،3!؟") <= stored(tmp_path / "run/vocab.json").keys()
    assert run.latest_validation.rules("مال، 2.") == "مال اثنان"
    kp.build_lm([write(tmp_path / "text.txt", "باب سلم.\nبل باب")], tmp_path / "spoken.arpa")
    with pytest.raises(InputError, match="built from spoken text, and the model writes written text"):
        kp.Recognizer(tmp_path / "run", lm=tmp_path / "spoken.arpa")
    aligner = Aligner(load_acoustic_model(str(tmp_path / "run"), DecodingOptions()))
    bare, punctuated = aligner.score([noise(1, 0)] * 2, ["باب سلم", "باب، سلم!"])
    assert bare == punctuated > 0
