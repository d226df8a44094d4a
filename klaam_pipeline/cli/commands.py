"""What each command calls and prints. Each imports what it needs, so that --help is instant."""

import json
import logging
from argparse import Namespace
from collections.abc import Mapping
from dataclasses import asdict, fields, replace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from klaam_pipeline import api, workflows
from klaam_pipeline.config.options import CorpusOptions, DecodingOptions
from klaam_pipeline.config.recipe import CorpusEntry, default_name
from klaam_pipeline.errors import InputError
from klaam_pipeline.run_layout import REJECTED_NAME, REPORT_NAME

if TYPE_CHECKING:
    from klaam_pipeline.cli.outputs import Outputs
    from klaam_pipeline.inference.recognizer import Recognizer

logger = logging.getLogger(__name__)

Options = TypeVar("Options", CorpusOptions, DecodingOptions)


def demo(arguments: Namespace) -> None:
    from klaam_pipeline.demo.run import run_demo

    print(run_demo(arguments.output_dir, arguments.flags))


def prepare(arguments: Namespace) -> None:
    from klaam_pipeline.prepare import prepared_folder, summary

    if arguments.min_align_score and not arguments.align_model:
        raise InputError("--min_align_score needs scores; give --align_model too")
    if arguments.dtype and not arguments.align_model:
        raise InputError("--dtype is the precision of a model; give --align_model too")
    folder = workflows.prepare_corpus(
        arguments.source,
        arguments.output_dir,
        _options(CorpusOptions, arguments),
        split=arguments.split,
        min_seconds=arguments.min_seconds,
        max_seconds=arguments.max_seconds,
        num_workers=arguments.num_workers,
        overwrite=arguments.overwrite,
        align_model=arguments.align_model,
        align_dtype=arguments.dtype or "float32",
        min_align_score=arguments.min_align_score,
    )
    print("\n\n".join([summary.describe(folder), *summary.describe_categories(folder, arguments.group_by)]))
    if arguments.strict and prepared_folder.read_rejections(folder):
        raise InputError(f"{folder / REJECTED_NAME}: lists rejected rows; fix them, or leave out --strict")


def plan(arguments: Namespace) -> None:
    from klaam_pipeline.config.load import load_recipe

    recipe = load_recipe(arguments.recipe, arguments.flags)
    planned = workflows.plan_run(recipe, arguments.world_size)
    print(_as_json(asdict(planned)) if arguments.json else planned)


def train(arguments: Namespace) -> None:
    from klaam_pipeline.config.load import load_recipe

    recipe = load_recipe(arguments.recipe, arguments.flags)  # a typo is reported before torch loads
    from klaam_pipeline.training.run import run

    run(recipe)


def evaluate(arguments: Namespace) -> None:
    metrics = api.evaluate(
        arguments.source,
        model=arguments.model,
        recipe=arguments.recipe,
        data_root=arguments.data_root,
        where=arguments.where,
        group_by=arguments.group_by,
        split=arguments.split,
        output_dir=arguments.output_dir,
        protocol=arguments.protocol,
        normalization=arguments.normalization,
        cache_dir=arguments.cache_dir,
        include_trained=arguments.include_trained,
        overwrite=arguments.overwrite,
        **_keywords(DecodingOptions, arguments),
        **_keywords(CorpusOptions, arguments),
    )
    print(f"{_describe(metrics)}\n\nThe report is {arguments.output_dir / REPORT_NAME}")


def tune(arguments: Namespace) -> None:
    reading = _keywords(CorpusOptions, arguments)
    source = arguments.source
    entry = CorpusEntry(source, default_name(source), arguments.split, where=arguments.where, **reading)
    decoding = _options(DecodingOptions, arguments)
    rules = workflows.chosen_rules(arguments.protocol, arguments.normalization)
    result = workflows.tune_language_model(
        entry,
        arguments.model,
        decoding,
        rules,
        arguments.cache_dir,
        include_trained=arguments.include_trained,
        overwrite=arguments.overwrite,
    )
    print(result)


def score(arguments: Namespace) -> None:
    metrics = api.score(
        references=arguments.reference,
        hypotheses=arguments.hypothesis,
        compare=arguments.compare,
        protocol=arguments.protocol,
        normalization=arguments.normalization,
        script=arguments.script,
        encoding=arguments.encoding,
        hypothesis_column=arguments.hypothesis_column,
        reference_column=arguments.reference_column,
        split=arguments.split,
        group_by=arguments.group_by,
        task=arguments.task,
        labels=arguments.labels,
    )
    print(_as_json(metrics) if arguments.json else _describe(metrics))


def transcribe(arguments: Namespace) -> None:
    outputs = _outputs(arguments.audio, arguments)
    if arguments.output_dir:
        outputs.skip_finished(_identify_decoding(arguments))
    if outputs.files:
        outputs.write_all(_recognizer(arguments).transcribe_all(outputs.files))


def compare(arguments: Namespace) -> None:
    from klaam_pipeline.evaluation import comparison_page
    from klaam_pipeline.evaluation.compare import compare

    rules = workflows.chosen_rules(arguments.protocol, arguments.normalization)
    if arguments.output_dir:
        comparison_page.require_free(arguments.output_dir, overwrite=arguments.overwrite)
    comparison = compare(arguments.systems, arguments.reference, rules, arguments.group_by or ())
    print(_as_json(comparison.results) if arguments.json else comparison_page.describe(comparison.results))
    if arguments.output_dir:
        logger.info("The report is %s", comparison_page.write_page(arguments.output_dir, comparison))


def label(arguments: Namespace) -> None:
    from klaam_pipeline.prepare.slicing import Bounds
    from klaam_pipeline.pseudo_labels import run

    options = run.LabelOptions(
        model=arguments.model,
        decoding=_options(DecodingOptions, arguments),
        bounds=Bounds(arguments.min_seconds, arguments.max_seconds),
        check_model=arguments.check_model,
        track=_track(arguments),
        dev=arguments.dev,
        exclude=arguments.exclude or (),
        cache_dir=arguments.cache_dir,
        overwrite=arguments.overwrite,
    )
    manifest = run.label(arguments.audio, arguments.output_dir, options)
    if manifest:
        print(run.describe(arguments.output_dir, manifest))
        if arguments.strict and "corrupt_audio" in manifest.rejected:
            raise InputError("some recordings could not be read; mend them, or leave out --strict")


def classify(arguments: Namespace) -> None:
    from klaam_pipeline.cli.label_output import write_labels
    from klaam_pipeline.evaluation.classify_files import classify_files, classify_prepared, find_inputs
    from klaam_pipeline.inference.classifier_model import ClassifierModel
    from klaam_pipeline.storage.outputs import require_replaceable

    track = _track(arguments)
    files, prepared_folders = find_inputs(arguments.audio)
    require_replaceable(filter(None, [arguments.output]), overwrite=arguments.overwrite)
    model = ClassifierModel(arguments.model, _options(DecodingOptions, arguments))
    of_clips = (row for folder in prepared_folders for row in classify_prepared(model, folder))
    write_labels(
        chain(classify_files(model, files, track), of_clips), arguments.output, as_json=arguments.json
    )


def align(arguments: Namespace) -> None:
    from klaam_pipeline.corpora.parsing.plain_text import read_text

    if not arguments.audio.is_file():
        raise InputError(f"{arguments.audio}: file not found; give one recording, and then its text")
    outputs = _outputs([arguments.audio], arguments, keep=arguments.text)
    outputs.require_replaceable()
    text = "\n".join(read_text(arguments.text, arguments.script, encoding=arguments.encoding))
    alignment = _recognizer(arguments).align(
        arguments.audio, text, max_seconds=arguments.max_seconds, min_score=arguments.min_align_score
    )
    if unspoken := [utterance for utterance in alignment.utterances if not utterance.is_spoken]:
        message = "%s: %d utterances seem never to be spoken, such as %r; JSON lines mark them with _skipme"
        logger.warning(message, arguments.text, len(unspoken), unspoken[0].text[:80])
    outputs.write_all([(arguments.audio, alignment)])


def lm(arguments: Namespace) -> None:
    model = workflows.build_language_model(
        arguments.sources,
        arguments.output,
        _options(CorpusOptions, arguments),
        order=arguments.order,
        split=arguments.split,
        normalization=arguments.normalization,
        where=arguments.where,
        prune=arguments.prune,
        overwrite=arguments.overwrite,
    )
    sizes = [f"{len(level.words):,} {order}-grams" for order, level in enumerate(model.levels, start=1)]
    print(
        f"{arguments.output}: {', '.join(sizes)}, from {model.words:,} words in {model.sentences:,} sentences"
    )


def push(arguments: Namespace) -> None:
    from klaam_pipeline.hub.push import push

    print(
        push(
            arguments.folder,
            arguments.repo_id,
            arguments.public,
            arguments.license,
            arguments.dry_run,
            arguments.hub_revision,
            with_lm=arguments.with_lm,
            kind=arguments.repo_type,
        )
    )


def cache(arguments: Namespace) -> None:
    from klaam_pipeline.storage import cache_cleanup
    from klaam_pipeline.storage.cache import cache_folder

    root = cache_folder(arguments.cache_dir)
    unused_days = 0.0 if arguments.remove_all else arguments.unused_days
    chosen = cache_cleanup.choose(root, arguments.remove or (), unused_days)
    kept = []
    for folder in chosen:
        if cache_cleanup.remove(root, folder.name):
            logger.info("Removed %s", folder.name)
        else:
            kept.append(folder.name)
    folders = cache_cleanup.list_folders(root)
    print(
        _as_json([asdict(folder) for folder in folders])
        if arguments.json
        else cache_cleanup.describe(root, folders)
    )
    if kept and arguments.remove:
        raise InputError(
            f"{', '.join(kept)}: is in use, and was not removed; finish or delete the run that uses it"
        )


def report(arguments: Namespace) -> None:
    from klaam_pipeline.report.page import write_report
    from klaam_pipeline.storage.outputs import require_replaceable

    require_replaceable([arguments.folder / REPORT_NAME], overwrite=arguments.overwrite)
    print(write_report(arguments.folder))


def _track(arguments: Namespace) -> str:
    from klaam_pipeline.audio.tracks import track_specifier

    return track_specifier(CorpusOptions(audio_track=arguments.audio_track).audio_track)


def _describe(metrics: Mapping[str, Any]) -> str:
    from klaam_pipeline.scoring import summary
    from klaam_pipeline.scoring.labels import summary as label_summary

    return label_summary.describe(metrics) if "accuracy" in metrics else summary.describe(metrics)


def _outputs(paths: list[Path], arguments: Namespace, keep: Path | None = None) -> "Outputs":
    from klaam_pipeline.cli.outputs import Outputs

    if arguments.ctm_channel is not None and arguments.format != "ctm":
        raise InputError("--ctm_channel is a field of CTM; give --format ctm too")
    channel = arguments.ctm_channel or "1"
    return Outputs(
        paths, arguments.format, arguments.output_dir, keep, channel, overwrite=arguments.overwrite
    )


def _identify_decoding(arguments: Namespace) -> dict[str, Any]:
    """Return all that decides a recording's transcript."""
    from klaam_pipeline.inference.model_identity import identify_model, language_model_files
    from klaam_pipeline.storage.fingerprints import digest_file

    decoding = _options(DecodingOptions, arguments)
    return {
        **asdict(replace(decoding, device=None, batch_seconds=None, fast_path=None)),
        "model": identify_model(arguments.model),
        "lm": list(map(digest_file, language_model_files(arguments.model, decoding))),
        "audio_track": arguments.audio_track,
    }


def _recognizer(arguments: Namespace) -> "Recognizer":
    from klaam_pipeline.inference.recognizer import Recognizer

    decoding = _keywords(DecodingOptions, arguments)
    return Recognizer(arguments.model, audio_track=arguments.audio_track, **decoding)


def _keywords(options_class: type[Options], arguments: Namespace) -> dict[str, Any]:
    """Return the values of those fields of `options_class` that the command has as flags."""
    names = [field.name for field in fields(options_class)]
    return {name: getattr(arguments, name) for name in names if name in arguments}


def _options(options_class: type[Options], arguments: Namespace) -> Options:
    return options_class(**_keywords(options_class, arguments))


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, indent=2)
