"""The function behind each command. `transcribe`, `align` and `classify` have Recognizer and Classifier.

Each function imports what it needs, so that one that runs no model does not wait for torch.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from datasets import Dataset, DatasetDict
    from transformers import TrainerCallback

    from klaam_pipeline.config.recipe import Recipe
    from klaam_pipeline.config.selection import Where
    from klaam_pipeline.data.plan import Plan
    from klaam_pipeline.evaluation.audit.run import Audit
    from klaam_pipeline.evaluation.compare import Comparison
    from klaam_pipeline.evaluation.tune_lm import TuningResult
    from klaam_pipeline.exporting.run import Export
    from klaam_pipeline.lm.build import BuiltLM
    from klaam_pipeline.prepare.pseudo_label_folder import PseudoLabelManifest
    from klaam_pipeline.scoring.metrics_schema import ClassificationMetrics, Metrics
    from klaam_pipeline.training.result import TrainingRun

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Literal, Unpack, cast

from klaam_pipeline.config.options import (
    CorpusKeywords,
    CorpusOptions,
    DecodingKeywords,
    DecodingOptions,
    DType,
    ExportDType,
    PathLike,
    Protocol,
    ScoringNormalization,
    Script,
    TaskName,
)
from klaam_pipeline.config.settings import validate
from klaam_pipeline.errors import InputError
from klaam_pipeline.run_layout import REPORT_NAME

TUNING_BEAM_SIZE = 25


class _ReadingAndDecoding(CorpusKeywords, DecodingKeywords, total=False):
    """The keywords of a function that runs a model on a corpus."""


def prepare(
    source: str,
    output_dir: PathLike,
    *,
    split: str | None = None,
    min_seconds: float | None = None,
    max_seconds: float | None = None,
    num_workers: int | None = None,
    overwrite: bool = False,
    align_model: str | None = None,
    min_align_score: float = 0.0,
    dtype: DType | None = None,
    **reading: Unpack[CorpusKeywords],
) -> Path:
    """Cut a corpus into clips, write its report, and return the prepared folder."""
    from klaam_pipeline.prepare import build
    from klaam_pipeline.report.page import write_report

    if min_align_score and not align_model:
        raise InputError("--min_align_score needs scores; give --align_model too")
    if dtype and not align_model:
        raise InputError("--dtype is the precision of a model; give --align_model too")
    corpus = build.read_split(source, CorpusOptions(**reading), split)
    bounds = corpus.default_bounds.overridden(min_seconds, max_seconds)
    model_pass = None
    if align_model:
        from klaam_pipeline.inference.aligner import Aligner
        from klaam_pipeline.inference.decoder import load_acoustic_model
        from klaam_pipeline.prepare.model_pass import ModelPass

        model = load_acoustic_model(align_model, DecodingOptions(dtype=dtype or "float32"))
        model_pass = ModelPass(Aligner(model), min_align_score)
    folder = build.prepare(corpus, bounds, output_dir, None, num_workers, model_pass, overwrite=overwrite)
    if not (folder / REPORT_NAME).exists():  # it is there if nothing had to be cut
        write_report(folder)
    return folder


def audit(
    corpus: PathLike | Dataset | DatasetDict,
    output_dir: PathLike,
    *,
    model: PathLike | None = None,
    split: str | None = None,
    cache_dir: PathLike | None = None,
    overwrite: bool = False,
    **keywords: Unpack[_ReadingAndDecoding],
) -> Audit:
    """Find a corpus's doubtful clips, and list them in `audit.csv` and `report.html`, the worst first.

    Type the right text or DROP into the table's `correction` column, and give it as `corrections` to `train`,
    `evaluate` or `build_dataset`.

    Args:
        corpus: A path, a prepared folder, a Hub id or a `datasets.Dataset`.
        output_dir: The folder for the two files.
        model: A CTC model or Whisper. With one, each clip's text is also compared with what the model hears.
        split: The one split to audit. By default all are.
        cache_dir: Where the corpus is prepared. By default below `HF_HOME`.
        overwrite: Whether to replace an `audit.csv` that has been edited.
        **keywords: How to read the corpus, such as `text_column` or `corrections`, as for `build_dataset`.
            And how to decode, such as `device`, as for `Recognizer`. Here decoding is greedy by default.

    Returns:
        The number of `clips`, how many have each of the `problems`, and the `shifted_recordings`.

    Raises:
        InputError: A setting, the corpus or the model is wrong, or an edited file would be replaced.
        OutOfMemoryError: A batch does not fit on the device.
        HubUnreachableError: The model or the corpus had to be downloaded, and the Hub did not answer.

    Example:
        >>> audit("corpora/talks", "audit", model="runs/talks").problems
        {'poor_fit': 41, 'clipped': 3}
    """
    from klaam_pipeline.config.data_settings import CorpusEntry
    from klaam_pipeline.data.in_memory import as_corpus_path
    from klaam_pipeline.evaluation.audit.run import audit_corpus, require_free

    folder = Path(output_dir).expanduser()
    require_free(folder, overwrite=overwrite)
    reading, decoding = _split_keywords({"lm": False, **keywords})
    cache = os.fspath(cache_dir) if cache_dir else None
    entry = CorpusEntry(*as_corpus_path(corpus, cache), split, **asdict(reading))
    return audit_corpus(entry, folder, cache, os.fspath(model) if model else None, decoding)


def plan(recipe: Recipe, world_size: int = 1) -> Plan:
    """Return what a recipe would train on, without loading its model."""
    from klaam_pipeline.data.run_size import plan_run

    return plan_run(recipe, world_size)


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
    normalization: ScoringNormalization | None = None,
    protocol: Protocol | None = None,
    cache_dir: PathLike | None = None,
    include_trained: bool = False,
    overwrite: bool = False,
    **keywords: Unpack[_ReadingAndDecoding],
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
        cache_dir: Where the corpus is prepared. By default below `HF_HOME`.
        include_trained: Whether to score the clips that the model was trained on too.
        overwrite: Whether to replace files in `output_dir` that this package did not write, or that were
            edited.
        **keywords: How to read the corpus, such as `text_column`, as for `build_dataset`. And how to decode,
            such as `lm`, `beam_size` or `device`, as for `Recognizer`. Here `dtype` is "float32" by default,
            in which a score depends neither on the hardware nor on batching.

    Returns:
        What `metrics.json` holds, such as `wer` and `cer`, or `accuracy`, as fractions.

    Raises:
        InputError: A setting, the corpus or the model is wrong.
        OutOfMemoryError: A batch does not fit on the device.
        HubUnreachableError: The model or the corpus had to be downloaded, and the Hub did not answer.

    Example:
        >>> evaluate("corpora/mgb3", model="runs/mgb3", split="dev")["wer"]
    """
    from klaam_pipeline.evaluation.evaluate import EvaluationSettings, evaluate_model, require_free
    from klaam_pipeline.scoring.protocols import chosen_rules

    rules = chosen_rules(protocol, normalization)
    folder = Path(output_dir).expanduser() if output_dir else None
    reading, decoding = _split_keywords({"dtype": "float32", **keywords})
    given = {"where": where, "group_by": group_by, "cache_dir": cache_dir, "data_root": data_root}
    settings = EvaluationSettings.of(corpus, recipe, model, split, reading, given)
    settings = replace(settings, rules=rules or settings.rules)
    if folder:
        for_leaderboard = bool(settings.rules and settings.rules.protocol == "leaderboard")
        require_free(folder, for_leaderboard=for_leaderboard, overwrite=overwrite)
    return cast("Metrics", evaluate_model(settings, decoding, folder, include_trained=include_trained))


def tune(
    corpus: str,
    *,
    model: str,
    where: Where | None = None,
    split: str | None = None,
    normalization: ScoringNormalization | None = None,
    protocol: Protocol | None = None,
    cache_dir: str | None = None,
    include_trained: bool = False,
    overwrite: bool = False,
    **keywords: Unpack[_ReadingAndDecoding],
) -> TuningResult:
    """Find the best weights for a language model on a corpus, and save them with the model."""
    from klaam_pipeline.config.data_settings import CorpusEntry, DataSettings, default_name
    from klaam_pipeline.evaluation.evaluate import EvaluationSettings
    from klaam_pipeline.evaluation.tune_lm import tune_model
    from klaam_pipeline.scoring.protocols import chosen_rules

    reading, decoding = _split_keywords({"dtype": "float32", "beam_size": TUNING_BEAM_SIZE, **keywords})
    entry = CorpusEntry(corpus, default_name(corpus), split, where=where, **asdict(reading))
    data = DataSettings(eval=(entry,), cache_dir=cache_dir)
    settings = EvaluationSettings(data=data, model=model, rules=chosen_rules(protocol, normalization))
    return tune_model(settings, decoding, include_trained=include_trained, overwrite=overwrite)


def score(
    *,
    references: Sequence[str | Sequence[str]] | Path | Sequence[Path],
    hypotheses: Sequence[str] | Path,
    compare: Sequence[str] | Path | None = None,
    normalization: ScoringNormalization | None = None,
    protocol: Protocol | None = None,
    script: Script = "auto",
    encoding: str | None = None,
    hypothesis_column: str | None = None,
    reference_column: str | None = None,
    split: str | None = None,
    group_by: Sequence[str] | None = None,
    corrections: Path | None = None,
    task: TaskName = "recognition",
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
        encoding: The files' encoding, where it is not Unicode and is not guessed.
        hypothesis_column, reference_column: The columns of text, where their names are not recognised.
        split: The split to score, where the references are a corpus. By default dev, or the only one.
        group_by: Columns of the files to break the rates down by.
        corrections: An edited `audit.csv`, whose texts replace those of the references.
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
    from klaam_pipeline.scoring.protocols import ScoringRules, chosen_rules
    from klaam_pipeline.scoring.tasks import score_labels, score_transcripts

    validate("task", task, TaskName)
    validate("script", script, Script)
    reading: dict[str, Any] = {
        "encoding": encoding,
        "hypothesis_column": hypothesis_column,
        "reference_column": reference_column,
        "split": split,
        "group_by": group_by,
    }
    if not isinstance(hypotheses, Path):
        _refuse_given(
            reading | {"labels": labels, "corrections": corrections}, "the hypotheses are not a file"
        )
    if task == "classification":
        for_text = {"compare": compare, "normalization": normalization, "protocol": protocol}
        _refuse_given(
            for_text | {"script": script != "auto", "corrections": corrections}, "the task is classification"
        )
        return cast("ClassificationMetrics", score_labels(hypotheses, references, labels, reading))
    _refuse_given({"labels": labels}, "the task is not classification")
    rules = chosen_rules(protocol, normalization) or ScoringRules(None, "default")
    reading["corrections"] = corrections
    return cast("Metrics", score_transcripts(hypotheses, references, compare, rules, script, reading))


def compare(
    systems: Sequence[Path],
    *,
    reference: Path | None = None,
    group_by: Sequence[str] | None = None,
    normalization: ScoringNormalization | None = None,
    protocol: Protocol | None = None,
    output_dir: Path | None = None,
    overwrite: bool = False,
) -> Comparison:
    """Score several systems on the clips that all of them have, and write a report to any `output_dir`."""
    from klaam_pipeline.evaluation import comparison_page
    from klaam_pipeline.evaluation.compare import compare as compare_systems
    from klaam_pipeline.scoring.protocols import chosen_rules

    rules = chosen_rules(protocol, normalization)
    if output_dir:
        comparison_page.require_free(output_dir, overwrite=overwrite)
    comparison = compare_systems(systems, reference, rules, group_by or ())
    if output_dir:
        comparison_page.write_page(output_dir, comparison)
    return comparison


def label(
    audio: PathLike | Sequence[PathLike],
    *,
    model: PathLike,
    output_dir: PathLike,
    min_seconds: float = 0.3,
    max_seconds: float = 20.0,
    check_model: PathLike | None = None,
    dev: PathLike | None = None,
    exclude: PathLike | Sequence[PathLike] | None = None,
    audio_track: int | None = None,
    channel: int | None = None,
    window_seconds: float | None = None,
    cache_dir: PathLike | None = None,
    overwrite: bool = False,
    **decoding: Unpack[DecodingKeywords],
) -> PseudoLabelManifest | None:
    """Turn untranscribed recordings into a corpus of model-labelled clips. The same call resumes.

    Args:
        audio: One or more audio files, or folders of them.
        model: The teacher, a CTC model or Whisper: a folder or a Hub id.
        output_dir: The folder of the new corpus, which `train` takes as it is.
        min_seconds, max_seconds: The lengths of the shortest and the longest clip.
        check_model: A second model. Each clip gains the CER between its text and the teacher's.
        dev: A transcribed corpus, whose dev split suggests a confidence threshold. It is also excluded.
        exclude: One or more corpora, whose dev and test recordings are not labelled.
        audio_track: The track of a video that has several, counted from 1. By default the Arabic one.
        channel: The channel to label, from 1. By default each side of a call, and other stereo mixed.
        window_seconds: The length of the windows that the teacher hears, as for `Recognizer`.
        cache_dir: Where the clips of `dev` and `exclude` are prepared. By default below `HF_HOME`.
        overwrite: Whether to replace labels that have other settings, and files that were edited.
        **decoding: How to decode, such as `lm` or `device`, as for `Recognizer`.

    Returns:
        The corpus's `clips`, `seconds`, `rejected` rows by reason, and `suggested_threshold`. Under a
        launcher, only the first rank gets them, and the others get None.

    Raises:
        InputError: A setting or a model is wrong, or `output_dir` holds something else.
        OutOfMemoryError: A batch does not fit on the device.

    Example:
        >>> label("archive", model="runs/mgb5", dev="corpora/mgb5", output_dir="corpora/archive").clips
    """
    from klaam_pipeline.audio.ffmpeg import track_specifier
    from klaam_pipeline.prepare.slicing import Bounds
    from klaam_pipeline.pseudo_labels import run

    options = run.LabelOptions(
        model=os.fspath(model),
        decoding=DecodingOptions(window_seconds=window_seconds, **cast(Any, decoding)),
        bounds=Bounds(min_seconds, max_seconds),
        check_model=os.fspath(check_model) if check_model else None,
        track=track_specifier(CorpusOptions(audio_track=audio_track).audio_track),
        channel=CorpusOptions(channel=channel).channel,
        dev=os.fspath(dev) if dev else None,
        exclude=_as_paths(exclude or ()),
        cache_dir=os.fspath(cache_dir) if cache_dir else None,
        overwrite=overwrite,
    )
    files = [Path(path).expanduser() for path in _as_paths(audio)]
    return run.label(files, Path(output_dir).expanduser(), options)


def build_lm(
    sources: PathLike | Sequence[PathLike],
    output: PathLike,
    *,
    order: int = 4,
    split: str = "train",
    where: Where | None = None,
    normalization: ScoringNormalization | None = None,
    prune: bool = True,
    overwrite: bool = False,
    **reading: Unpack[CorpusKeywords],
) -> BuiltLM:
    """Build an n-gram language model, without the text that any of its sources is scored on.

    Args:
        sources: One or more text files with a sentence on each line, corpora, Hub ids or runs.
        output: The `.arpa` or `.arpa.gz` file to write.
        order: The length of the longest n-grams, from 2 to 6.
        split: The split of each corpus to learn.
        where: The clips whose text is learnt, such as `{"dialect": "Najdi"}`.
        normalization: The speech model's text profile. By default that of a run among the sources, or else
            "spoken".
        prune: Whether to drop the long n-grams that occur once.
        overwrite: Whether to replace a file that this package did not write, or that was edited.
        **reading: How to read the corpora, such as `text_column`, as for `build_dataset`.

    Returns:
        The `file`, and its numbers of `ngrams`, `words` and `sentences`.

    Raises:
        InputError: A source cannot be read or has too many words, or `output` is someone's file.

    Example:
        >>> lm = build_lm(["corpora/mgb3", "news.txt"], "arabic.arpa.gz")
        >>> Recognizer("runs/mgb3", lm=lm.file)
    """
    from klaam_pipeline.lm.build import build_language_model

    return build_language_model(
        _as_paths(sources),
        Path(output).expanduser(),
        CorpusOptions(**reading),
        order=order,
        split=split,
        normalization=normalization,
        where=where,
        prune=prune,
        overwrite=overwrite,
    )


def export(
    model: PathLike,
    output_dir: PathLike,
    *,
    dtype: ExportDType = "float32",
    target_lang: str | None = None,
    overwrite: bool = False,
) -> Export:
    """Write a CTC model as ONNX, with its tokens and its language model. It then decodes without torch.

    Args:
        model: A run, or any model fine-tuned for CTC: a folder or a Hub id.
        output_dir: The folder to write. `Recognizer`, `evaluate` and `label` take it as a model.
        dtype: "float32", or "int8" for a smaller and faster model whose transcripts differ a little.
        target_lang: The language adapter of an MMS model. By default Arabic.
        overwrite: Whether to replace files that this package did not write, or that were edited.

    Returns:
        The `folder`, the `megabytes` of its weights, and their `difference` from the model on speech.

    Raises:
        InputError: The model is no CTC model, the export disagrees with it, or `output_dir` is in use.
        HubUnreachableError: The model had to be downloaded, and the Hub did not answer.

    Example:
        >>> exported = export("runs/mgb3", "models/mgb3", dtype="int8")
        >>> Recognizer(exported.folder).transcribe("episode.mp3").text
    """
    validate("dtype", dtype, ExportDType)
    from klaam_pipeline.exporting.run import export_model

    folder = Path(output_dir).expanduser()
    return export_model(os.fspath(model), folder, dtype, target_lang, overwrite=overwrite)


def push(
    folder: PathLike,
    repo_id: str,
    *,
    public: bool = False,
    with_lm: bool = False,
    license: str | None = None,
    hub_revision: str | None = None,
    repo_type: Literal["model", "dataset"] | None = None,
    dry_run: bool = False,
) -> str:
    """Upload a prepared dataset or a finished run to the Hugging Face Hub, with a card.

    Args:
        folder: The output folder of `prepare`, `build_dataset` or `train`.
        repo_id: The repository, as `owner/name`.
        public: Whether the repository may be public. Most corpora may not be shared.
        with_lm: Whether a public repository may hold the language model, whose n-grams are the corpus's text.
        license: The Hub's name for the licence, such as "cc-by-4.0".
        hub_revision: The branch, which is created if need be. By default main.
        repo_type: What to push, from a folder that holds both.
        dry_run: Whether only to say what would be sent. That needs no token and no network.

    Returns:
        A text that says what was sent and where, or for a dry run the card and the files.

    Raises:
        InputError: The folder holds neither, the token is refused, or the repository is public unasked.
        HubUnreachableError: The Hub did not answer.

    Example:
        >>> print(push("runs/mgb3", "me/egyptian", license="apache-2.0", dry_run=True))
    """
    from klaam_pipeline.hub.push import push as push_folder

    folder = Path(folder).expanduser()
    return push_folder(
        folder, repo_id, public, license, dry_run, hub_revision, with_lm=with_lm, kind=repo_type
    )


def report(folder: Path, *, overwrite: bool = False) -> Path:
    """Write a folder's report.html again, and return it."""
    from klaam_pipeline.report.page import write_report
    from klaam_pipeline.storage.outputs import require_replaceable

    require_replaceable([folder / REPORT_NAME], overwrite=overwrite)
    return write_report(folder)


def _split_keywords(keywords: Mapping[str, Any]) -> tuple[CorpusOptions, DecodingOptions]:
    decoding = {key: value for key, value in keywords.items() if key in DecodingKeywords.__annotations__}
    reading = {key: value for key, value in keywords.items() if key not in decoding}
    return CorpusOptions(**reading), DecodingOptions(**decoding)


def _as_paths(paths: PathLike | Sequence[PathLike]) -> list[str]:
    return [os.fspath(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]


def _refuse_given(keywords: Mapping[str, object], reason: str) -> None:
    for keyword, value in keywords.items():
        if value:
            raise InputError(f"{keyword} is given, but {reason}; remove it")
