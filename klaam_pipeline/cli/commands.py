"""What each command calls and prints. Each imports what it needs, so --help is instant."""

import json
import sys
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import asdict, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from klaam_pipeline.config.options import CorpusOptions, DecodingOptions
from klaam_pipeline.config.recipe import DEFAULT_BATCH_SECONDS, CorpusEntry, Recipe
from klaam_pipeline.errors import InputError
from klaam_pipeline.run_layout import REPORT_NAME

if TYPE_CHECKING:
    from klaam_pipeline.data.clip_set import ClipSet
    from klaam_pipeline.inference.decoder import Decoder
    from klaam_pipeline.scoring.protocols import ScoringRules

Options = TypeVar("Options", CorpusOptions, DecodingOptions)


def demo(arguments: Namespace) -> None:
    from klaam_pipeline.demo.run import run_demo

    print(run_demo(arguments.output_dir, arguments.flags))


def prepare(arguments: Namespace) -> None:
    from klaam_pipeline.clips import build, prepared_folder, summary
    from klaam_pipeline.clips.model_pass import ModelPass
    from klaam_pipeline.report.page import write_report

    if arguments.min_align_score and not arguments.align_model:
        raise InputError("--min_align_score needs scores; give --align_model too")
    if arguments.dtype and not arguments.align_model:
        raise InputError("--dtype is the precision of a model; give --align_model too")
    corpus = build.read_split(arguments.source, _options(CorpusOptions, arguments), arguments.split)
    bounds = corpus.default_bounds.overridden(arguments.min_seconds, arguments.max_seconds)
    aligning = None
    if arguments.align_model:
        from klaam_pipeline.inference.acoustic_model import AcousticModel
        from klaam_pipeline.inference.alignment.aligner import Aligner

        model = AcousticModel(arguments.align_model, DecodingOptions(dtype=arguments.dtype or "float32"))
        aligning = ModelPass(Aligner(model), arguments.min_align_score)
    folder = build.prepare(corpus, bounds, arguments.output_dir, None, arguments.num_workers, aligning)
    print(summary.describe(folder))
    if not (folder / REPORT_NAME).exists():  # it is there if nothing had to be cut
        write_report(folder)
    if arguments.strict and prepared_folder.read_rejections(folder):
        raise InputError(
            f"{folder / prepared_folder.REJECTED_NAME}: lists rejected rows; mend them, or leave out --strict"
        )


def plan(arguments: Namespace) -> None:
    from klaam_pipeline.config.load import load_recipe
    from klaam_pipeline.data.filters import select_trainable
    from klaam_pipeline.data.load import load_data
    from klaam_pipeline.data.plan import make_schedule, summarize
    from klaam_pipeline.frames import wav2vec2_frames

    recipe = load_recipe(arguments.recipe, arguments.flags)
    corpora, _ = select_trainable(load_data(recipe)[0], recipe, wav2vec2_frames)
    batch_seconds = recipe.batch_seconds
    if batch_seconds == "auto":
        batch_seconds = DEFAULT_BATCH_SECONDS
        print(f"Only train can find batch_seconds; this plan assumes {batch_seconds:g}", file=sys.stderr)
    schedule = make_schedule(recipe, corpora, arguments.world_size, batch_seconds)
    planned = summarize(schedule, corpora, arguments.world_size)
    print(_as_json(asdict(planned)) if arguments.json else planned)


def train(arguments: Namespace) -> None:
    from klaam_pipeline.config.load import load_recipe

    recipe = load_recipe(arguments.recipe, arguments.flags)  # a typo is reported before torch loads
    from klaam_pipeline.training.run import run

    run(recipe)


def evaluate(arguments: Namespace) -> None:
    from klaam_pipeline.evaluation import evaluate
    from klaam_pipeline.report.page import write_report
    from klaam_pipeline.scoring.summary import describe

    evaluate.require_free(arguments.output_dir)
    results = evaluate.evaluate(*_decoder_and_corpus(arguments), arguments.output_dir)
    print(f"{describe(results)}\n\nThe report is {write_report(arguments.output_dir)}")


def tune(arguments: Namespace) -> None:
    from klaam_pipeline.evaluation import tune_lm

    print(tune_lm.tune(*_decoder_and_corpus(arguments), Path(arguments.lm)))


def score(arguments: Namespace) -> None:
    from klaam_pipeline.scoring.protocols import ScoringRules
    from klaam_pipeline.scoring.score_files import score_files
    from klaam_pipeline.scoring.summary import describe

    rules = ScoringRules(arguments.protocol, arguments.normalization or "default")
    results = score_files(
        arguments.hypothesis, arguments.reference, rules, arguments.script, arguments.compare
    )
    print(_as_json(results) if arguments.json else describe(results))


def transcribe(arguments: Namespace) -> None:
    from klaam_pipeline.cli.outputs import Outputs

    outputs = Outputs(arguments.audio, arguments.format, arguments.output_dir)
    from klaam_pipeline.inference.recognizer import Recognizer

    recognizer = Recognizer(arguments.model, **asdict(_options(DecodingOptions, arguments)))
    outputs.write_all(recognizer.transcribe_all(outputs.files))


def align(arguments: Namespace) -> None:
    from klaam_pipeline.cli.outputs import Outputs
    from klaam_pipeline.corpora.parsing.plain_text import read_text
    from klaam_pipeline.inference.recognizer import Recognizer

    if not arguments.audio.is_file():
        raise InputError(f"{arguments.audio}: is no file; give one recording, and then its text")
    outputs = Outputs([arguments.audio], arguments.format, arguments.output_dir, keep=arguments.text)
    text = "\n".join(read_text(arguments.text, arguments.script))
    recognizer = Recognizer(arguments.model, **asdict(_options(DecodingOptions, arguments)))
    outputs.write_all(
        [(arguments.audio, recognizer.align(arguments.audio, text, max_seconds=arguments.max_seconds))]
    )


def lm(arguments: Namespace) -> None:
    from klaam_pipeline.data.load import training_text
    from klaam_pipeline.lm import arpa, kneser_ney, sentences
    from klaam_pipeline.run_layout import is_run
    from klaam_pipeline.scoring.protocols import ScoringRules

    rules, options = ScoringRules(None, arguments.normalization), _options(CorpusOptions, arguments)
    arpa.require_replaceable(arguments.output)

    def texts_of(source: str) -> Sequence[str]:
        if is_run(Path(source).expanduser()):
            return training_text(Path(source).expanduser())
        return sentences.read_sentences(source, arguments.split, options)

    texts = (text for source in arguments.sources for text in texts_of(source))
    model = kneser_ney.estimate(map(rules, texts), arguments.order)
    arpa.write(model, arguments.output)
    sizes = ", ".join(f"{len(level.words):,} {n}-grams" for n, level in enumerate(model.levels, start=1))
    print(f"{arguments.output}: {sizes}, from {model.words:,} words in {model.sentences:,} sentences")


def push(arguments: Namespace) -> None:
    from klaam_pipeline.hub.push import push

    print(push(arguments.folder, arguments.repo_id, arguments.public, arguments.license, arguments.dry_run))


def report(arguments: Namespace) -> None:
    from klaam_pipeline.report.page import write_report

    print(write_report(arguments.folder))


def _decoder_and_corpus(arguments: Namespace) -> tuple["Decoder", "ClipSet", "ScoringRules"]:
    from klaam_pipeline.config.recipe import default_name
    from klaam_pipeline.data.load import load_for_scoring
    from klaam_pipeline.inference.decoder import Decoder
    from klaam_pipeline.scoring.protocols import ScoringRules

    options = asdict(_options(CorpusOptions, arguments))
    entry = CorpusEntry(arguments.source, default_name(arguments.source), arguments.split, **options)
    corpus = load_for_scoring(entry, Recipe(cache_dir=arguments.cache_dir))
    decoder = Decoder(arguments.model, _options(DecodingOptions, arguments))
    chosen = arguments.protocol or arguments.normalization
    return (
        decoder,
        corpus,
        ScoringRules(arguments.protocol, arguments.normalization or "default")
        if chosen
        else decoder.model.rules,
    )


def _options(kind: type[Options], arguments: Namespace) -> Options:
    return kind(**{f.name: getattr(arguments, f.name) for f in fields(kind) if f.name in arguments})


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, indent=2)
