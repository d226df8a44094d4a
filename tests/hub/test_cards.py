"""The cards, as the Hub's client reads them back."""

from huggingface_hub import DatasetCard, ModelCard

from klaam_pipeline import build_dataset
from klaam_pipeline.hub.cards import CorpusResult, model_card
from klaam_pipeline.hub.dataset_upload import DatasetUpload
from tests.making import spelling_corpus

MARKUP = "x\n---\nprivate: false\n# <b>{{7*7}} | [a](b)"


def read_model_card(results, base_model="facebook/wav2vec2-base", license=None):
    text = model_card(
        "me/tiny",
        base_model=base_model,
        results=results,
        normalization="default",
        recipe_yaml="seed: 1  # ```",
        license=license,
    )
    return ModelCard(text)


def test_dataset_card_metadata_names_every_shard(tmp_path):
    corpus = spelling_corpus(tmp_path / "tones", {"train": 2, "dev": 1}, seed=0)
    build_dataset(corpus, tmp_path / "clips")
    upload = DatasetUpload(tmp_path / "clips", license=None)
    train_shard, dev_shard = upload.sizes
    data_files = [{"split": "train", "path": [train_shard]}, {"split": "dev", "path": [dev_shard]}]
    assert DatasetCard(upload.card).data.to_dict() == {
        "language": ["ar"],
        "license": "unknown",
        "tags": ["klaam-pipeline"],
        "task_categories": ["automatic-speech-recognition"],
        "configs": [{"config_name": "default", "data_files": data_files}],
    }


def test_model_card_metadata_has_the_base_model_and_the_rates_in_percent():
    card = read_model_card([CorpusResult(name="mgb 3", rates={"wer": 0.56661, "cer": 0.2})], license="mit")
    result = {
        "task": {"type": "automatic-speech-recognition"},
        "dataset": {"name": "mgb 3", "type": "mgb_3"},
        "metrics": [{"type": "wer", "value": 56.66}, {"type": "cer", "value": 20}],
    }
    assert card.data.to_dict() == {
        "language": ["ar"],
        "license": "mit",
        "tags": ["klaam-pipeline"],
        "library_name": "transformers",
        "pipeline_tag": "automatic-speech-recognition",
        "base_model": "facebook/wav2vec2-base",
        "model-index": [{"name": "tiny", "results": [result]}],
    }
    assert "| mgb 3 | 56.66% | 20.00% |" in card.text


def test_model_card_of_an_unevaluated_local_model_claims_nothing():
    card = read_model_card([], base_model="local-model")
    assert card.data.to_dict().keys() == {"language", "license", "tags", "library_name", "pipeline_tag"}
    assert "The model was not evaluated." in card.text


def test_model_card_keeps_corpora_with_arabic_names_apart():
    results = [
        CorpusResult(name="مصر", rates={"wer": 0.1, "cer": 0.01}),
        CorpusResult(name="نجد", rates={"wer": 0.2, "cer": 0.02}),
    ]
    eval_results = read_model_card(results).data.eval_results
    rates = [(result.dataset_name, result.metric_value) for result in eval_results]
    assert rates == [("مصر", 10), ("مصر", 1), ("نجد", 20), ("نجد", 2)]


def test_card_keeps_a_users_text_as_text():
    card = read_model_card([CorpusResult(name=MARKUP, rates={"wer": 0.1, "cer": 0.1})], license=MARKUP)
    assert card.data.license == MARKUP
    assert card.data.eval_results[0].dataset_name == MARKUP
    assert "private" not in card.data
    assert r"| x --- private: false \# \<b\>{{7\*7}} \| \[a\](b) | 10.00% |" in card.text
    assert "````yaml\nseed: 1  # ```\n````" in card.text
