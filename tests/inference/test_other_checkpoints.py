"""Other people's checkpoints and language models."""

import json

import numpy as np
import pytest
import torch
import transformers

from klaam_pipeline import Recognizer
from klaam_pipeline.config.model_settings import ModelSettings
from klaam_pipeline.modeling.ctc.model import load_checkpoint
from tests.making import LETTERS, recording, spoken, write

TEXT = "باب سلم"


def with_tokens(speller, folder, row_by_token):
    """Copy the speller with other tokens. Each takes a row of its head, and with None is never written."""
    model = transformers.AutoModelForCTC.from_pretrained(speller).requires_grad_(False)
    old = model.lm_head
    model.lm_head = torch.nn.Linear(old.in_features, len(row_by_token)).requires_grad_(False)
    for number, row in enumerate(row_by_token.values()):
        model.lm_head.weight[number] = 0 if row is None else old.weight[row]
        model.lm_head.bias[number] = -9 if row is None else 0
    model.config.update({"vocab_size": len(row_by_token), "pad_token_id": list(row_by_token).index("<pad>")})
    model.save_pretrained(folder)
    vocabulary = write(
        folder / "vocab.json", json.dumps({token: id for id, token in enumerate(row_by_token)})
    )
    transformers.Wav2Vec2CTCTokenizer(str(vocabulary)).save_pretrained(folder)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(folder)
    return folder


def arpa(folder, *words):
    unigrams = "".join(f"-0.6\t{word}\t-0.3\n" for word in words)
    counts = f"\\data\\\nngram 1={len(words)}\nngram 2=1\n\n"
    content = f"{counts}\\1-grams:\n{unigrams}\n\\2-grams:\n-0.2\t{TEXT}\n\n\\end\\\n"
    return write(folder / "lm.arpa", content)


@pytest.mark.parametrize("blank", ["<s>", "<pad>"])
def test_the_blank_of_a_checkpoint_from_fairseq_is_found(speller, tmp_path, blank):
    specials = dict.fromkeys(["<s>", "<pad>", "</s>", "<unk>"]) | {blank: 6}
    model = with_tokens(
        speller, tmp_path / "model", specials | {token: row for row, token in enumerate(f"{LETTERS}|")}
    )
    samples = spoken(TEXT, np.random.default_rng(0))
    recognizer = Recognizer(model, lm=arpa(tmp_path, "<s>", "</s>", *TEXT.split()))
    assert recognizer.align(samples, TEXT).utterances[0].score > 0.9
    assert recognizer.transcribe(samples).text == TEXT
    head = load_checkpoint(ModelSettings(model_name_or_path=str(model))).model.lm_head
    assert head.bias[:2].tolist() == [-9, 0]


def test_a_head_that_writes_diacritics_aligns_and_takes_a_plain_language_model(speller, tmp_path):
    tokens = [*LETTERS.replace("ا", "\u064e"), "|", "<pad>", "<unk>"]
    model = with_tokens(speller, tmp_path / "model", {token: row for row, token in enumerate(tokens)})
    samples = spoken("باسام لابا", np.random.default_rng(0))
    written = "بَسَم لَبَ"
    assert Recognizer(model).transcribe(samples).text == written
    for text in (written, "بسم لب"):
        assert Recognizer(model).align(samples, text).utterances[0].score > 0.9
    lm = arpa(tmp_path, "<s>", "</s>", "بسم", "لب", *TEXT.split())
    assert Recognizer(model, lm=lm).transcribe(samples).text == "بسم لب"


@pytest.mark.parametrize("markers", [["<unk>", "<s>"], []])
def test_an_arpa_file_may_lack_its_sentence_markers(speller, tmp_path, markers):
    recognizer = Recognizer(speller, lm=arpa(tmp_path, *markers, *TEXT.split()))
    assert recognizer.transcribe(spoken(TEXT, np.random.default_rng(0))).text == TEXT


def test_transcribe_takes_every_recording_of_a_folder_under_its_name(speller, tmp_path, cli):
    for name in ("a.wav", "voice note.mpeg", "memo.caf"):
        recording(tmp_path / name, spoken(TEXT, np.random.default_rng(0)), format="WAV")
    printed = cli("transcribe", tmp_path, "--model", speller, "--format", "json")[1]
    assert [json.loads(line)["id"] for line in printed.splitlines()] == ["a", "memo", "voice note"]
