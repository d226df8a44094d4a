"""Training, evaluating and scoring from Python.

Each function imports what it needs, so that `score` does not wait for torch.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypedDict, Unpack, cast

from klaam_pipeline import workflows
from klaam_pipeline.config.options import CorpusOptions, DecodingOptions
from klaam_pipeline.config.recipe import TASKS
from klaam_pipeline.errors import InputError, require_choice

if TYPE_CHECKING:
    from datasets import Dataset, DatasetDict
    from transformers import TrainerCallback

    from klaam_pipeline.config.selection import Where
    from klaam_pipeline.scoring.labels.schema import ClassificationMetrics
    from klaam_pipeline.scoring.metrics_schema import Metrics
    from klaam_pipeline.training.result import TrainingRun

PathLike = str | os.PathLike[str]


class CorpusKeywords(TypedDict, total=False):
    """The keywords for reading a corpus. They are the flags of `klaam-pipeline prepare`."""

    format: str | None
    script: str
    encoding: str | None
    config: str | None
    channel: int | None
    audio_track: int | None
    max_wmer: float
    tier: str | None
    word_times: str | None
    join_seconds: float | None
    dev_share: float
    test_share: float
    audio_column: str | None
    text_column: str | None
    start_column: str | None
    end_column: str | None
    duration_column: str | None
    speaker_column: str | None
    recording_column: str | None
    id_column: str | None
    label_column: str | None
    keep_columns: list[str] | None
    metadata_file: str | None
    revision: str | None
    max_hours: float | None


def train(
    recipe: PathLike | Mapping[str, Any] | None = None,
    *,
    train: Sequence[PathLike | Dataset | DatasetDict | Mapping[str, Any]] | None = None,
    eval: Sequence[PathLike | Dataset | DatasetDict | Mapping[str, Any]] | None = None,
    output_dir: PathLike | None = None,
    model: PathLike | None = None,
    max_steps: int | None = None,
    learning_rate: float | None = None,
    batch_seconds: float | Literal["auto"] | None = None,
    callbacks: Sequence[TrainerCallback] = (),
    **recipe_keys: Any,
) -> TrainingRun:
    """Fine-tune a model, save it and evaluate it. If `output_dir` holds an unfinished run, resume that.

    Keywords override the recipe. A named keyword that is None leaves the recipe's value.

    Args:
        recipe: A YAML or JSON file of settings, or a dict of the same keys.
        train: The corpora to train on. Each is a path, a Hub id or a `datasets.Dataset` with audio and text.
            To give one a share or a name, wrap it in a dict: `{"path": corpus, "probability": 0.7}`.
        eval: The corpora to evaluate on, in the same form. By default, dev splits or held-out clips.
        output_dir: The folder for checkpoints, the model and its report.
        model: The checkpoint to start from, a folder or a Hub id. By default w2v-BERT 2.0.
        max_steps: The number of optimiser steps. By default it follows the hours of speech.
        learning_rate: The peak learning rate. By default it follows the model.
        batch_seconds: Seconds of padded audio in a batch, or "auto" for the most that fits.
        callbacks: transformers callbacks to add to the `Trainer`.
        **recipe_keys: Any other recipe key, or field of `transformers.TrainingArguments`.

    Returns:
        The run, with its `output_dir` and `metrics`.

    Raises:
        InputError: A setting or a corpus is wrong, or `output_dir` holds a run with other settings.
        OutOfMemoryError: The model or a batch does not fit on the device.
        DivergenceError: The gradients or the weights stopped being finite.
        HubUnreachableError: A model or a corpus had to be downloaded, and the Hub did not answer.

    Example:
        >>> clips = build_dataset("corpora/mgb3")
        >>> run = train(train=[clips["train"]], eval=[clips["dev"]], output_dir="runs/a", max_steps=500)
        >>> run.metrics["eval_wer"]
    """
    from klaam_pipeline.data.in_memory import make_recipe_with_datasets

    named = {
        "train": train,
        "eval": eval,
        "output_dir": output_dir,
        "model": model,
        "max_steps": max_steps,
        "learning_rate": learning_rate,
        "batch_seconds": batch_seconds,
    }
    overrides = {key: value for key, value in named.items() if value is not None} | recipe_keys
    settings = make_recipe_with_datasets(recipe, overrides)  # a typo is reported before torch loads
    from klaam_pipeline.training.run import run

    return run(settings, callbacks)


def evaluate(
    corpus: PathLike | Dataset | DatasetDict | None = None,
    *,
    model: PathLike | None = None,
    recipe: PathLike | None = None,
    data_root: PathLike | None = None,
    where: Where | None = None,
    group_by: Sequence[str] | None = None,
    split: str | None = None,
    output_dir: PathLike | None = None,
    normalization: str | None = None,
    protocol: str | None = None,
    lm: PathLike | Literal[False] | None = None,
    lm_weight: float | None = None,
    word_bonus: float | None = None,
    unknown_penalty: float | None = None,
    beam_size: int = 50,
    device: str | None = None,
    dtype: str = "float32",
    batch_seconds: float | None = None,
    target_lang: str | None = None,
    fast_path: bool | None = None,
    cache_dir: PathLike | None = None,
    include_trained: bool = False,
    overwrite: bool = False,
    **reading: Unpack[CorpusKeywords],
) -> Metrics | ClassificationMetrics:
    """Run a model on a corpus, and return its error rates, or a classifier's accuracy.

    Args:
        corpus: A path, a Hub id or a `datasets.Dataset` with audio and text.
        model: The folder or Hub id of a CTC model, Whisper or a classifier. With `recipe`, its run's.
        recipe: A recipe file or a run's folder, in place of `corpus`. Its evaluation is repeated: the same
            corpora, selection, groups and scoring rules, unless a keyword gives others.
        data_root: The folder that the recipe's corpus paths start from, if it does not say.
        where: The clips to score, such as `{"dialect": ["Najdi", "Hijazi"], "seconds": {"min": 2}}`.
        group_by: The columns to break the rates down by. "dialect" adds the key `by_dialect`.
        split: The split to score. By default dev, or the only one.
        output_dir: Where to write `metrics.json`, `hypotheses.jsonl` and `report.html`. By default nowhere.
        normalization: A text profile, such as "spoken", or "none". By default, the model's text profile.
        protocol: "mgb2", "mgb3" or "leaderboard", to score by those rules instead.
        lm: An ARPA language model, for beam search. By default the model's own. False decodes greedily.
        lm_weight, word_bonus, unknown_penalty, beam_size: The beam search's settings, as for `Recognizer`.
        device, batch_seconds, target_lang, fast_path: As for `Recognizer`.
        dtype: The precision. In float32, a score depends neither on the hardware nor on batching.
        cache_dir: Where the corpus is prepared. By default below `HF_HOME`.
        include_trained: Whether to score the clips that the model was trained on too.
        overwrite: Whether to replace files in `output_dir` that this package did not write, or that were
            edited.
        **reading: How to read the corpus, such as `text_column`, as for `build_dataset`.

    Returns:
        What `metrics.json` holds, such as `wer` and `cer`, or `accuracy`, as fractions.

    Raises:
        InputError: A setting, the corpus or the model is wrong.
        OutOfMemoryError: A batch does not fit on the device.
        HubUnreachableError: The model or the corpus had to be downloaded, and the Hub did not answer.

    Example:
        >>> evaluate("corpora/mgb3", model="runs/mgb3", split="dev")["wer"]
    """
    from klaam_pipeline.evaluation import evaluate as evaluation
    from klaam_pipeline.evaluation.settings import EvaluationSettings

    rules = workflows.chosen_rules(protocol, normalization)
    folder = Path(output_dir).expanduser() if output_dir else None
    decoding = DecodingOptions(
        lm=os.fspath(lm) if isinstance(lm, os.PathLike) else lm,
        lm_weight=lm_weight,
        word_bonus=word_bonus,
        unknown_penalty=unknown_penalty,
        beam_size=beam_size,
        device=device,
        dtype=dtype,
        batch_seconds=batch_seconds,
        target_lang=target_lang,
        fast_path=fast_path,
    )
    given = {"where": where, "group_by": group_by, "cache_dir": cache_dir, "data_root": data_root}
    settings = EvaluationSettings.of(corpus, recipe, model, split, CorpusOptions(**reading), given)
    settings = replace(settings, rules=rules or settings.rules)
    if folder:
        for_leaderboard = bool(settings.rules and settings.rules.protocol == "leaderboard")
        evaluation.require_free(folder, for_leaderboard=for_leaderboard, overwrite=overwrite)
    metrics = workflows.evaluate_model(settings, decoding, folder, include_trained=include_trained)
    return cast("Metrics", metrics)


def score(
    *,
    references: Sequence[str | Sequence[str]] | Path | Sequence[Path],
    hypotheses: Sequence[str] | Path,
    compare: Sequence[str] | Path | None = None,
    normalization: str | None = None,
    protocol: str | None = None,
    script: str = "auto",
    encoding: str | None = None,
    hypothesis_column: str | None = None,
    reference_column: str | None = None,
    split: str | None = None,
    group_by: Sequence[str] | None = None,
    task: str = "recognition",
    labels: Path | None = None,
) -> Metrics | ClassificationMetrics:
    """Return the error rates of hypotheses against references. It needs no audio and no model.

    Give both as lists of transcripts, which are paired in order, or both as files, which are paired by id.

    Args:
        references: A transcript for each utterance, or a list of them where there are several annotators.
            Or a `pathlib.Path` to a transcript file or a corpus, or a list with one for each annotator.
        hypotheses: A transcript for each utterance, or a `pathlib.Path` to a transcript file.
        compare: Another system's hypotheses, for a paired significance test.
        normalization: A text profile, such as "spoken", or "none". By default "default".
        protocol: "mgb2", "mgb3" or "leaderboard", to score by those rules instead.
        script: "buckwalter" or "native". By default it is detected.
        encoding: The files' encoding, where it is not UTF-8 or Windows-1256 and has no byte order mark.
        hypothesis_column, reference_column: The columns of text, where their names are not recognised.
        split: The split to score, where the references are a corpus. By default dev, or the only one.
        group_by: Columns of the files to break the rates down by.
        task: With "classification", both sides hold labels, and a hypothesis may be a score for each class.
        labels: A file that names the classes of those scores, in order.

    Returns:
        The error rates, such as `wer` and `cer`, as fractions, with their counts and confidence intervals.
        For classification, `accuracy`, macro `precision`, `recall` and `f1`, and with scores `cavg`.

    Raises:
        InputError: The two sides do not pair up, a file is malformed, or the references have no words.

    Example:
        >>> score(references=["نعم لا"], hypotheses=["نعم"])["wer"]
        0.5
    """
    from klaam_pipeline.scoring.protocols import ScoringRules
    from klaam_pipeline.scoring.score_files import score_files
    from klaam_pipeline.scoring.score_texts import score_texts

    require_choice("task", task, TASKS)
    reading: dict[str, Any] = {
        "encoding": encoding,
        "hypothesis_column": hypothesis_column,
        "reference_column": reference_column,
        "split": split,
        "group_by": group_by,
    }
    if not isinstance(hypotheses, Path):
        _refuse_given(reading | {"labels": labels}, "the hypotheses are not a file")
    if task == "classification":
        for_text = {"compare": compare, "normalization": normalization, "protocol": protocol}
        _refuse_given(for_text | {"script": script != "auto"}, "the task is classification")
        return cast("ClassificationMetrics", _score_labels(hypotheses, references, labels, reading))
    _refuse_given({"labels": labels}, "the task is not classification")
    rules = workflows.chosen_rules(protocol, normalization) or ScoringRules(None, "default")
    if not isinstance(hypotheses, Path):
        return cast("Metrics", score_texts(hypotheses, references, rules, script, compare))
    annotators = [references] if isinstance(references, Path | str) else list(references)
    files = [file for file in annotators if isinstance(file, Path)]
    if not files or len(files) < len(annotators) or not (compare is None or isinstance(compare, Path)):
        raise InputError("hypotheses is a file, so references and compare must be pathlib.Path objects too")
    return cast("Metrics", score_files(hypotheses, files, rules, script, compare, **reading))


def _score_labels(hypotheses: Any, references: Any, labels: Path | None, reading: dict[str, Any]) -> object:
    from klaam_pipeline.scoring.labels.score import score_label_files, score_label_lists

    if not isinstance(hypotheses, Path):
        return score_label_lists(hypotheses, references)
    files = references if isinstance(references, list | tuple) else [references]
    if len(files) != 1 or not isinstance(files[0], Path):
        raise InputError("a clip has one right label; give the references as one file, a pathlib.Path")
    return score_label_files(hypotheses, files[0], labels=labels, **reading)


def _refuse_given(keywords: Mapping[str, object], reason: str) -> None:
    for keyword, value in keywords.items():
        if value:
            raise InputError(f"{keyword} is given, but {reason}; remove it")
