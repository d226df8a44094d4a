"""Build an ARPA file from text files, corpora and runs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from klaam_pipeline.config.data_settings import TextSettings
from klaam_pipeline.config.load import load_recipe
from klaam_pipeline.config.options import CorpusOptions
from klaam_pipeline.config.selection import Where
from klaam_pipeline.corpora.corrections import Corrections
from klaam_pipeline.corpora.splits import canonical_split
from klaam_pipeline.data.load import run_text
from klaam_pipeline.data.targets import text_edits
from klaam_pipeline.errors import InputError
from klaam_pipeline.lm import arpa, kneser_ney
from klaam_pipeline.lm.profile import record_of, record_profile
from klaam_pipeline.lm.sentences import (
    SHORTEST_PASSAGE,
    HeldOutText,
    read_held_out,
    read_sentences,
    require_within_limit,
)
from klaam_pipeline.run_layout import RECIPE_NAME, is_run
from klaam_pipeline.scoring.protocols import ScoringRules
from klaam_pipeline.storage.outputs import require_replaceable


@dataclass(frozen=True, kw_only=True)
class BuiltLM:
    """A language model that has been written. As a string, it is a summary for the terminal.

    Attributes:
        file: The ARPA file.
        ngrams: The number of its 1-grams, its 2-grams, and so on.
        words, sentences: How much text it learnt from.
    """

    file: Path
    ngrams: list[int]
    words: int
    sentences: int

    def __str__(self) -> str:
        sizes = ", ".join(f"{count:,} {order}-grams" for order, count in enumerate(self.ngrams, start=1))
        return f"{self.file}: {sizes}, from {self.words:,} words in {self.sentences:,} sentences"


def build_language_model(
    sources: Sequence[str],
    output: Path,
    options: CorpusOptions,
    *,
    order: int,
    split: str,
    normalization: str | None,
    where: Where | None = None,
    prune: bool = True,
    overwrite: bool = False,
) -> BuiltLM:
    """Estimate an n-gram model from text files, corpora and runs, and write it as an ARPA file."""
    require_replaceable([output, record_of(output)], overwrite=overwrite)
    require_within_limit(sources)
    rules = _language_model_rules(sources, normalization)
    model = kneser_ney.estimate(_read_sentences(sources, split, options, where, rules), order, prune=prune)
    arpa.write(model, output)
    record_profile(output, rules.normalization)
    ngrams = [len(level.words) for level in model.levels]
    return BuiltLM(file=output, ngrams=ngrams, words=model.words, sentences=model.sentences)


def _language_model_rules(sources: Sequence[str], normalization: str | None) -> ScoringRules:
    """Return the profile and the edits of the runs among the sources, or else those of a default run."""
    runs = [path for source in sources if is_run(path := Path(source).expanduser())]
    recipes: list[TextSettings] = [load_recipe(run / RECIPE_NAME) for run in runs] or [TextSettings()]
    rules = {
        ScoringRules(None, normalization or recipe.normalization, text_edits(recipe)) for recipe in recipes
    }
    if len(rules) == 1:
        return rules.pop()
    if normalization:
        return ScoringRules(None, normalization)
    names = "; ".join(sorted(rule.name for rule in rules))
    raise InputError(f"the runs normalise their text differently ({names}); choose with --normalization")


def _read_sentences(
    sources: Sequence[str], split: str, options: CorpusOptions, where: Where | None, rules: ScoringRules
) -> Iterator[str]:
    """Yield the normalised sentences of each source, without the text that any of them is scored on."""
    # A run's text comes with its replacements made.
    rules_for_run = replace(rules, edits=replace(rules.edits, replacements=()))
    run_texts: dict[str, list[str]] = {}
    corrections = Corrections(options.corrections) if options.corrections else None
    learnt_split = canonical_split(split)
    held_out_splits = {"dev", "test"} - {learnt_split}
    corrected = (
        [row.text for row in corrections.rows if row.text and row.split in held_out_splits]
        if corrections
        else []
    )
    held_out = {text for text in map(rules, corrected) if len(text.split()) >= SHORTEST_PASSAGE}
    for source in sources:
        if is_run(path := Path(source).expanduser()):
            trained, scored = run_text(path, where)
            run_texts[source] = list(map(rules_for_run, trained))
            held_out |= set(map(rules_for_run, scored)).difference(run_texts[source])
        else:  # a short sentence, such as a greeting, is in any text by chance
            texts = map(rules, read_held_out(source, split, options))
            held_out |= {text for text in texts if len(text.split()) >= SHORTEST_PASSAGE}
    held_out_text = HeldOutText(held_out)
    for source in sources:
        if source in run_texts:
            yield from run_texts[source]
        else:
            yield from held_out_text.remove_from(
                map(rules, read_sentences(source, split, options, where, corrections)), source
            )
    if corrections:
        corrections.report([learnt_split])
