import json

import numpy as np
import pytest
import torch
import transformers

from klaam_pipeline import InputError, Recognizer, audio
from klaam_pipeline.config.load import load_recipe
from klaam_pipeline.data.load import load_data
from klaam_pipeline.sampling.schedule import PlannedBatch
from tests.making import LETTERS, read_rows, tiny_omniasr, write
from tests.training.running import LEARNING, dev_clips, stored, train, trainer_for

needs_omniasr = pytest.mark.skipif(
    not hasattr(transformers, "OmniASRForCTC"), reason="transformers is too old"
)


@needs_omniasr
def test_omniasr_learns_a_new_letter_and_loads_with_plain_transformers(tiny_recipe, tmp_path):
    start = tiny_omniasr(tmp_path / "model", letters=LETTERS[:-1])
    folder = tmp_path / "run"
    flags = [f"--model_name_or_path={start}", *LEARNING, "--mask_time_prob=0.02", "--gradient_checkpointing"]
    _, evaluation = train(tiny_recipe, folder, *flags, "--use_cpu")
    assert evaluation.metrics["cer"] < 0.2

    model = transformers.AutoModelForCTC.from_pretrained(folder)
    processor = transformers.AutoProcessor.from_pretrained(folder)
    before = transformers.AutoTokenizer.from_pretrained(start).get_vocab()
    assert type(model).__name__ == "OmniASRForCTC"
    assert processor.tokenizer.get_vocab() == before | {LETTERS[-1]: len(before)}
    scored = [row["text"] for row in read_rows(folder / "hypotheses.jsonl")]
    recognizer = Recognizer(folder, dtype="float32")
    for clip, text in zip(dev_clips(tiny_recipe), scored, strict=True):
        (path,) = model.generate(**processor(clip, sampling_rate=16_000))
        assert processor.decode(path, skip_special_tokens=True).split() == text.split()
        assert recognizer.transcribe(clip).text == text


@needs_omniasr
@pytest.mark.parametrize(("flag", "path"), [("--fast_path", "fast"), ("--no_fast_path", "transformers")])
@pytest.mark.parametrize("space", ["▁", " "])
def test_omniasr_starts_with_the_labels_and_loss_of_transformers(tiny_recipe, tmp_path, space, flag, path):
    start = tiny_omniasr(tmp_path / "model", space)
    trainer = trainer_for(tiny_recipe, tmp_path / "run", f"--model_name_or_path={start}", flag, "--use_cpu")
    stock = transformers.AutoModelForCTC.from_pretrained(start, ctc_loss_reduction="sum")
    (corpus, _), _ = load_data(load_recipe(tiny_recipe))
    clips = [audio.from_flac(clip["bytes"]) for clip in corpus.clips[:4]["audio"]]
    processor = transformers.AutoProcessor.from_pretrained(start)
    inputs = processor(clips, corpus.targets[:4], sampling_rate=16_000, padding=True, return_tensors="pt")
    batch = trainer.train_dataset[PlannedBatch.as_recorded(np.arange(4))]
    assert " " in "".join(corpus.targets[:4])
    assert torch.equal(batch["labels"][:, :-1], inputs["labels"])
    assert trainer.model.forward_path == path
    loss = trainer.compute_loss(trainer.model.eval(), batch, num_items_in_batch=1)
    assert loss.item() == pytest.approx(stock(**inputs).loss.item(), rel=1e-5)


@needs_omniasr
def test_omniasr_takes_the_encoders_keys(tiny_recipe, tmp_path):
    flags = [f"--model_name_or_path={tiny_omniasr(tmp_path / 'model')}", "--use_cpu"]
    train(
        tiny_recipe,
        tmp_path / "run",
        *flags,
        "--num_hidden_layers=1",
        "--layerdrop=0.25",
        "--final_dropout=0",
    )
    config = stored(tmp_path / "run/config.json")
    assert config["audio_config"]["num_hidden_layers"] == 1
    assert config["audio_config"]["layerdrop"] == 0.25
    assert config["ctc_zero_infinity"] is True
    for flag, message in [("--final_dropout=0.1", "has no final_dropout"), ("--init_head=random", "its own")]:
        with pytest.raises(InputError, match=message):
            train(tiny_recipe, tmp_path / "other", *flags, flag)


def test_a_transformers_without_omniasr_is_named(tiny_recipe, tmp_path, monkeypatch):
    names = dict(transformers.CONFIG_MAPPING._mapping)
    names.pop("omniasr_ctc", None)
    monkeypatch.setattr(transformers.CONFIG_MAPPING, "_mapping", names)
    write(tmp_path / "model/config.json", json.dumps({"model_type": "omniasr_ctc"}))
    with pytest.raises(InputError, match=r"is an omniASR model, and transformers \S+ is too old"):
        train(tiny_recipe, tmp_path / "run", f"--model_name_or_path={tmp_path}/model")
