import pickle

import numpy as np
import pytest
import torch
import transformers
from datasets import Audio, Dataset
from torch.utils.data import DataLoader
from transformers import AutoModelForCTC, AutoProcessor, AutoTokenizer, Trainer, TrainingArguments

from klaam_pipeline import InputError, audio, build_dataset
from klaam_pipeline.modeling.ctc.collator import CTCCollator
from tests import making

ARABIC_TOKENS = ["<pad>", "<unk>", "|", *making.LETTERS]


def make_row(text="باب", seconds=0.5):
    return {"audio": {"bytes": audio.to_flac(making.tone(seconds)), "path": None}, "text": text}


def make_processor(folder, encoder="wav2vec2", tokens=ARABIC_TOKENS, **options):
    return AutoProcessor.from_pretrained(making.tiny_model(folder, encoder, tokens=tokens, **options))


def labels_of(collator, text):
    return collator([make_row(text)])["labels"][0].tolist()


@pytest.fixture(scope="module")
def model_folder(tmp_path_factory):
    return making.tiny_model(tmp_path_factory.mktemp("arabic"), tokens=ARABIC_TOKENS)


@pytest.fixture
def processor(model_folder):
    return AutoProcessor.from_pretrained(model_folder)


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clips")
    corpus = making.spelling_corpus(folder / "corpus", {"train": 4}, seed=0)
    return build_dataset(corpus, output_dir=folder / "prepared")["train"]


@pytest.mark.parametrize("encoder", ["xls-r", "w2v-bert", "omniasr"])
def test_collator_gives_the_processors_batch_and_loss(tmp_path, clips, encoder):
    if encoder != "omniasr":
        making.tiny_model(tmp_path, encoder, tokens=ARABIC_TOKENS)
    elif hasattr(transformers, "OmniASRForCTC"):
        making.tiny_omniasr(tmp_path)
    else:
        pytest.skip("transformers is too old")
    processor = AutoProcessor.from_pretrained(tmp_path)
    processor.feature_extractor.return_attention_mask = True
    waveforms = [audio.from_flac(row["audio"]["bytes"]) for row in clips]
    expected = dict(processor(audio=waveforms, sampling_rate=16_000, padding=True, return_tensors="pt"))
    encoded = processor.tokenizer(clips["text"][:], padding=True, return_tensors="pt")
    expected["labels"] = encoded.input_ids.masked_fill(encoded.attention_mask == 0, -100)

    batch = CTCCollator(processor)(list(clips))

    assert (batch["labels"] == -100).any()
    torch.testing.assert_close(batch, expected, atol=1e-4, rtol=0)
    model = AutoModelForCTC.from_pretrained(tmp_path)
    assert model(**batch).loss.item() == pytest.approx(model(**expected).loss.item(), rel=1e-4)


def test_collator_without_a_mask_normalises_each_clip_alone(processor):
    short_row = make_row(seconds=0.3)
    batch = CTCCollator(processor)([short_row, make_row(seconds=1)])
    alone = processor(audio=audio.from_flac(short_row["audio"]["bytes"]), sampling_rate=16_000)
    assert batch.keys() == {"input_values", "labels"}
    np.testing.assert_allclose(batch["input_values"][0, :4_800], alone["input_values"][0], atol=1e-6)
    assert not batch["input_values"][0, 4_800:].any()


@pytest.mark.parametrize("form", ["array", "bytes", "path", "decoder"])
def test_collator_resamples_and_mixes_every_form_of_audio(processor, tmp_path, form):
    stereo = np.stack([making.tone(0.5, rate=44_100)] * 2, axis=1)
    file = making.recording(tmp_path / "a.wav", stereo, 44_100)
    cells = {
        "array": {"array": stereo, "sampling_rate": 44_100},
        "bytes": {"bytes": file.read_bytes(), "path": "elsewhere.wav"},
        "path": {"bytes": None, "path": str(file)},
    }
    if form == "decoder":
        pytest.importorskip("torchcodec", exc_type=Exception)
        cells[form] = Dataset.from_dict({"audio": [cells["bytes"]]}).cast_column("audio", Audio())[0]["audio"]
    batch = CTCCollator(processor)([{"audio": cells[form], "text": "باب"}, make_row()])
    resampled, expected = batch["input_values"][:, 100:-100]  # the resampler rings at the edges
    torch.testing.assert_close(resampled, expected, atol=0.01, rtol=0)


def test_collator_normalises_text(processor):
    assert labels_of(CTCCollator(processor), "بَابٌ،  سـلم|") == [4, 3, 4, 2, 5, 6, 7]
    assert labels_of(CTCCollator(processor, normalization="folded"), "أب") == [3, 4]
    assert labels_of(CTCCollator(processor, chars_to_ignore="ا"), "باب") == [4, 4]


def test_collator_encodes_arabic_for_a_buckwalter_vocabulary(tmp_path, caplog):
    tokens = ["A", "b", "|", "H", "h", "/", "[UNK]", "[PAD]"]
    special_tokens = {"pad_token": "[PAD]", "unk_token": "[UNK]", "word_delimiter_token": "/"}
    processor = make_processor(tmp_path, tokens=tokens, tokenizer=special_tokens)
    assert labels_of(CTCCollator(processor), "آب حه") == [2, 1, 5, 3, 4]
    assert "vocabulary lacks" not in caplog.text
    assert labels_of(CTCCollator(processor, checkpoint_script="native"), "b ب") == [1, 5, 6]


def test_collator_encodes_english_for_a_vocabulary_of_capitals(tiny_model):
    processor = AutoProcessor.from_pretrained(tiny_model)
    assert labels_of(CTCCollator(processor), "Don't go.") == processor.tokenizer("DON'T GO").input_ids


def test_collator_warns_once_of_each_unknown_character(processor, caplog):
    collator = CTCCollator(processor)
    assert labels_of(collator, "بز 7") == [4, 1, 2, 1]
    labels_of(collator, "زز")
    labels_of(collator, "زق")
    first_warning, second_warning = caplog.messages
    assert "lacks 7 (U+0037), ز (U+0632), which" in first_warning
    assert "lacks ق (U+0642), which" in second_warning


@pytest.mark.parametrize("encoder", ["xls-r", "w2v-bert"])
def test_collator_takes_an_empty_clip_with_an_empty_text(tmp_path, encoder):
    collator = CTCCollator(make_processor(tmp_path, encoder))
    batch = collator([{"audio": {"array": np.zeros(0), "sampling_rate": 16_000}, "text": "؟"}])
    assert batch["labels"].tolist() == [[-100]]
    assert AutoModelForCTC.from_pretrained(tmp_path)(**batch).loss.isfinite()


@pytest.mark.parametrize("encoder", ["xls-r", "w2v-bert"])
def test_collator_is_pickled_for_loader_workers(tmp_path, clips, encoder):
    collator = CTCCollator(make_processor(tmp_path, encoder))
    (batch,) = DataLoader(clips, batch_size=len(clips), collate_fn=pickle.loads(pickle.dumps(collator)))
    torch.testing.assert_close(batch, collator(list(clips)), atol=0, rtol=0)


def test_collator_in_a_trainer_needs_the_unused_columns(model_folder, processor, clips, tmp_path):
    def train(dataset, **options):
        args = TrainingArguments(tmp_path, max_steps=1, use_cpu=True, save_strategy="no", **options)
        model = AutoModelForCTC.from_pretrained(model_folder)
        return Trainer(model, args, train_dataset=dataset, data_collator=CTCCollator(processor)).train()

    assert 0 < train(clips, remove_unused_columns=False).training_loss < np.inf
    with pytest.raises(InputError, match=r"has no audio or text .* set remove_unused_columns=False"):
        train(list(clips))


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "a list of one or more rows"),
        ({"audio": [], "text": []}, "a list of one or more rows"),
        ([{"audio": None, "sentence": "ب"}], r"row 0 of .* no text \(its columns: audio, sentence\)"),
        ([{"id": "clip-7", "audio": None, "text": None}], "clip-7: its text is None"),
        ([{"audio": None, "text": "ب"}], "its audio cannot be decoded: audio is of type NoneType"),
        ([{"audio": {"array": [0.0]}, "text": "ب"}], "sampling_rate"),
        ([{"audio": {"bytes": b"not audio"}, "text": "ب"}], "its audio cannot be decoded"),
        ([{"audio": {"path": "nowhere.wav"}, "text": "ب"}], "its audio cannot be decoded"),
    ],
)
def test_collator_names_a_bad_row(processor, rows, message):
    with pytest.raises(InputError, match=message):
        CTCCollator(processor)(rows)


def test_collator_refuses_what_it_cannot_encode_for(model_folder, processor, tmp_path):
    with pytest.raises(InputError, match="normalization is 'plain'"):
        CTCCollator(processor, normalization="plain")
    with pytest.raises(InputError, match="processor is a Wav2Vec2CTCTokenizer"):
        CTCCollator(AutoTokenizer.from_pretrained(model_folder))
    with pytest.raises(InputError, match="has subwords"):
        CTCCollator(make_processor(tmp_path, tokens=[*ARABIC_TOKENS, "▁ال"]))
    processor.feature_extractor.sampling_rate = 8_000
    with pytest.raises(InputError, match="expects 8000 Hz"):
        CTCCollator(processor)
