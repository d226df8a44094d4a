import json
import string

import numpy as np
import pytest
import torch
from transformers import AutoModelForCTC, AutoTokenizer

from klaam_pipeline import InputError, audio
from klaam_pipeline.config.recipe import Recipe
from klaam_pipeline.frames import wav2vec2_frames
from klaam_pipeline.modeling.ctc.model import fit_to_vocabulary, load_checkpoint, nearest_token
from klaam_pipeline.modeling.ctc.vocabulary import build_vocabulary, encode, make_tokenizer
from klaam_pipeline.modeling.masked_group_norm import padding_is_neutral
from klaam_pipeline.training.tasks.recognition import TextCollator
from tests import making

ALPHABET = "ءآأؤإئابةتثجحخدذرزسشصضطظعغفقكلمنهوىي"


def load(folder, text="اب", **settings):
    checkpoint = load_checkpoint(Recipe(model_name_or_path=str(folder), **settings))
    return checkpoint.model, fit_to_vocabulary(checkpoint, build_vocabulary([text], checkpoint.head_rows))


def test_the_vocabulary_is_sorted_and_the_tokenizer_agrees_with_it():
    vocabulary = build_vocabulary(["الله b", "a"])
    assert list(vocabulary) == ["<pad>", "<unk>", "|", "a", "b", "ا", "ل", "ه"]
    assert list(build_vocabulary(["a", "b الله"])) == list(vocabulary)
    tokenizer = make_tokenizer(vocabulary)
    assert len(tokenizer) == len(vocabulary)
    assert encode("الله ax", vocabulary) == [5, 6, 6, 7, 2, 3, 1]
    assert tokenizer("الله ax").input_ids == [5, 6, 6, 7, 2, 3, 1]
    assert tokenizer.decode([3, 3, 0, 3, 2, 4]) == "aa b"


def test_the_head_starts_from_the_nearest_sounding_tokens(tiny_model):
    old_head = AutoModelForCTC.from_pretrained(tiny_model).lm_head
    old_token_to_id = AutoTokenizer.from_pretrained(tiny_model).get_vocab()
    model, processor = load(tiny_model, "ب ص k 7")
    token_to_id = processor.tokenizer.get_vocab()
    for token, source in {"<pad>": "<pad>", "|": "|", "ب": "B", "ص": "S", "k": "K", "7": "<unk>"}.items():
        assert torch.equal(model.lm_head.weight[token_to_id[token]], old_head.weight[old_token_to_id[source]])


def test_every_arabic_letter_has_a_latin_neighbour_and_prefers_an_arabic_one():
    assert all(nearest_token(letter, dict.fromkeys("ABDEFGHIJKLMNORSTWYZ", 0)) for letter in ALPHABET)
    assert nearest_token("أ", {"a": 0, "ا": 1}) == "ا"


def test_a_vocabulary_of_the_old_size_does_not_keep_the_old_head(tiny_model):
    old_head = AutoModelForCTC.from_pretrained(tiny_model).lm_head
    model, _ = load(tiny_model, ALPHABET[:29], init_head="random")
    assert model.lm_head.weight.shape == old_head.weight.shape
    assert not (model.lm_head.weight == old_head.weight).any()


def test_a_half_precision_checkpoint_without_a_head_loads_in_float32(tmp_path):
    from transformers import Wav2Vec2ForPreTraining

    folder = making.tiny_model(tmp_path, head=False, feat_extract_norm="layer", do_stable_layer_norm=True)
    Wav2Vec2ForPreTraining.from_pretrained(folder).half().save_pretrained(folder)
    model, _ = load(folder, mask_time_prob=0.1, num_hidden_layers=1)
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float32}
    assert model.lm_head.out_features == 5
    assert len(model.base_model.encoder.layers) == 1
    assert 0 < model.base_model.masked_spec_embed.min() < model.base_model.masked_spec_embed.max() < 1


def test_an_old_configs_gradient_checkpointing_is_ignored(tmp_path):
    file = making.tiny_model(tmp_path) / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"gradient_checkpointing": True}))
    model, _ = load(tmp_path)
    assert not any(getattr(module, "gradient_checkpointing", False) for module in model.modules())
    assert "gradient_checkpointing" not in model.config.to_dict()


@pytest.mark.parametrize("head", [False, True])
@pytest.mark.parametrize(("kernel", "stride", "layers"), [(3, 2, 1), (5, 1, 2), (4, 3, 1)])
def test_a_recipe_adds_and_sizes_w2v_berts_adapter(tmp_path, head, kernel, stride, layers):
    sizes = {"adapter_kernel_size": kernel, "adapter_stride": stride, "num_adapter_layers": layers}
    folder = making.tiny_model(tmp_path, "w2v-bert", head=head)
    model, processor = load(folder, add_adapter=True, output_hidden_size=16, freeze_layers=2, **sizes)
    trained = {name.split(".")[1] for name, weight in model.named_parameters() if weight.requires_grad}
    assert trained == {"adapter", "weight", "bias"}
    assert model.lm_head.in_features == 16
    assert len(model.base_model.adapter.layers) == layers
    collate = TextCollator(model, processor)
    for samples in (100, 5_040, 5_360, 5_680, 30_000):  # each has an even number of windows
        batch = collate([(noise(samples), "ا")])
        assert logits_of(model, batch).shape[1] == batch["frames"][0]


@pytest.mark.parametrize(
    ("encoder", "settings", "message"),
    [
        ("w2v-bert", {"output_hidden_size": 16}, "set add_adapter too"),
        ("w2v-bert", {"add_adapter": True, "output_hidden_size": 15}, "give a multiple of 2"),
        ("w2v-bert-strided", {"adapter_stride": 1}, "trained adapter, whose adapter_stride is 2"),
        ("wav2vec2", {"add_adapter": True}, "add_adapter is for w2v-BERT"),
        ("w2v-bert", {"add_adapter": True, "adapter_kernel_size": 60}, "none of the 49 frames of a 1 s clip"),
        (
            "w2v-bert",
            {"add_adapter": True, "adapter_kernel_size": 9, "num_adapter_layers": 4},
            "fewer layers",
        ),
    ],
)
def test_an_impossible_adapter_is_refused(tmp_path, encoder, settings, message):
    with pytest.raises(InputError, match=message):
        load(making.tiny_model(tmp_path, encoder), **settings)


def test_a_folder_without_a_model_is_refused(tmp_path):
    with pytest.raises(InputError, match="cannot be loaded"):
        load(tmp_path)


def logits_of(model, batch):
    with torch.no_grad():
        return model(batch["features"], batch["lengths"])


def noise(samples):
    return np.random.default_rng(samples).normal(0.1, 0.2, samples).astype(np.float32)


@pytest.mark.parametrize("encoder", making.ENCODERS)
def test_frames_and_logits_match_transformers_in_any_batch(tmp_path, encoder):
    model, processor = load(making.tiny_model(tmp_path, encoder))
    reference = AutoModelForCTC.from_pretrained(tmp_path)
    reference.lm_head = model.lm_head
    collate = TextCollator(model, processor)
    clips = [noise(samples) for samples in (100, 880, 5_000, 5_200, 5_500, 30_000)]
    batch = collate([(clip, "ا") for clip in clips])
    for clip, frames, logits in zip(clips, batch["frames"], logits_of(model, batch), strict=True):
        single = collate([(clip, "ا")])
        assert reference._get_feat_extract_output_lengths(torch.tensor(single["lengths"])) == frames
        mask = None if collate.featurizer.takes_waveform else making.attention_mask(single)
        alone = reference(single["features"], attention_mask=mask).logits[0, :frames]
        torch.testing.assert_close(logits_of(model, single)[0, :frames], alone, atol=1e-4, rtol=0)
        if padding_is_neutral(model.config):
            torch.testing.assert_close(logits[:frames], alone, atol=1e-4, rtol=0)


def test_padding_changes_the_group_norm_of_transformers(tiny_model):
    reference = AutoModelForCTC.from_pretrained(tiny_model)
    collate = TextCollator(*load(tiny_model))

    def first_clips_logits(*lengths):
        batch = collate([(noise(samples), "ا") for samples in lengths])
        return reference(batch["features"], making.attention_mask(batch)).logits[0, :15]

    assert not torch.allclose(first_clips_logits(5_000), first_clips_logits(5_000, 30_000), atol=1e-3)


@pytest.mark.parametrize(
    ("tokens", "word_delimiter", "meanings"),
    [
        ("ا ب ل أ ، | [UNK] [PAD]", "|", "ا ب ل أ ، | <unk> <pad>"),
        ("A b | $ H h / [UNK] [PAD]", "/", "ا ب آ ش ح ه | <unk> <pad>"),
        ("A b e c $ * < > } | [UNK] [PAD]", "|", "ا ب e c ش ذ إ أ ئ | <unk> <pad>"),
    ],
    ids=["arabic", "buckwalter", "buckwalter with latin words"],
)
def test_an_arabic_checkpoint_keeps_its_head_and_gains_letters(tmp_path, tokens, word_delimiter, meanings):
    tokens = tokens.split()
    special = {"pad_token": "[PAD]", "unk_token": "[UNK]", "word_delimiter_token": word_delimiter}
    making.tiny_model(tmp_path, tokens=tokens, tokenizer=special, pad_token_id=len(tokens) - 1)
    model, processor = load(tmp_path, "باب پ ز")
    vocabulary = processor.tokenizer.get_vocab()
    assert sorted(vocabulary, key=vocabulary.get) == [*meanings.split(), "ز", "پ"]
    assert model.config.pad_token_id == len(tokens) - 1
    assert processor.tokenizer.pad_token_id == len(tokens) - 1
    batch = TextCollator(model, processor)([(noise(30_000), "ا")])
    before = AutoModelForCTC.from_pretrained(tmp_path)(batch["features"]).logits
    after = logits_of(model, batch)
    torch.testing.assert_close(after[..., : len(tokens)], before, atol=1e-4, rtol=0)
    assert torch.equal(after.argmax(-1), before.argmax(-1))


def test_english_is_not_taken_for_buckwalter(tmp_path):
    making.tiny_model(tmp_path, tokens=["<pad>", "<unk>", "|", *string.ascii_letters, "'", "&", "$"])
    _, processor = load(tmp_path)
    assert list(processor.tokenizer.get_vocab()) == ["<pad>", "<unk>", "|", "ا", "ب"]


def test_new_adapters_change_nothing_until_they_are_trained(tmp_path):
    making.tiny_model(tmp_path, "xls-r")
    plain, processor = load(tmp_path)
    adapted, _ = load(tmp_path, adapter_attn_dim=4)
    batch = TextCollator(plain, processor)([(noise(9_000), "ا")])
    assert torch.equal(logits_of(adapted, batch), logits_of(plain, batch))
    assert adapted.base_model.encoder.layers[0].adapter_layer.linear_1.weight.std() > 0.01


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"adapters_only": True}, "has no adapters"),
        ({"adapter_attn_dim": 4}, "no place for adapters"),
        ({"freeze_layers": 3}, "has 2 layers"),
        ({"num_hidden_layers": 3}, "has 2 layers"),
        ({"mask_feature_length": 33}, "mask_feature_length is 33, and .* has 32 channels"),
    ],
)
def test_settings_that_the_checkpoint_cannot_honour_are_refused(tiny_model, settings, message):
    with pytest.raises(InputError, match=message):
        load(tiny_model, **settings)


def test_checkpoints_mask_feature_length_must_fit_once_masking_is_on(tmp_path):
    making.tiny_model(tmp_path, mask_feature_length=64)
    load(tmp_path)
    with pytest.raises(InputError, match="mask_feature_length is 64"):
        load(tmp_path, mask_feature_prob=0.1)
    model, processor = load(tmp_path, mask_feature_prob=1.0, mask_feature_length=32)
    batch = TextCollator(model, processor)([(noise(9_000), "ا")])
    assert logits_of(model.train(), batch).isfinite().all()


def test_base_960h_writes_arabic_before_any_training(real_data):
    model, processor = load("facebook/wav2vec2-base-960h", ALPHABET)
    samples = np.array([399, 400, 3_280, 16_000])
    assert TextCollator(model, processor).featurizer.count_frames(samples).tolist() == [0, 1, 10, 49]
    assert wav2vec2_frames(samples).tolist() == [0, 1, 10, 49]
    assert model.base_model.masked_spec_embed.isfinite().all()
    speech = np.concatenate(list(audio.stream(real_data / "english/ljspeech/wavs/LJ001-0002.wav")))
    path = logits_of(model, TextCollator(model, processor)([(speech, "ا")]))[0].argmax(-1)
    last_word = processor.tokenizer.decode(path).split()[-1]  # "modern"
    assert last_word.startswith("م")
    assert last_word.endswith("رن")
