"""Compare a command with the run that it would resume, and describe what has changed."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

from klaam_pipeline.config.load import absolute_if_local
from klaam_pipeline.config.recipe import Recipe
from klaam_pipeline.config.settings import OnResume, setting_fields
from klaam_pipeline.config.training_arguments import ARGUMENTS_IGNORED_ON_RESUME, ARGUMENTS_REFUSED_ON_RESUME
from klaam_pipeline.data.targets import TargetKind, read_vocabulary_file, target_kind
from klaam_pipeline.training.checkpoints.run_record import (
    CorpusRecord,
    RunRecord,
    RunSettings,
    written_values,
)


def _keys_that_are(rule: OnResume) -> frozenset[str]:
    return frozenset(key.name for key in setting_fields(Recipe) if key.metadata["on_resume"] is rule)


# A key that is in neither set may change, if resume_from_checkpoint confirms it.
IGNORED_ON_RESUME = _keys_that_are(OnResume.IGNORED) | ARGUMENTS_IGNORED_ON_RESUME | {"dataset_options"}
MUST_MATCH = _keys_that_are(OnResume.REFUSED) | ARGUMENTS_REFUSED_ON_RESUME
_PRECISION_KEYS = frozenset({"dtype", "bf16", "fp16"})
_SCHEDULERS_THAT_STORE_THE_RATE = ("reduce_lr_on_plateau", "greedy")


@dataclass(frozen=True, kw_only=True)
class Changes:
    """What differs from an earlier run, as phrases for a message."""

    forbidden: list[str]  # the run cannot resume with these
    adjustable: list[str]  # it can, if the user confirms them
    corrected: list[str] = field(default_factory=list)  # corrected text rules explain these, and it goes on
    has_stale_scores: bool = False  # whether those rules may have changed the text that is scored


def find_changes(record: RunRecord, current: RunSettings, recipe: Recipe) -> Changes:
    """Compare the stored `record` with the `current` settings, which are those of `recipe`."""
    earlier = record.settings
    must_match = MUST_MATCH
    if current.values["lr_scheduler_type"] in _SCHEDULERS_THAT_STORE_THE_RATE:
        must_match |= {"learning_rate", "encoder_learning_rate"}
    encoder_rates = (earlier.values.get("encoder_learning_rate"), recipe.encoder_learning_rate)
    if None in encoder_rates and not recipe.adapter_steps:  # the optimiser would have other groups
        must_match |= {"encoder_learning_rate"}
    changed = _changed_values(earlier.values, current.values, recipe)
    earlier_locations = (earlier.model_location, absolute_if_local(earlier.values["model_name_or_path"]))
    if current.model_location in earlier_locations:  # one folder may be named in several ways
        changed.pop("model_name_or_path", None)
    expected_train = _with_corrected_training_text(earlier, current, recipe)
    expected_eval = _with_corrected_scored_text(earlier, current)

    forbidden = [phrase for key, phrase in changed.items() if key in must_match]
    forbidden += _vocabulary_changes(
        earlier.vocabulary, _wanted_vocabulary(current, recipe), target_kind(recipe)
    )
    forbidden += _change(
        "ranks x gradient_accumulation_steps", earlier.batches_per_step, current.batches_per_step
    )
    forbidden += _change("FSDP", earlier.sharded, current.sharded)
    if not forbidden and earlier.lora_base != current.lora_base:
        forbidden.append(f"LoRA was trained on other weights than {recipe.model_name_or_path} has now")
    forbidden += _corpus_changes("train", expected_train, current.train_corpora)
    forbidden += _corpus_changes("eval", expected_eval, current.eval_corpora)
    if recipe.batch_seconds != "auto":
        forbidden += _change("batch_seconds", record.batch_seconds, recipe.batch_seconds)

    adjustable = [phrase for key, phrase in changed.items() if key not in must_match]
    adjustable += _sound_changes("noise_dir", earlier.noise_files, current.noise_files)
    adjustable += _sound_changes("reverb_dir", earlier.reverb_files, current.reverb_files)

    corrected = list(_corpus_changes("train", earlier.train_corpora, expected_train))
    corrected += _corpus_changes("eval", earlier.eval_corpora, expected_eval)
    return Changes(
        forbidden=forbidden,
        adjustable=adjustable,
        corrected=corrected,
        has_stale_scores=bool(_corrected_since(earlier, current.eval_corpora)),
    )


def _corrected_since(earlier: RunSettings, corpora: list[CorpusRecord]) -> dict[str, CorpusRecord]:
    """Return, by name, the corpora with text whose rules have been corrected since the earlier run."""
    return {corpus.name: corpus for corpus in corpora if corpus.corrected_in > earlier.rules_version}


def _with_corrected_training_text(
    earlier: RunSettings, current: RunSettings, recipe: Recipe
) -> list[CorpusRecord]:
    """Return the earlier training corpora, with those of their changes that corrected rules explain."""
    by_name = {corpus.name: corpus for corpus in current.train_corpora}
    affected = _corrected_since(earlier, current.train_corpora)
    if affected and recipe.min_char_count:  # characters are counted over all corpora
        affected = by_name
    expected = []
    for before in earlier.train_corpora:
        now = affected.get(before.name, before)
        # A clip's text decides whether it is trained on. The same clips must still have the same audio.
        audio = before.audio if now.clips == before.clips else now.audio
        expected.append(replace(before, clips=now.clips, transcripts=now.transcripts, audio=audio))

    has_other_clips = [corpus.clips for corpus in expected] != [old.clips for old in earlier.train_corpora]
    is_balanced = recipe.balance_by or any(entry.balance_by for entry in recipe.train)
    if has_other_clips and is_balanced:  # the shares are then computed from the clips
        return [replace(old, probability=by_name.get(old.name, old).probability) for old in expected]
    return expected


def _with_corrected_scored_text(earlier: RunSettings, current: RunSettings) -> list[CorpusRecord]:
    """Return the earlier evaluation corpora, with those of their changes that corrected rules explain."""
    affected = _corrected_since(earlier, current.eval_corpora)
    expected = []
    for before in earlier.eval_corpora:
        now = affected.get(before.name, before)
        has_other_clips = now.is_reselected and now.clips != before.clips
        expected.append(now if has_other_clips else replace(before, transcripts=now.transcripts))
    return expected


def _wanted_vocabulary(current: RunSettings, recipe: Recipe) -> list[str]:
    """Return the vocabulary with the characters of vocabulary_file, which a kept vocabulary may lack."""
    needed = chain.from_iterable(map(target_kind(recipe).outputs_for, read_vocabulary_file(recipe)))
    return current.vocabulary + sorted(set(needed).difference(current.vocabulary))


def _changed_values(earlier: dict[str, Any], current: dict[str, Any], recipe: Recipe) -> dict[str, str]:
    """Return a phrase for each key whose value has changed."""
    ignored = IGNORED_ON_RESUME
    if earlier.get("mixed_precision") == current["mixed_precision"]:
        ignored |= _PRECISION_KEYS  # they ask for the same precision in other words
    defaults = written_values(Recipe())
    written = written_values(recipe)
    changed = {}
    for key in sorted(current.keys() - ignored):
        if key in earlier:
            before, now = earlier[key], current[key]
        else:  # a later release added the key
            before, now = defaults[key], written[key]
        if before != now:
            changed[key] = _describe(key, before, now)
    return changed


def _vocabulary_changes(earlier: list[str], current: list[str], kind: TargetKind) -> Iterator[str]:
    if earlier != current:
        separator = ", " if kind.are_classes else ""
        gained = separator.join(token for token in current if token not in earlier)
        lost = separator.join(token for token in earlier if token not in current)
        yield f"{kind.outputs_name} gains {gained or 'nothing'} and loses {lost or 'nothing'}"


def _corpus_changes(role: str, earlier: list[CorpusRecord], current: list[CorpusRecord]) -> Iterator[str]:
    earlier_by_name = {corpus.name: corpus for corpus in earlier}
    yield from _change(
        f"the list of {role} corpora", list(earlier_by_name), [corpus.name for corpus in current]
    )
    for corpus in current:
        before = earlier_by_name.get(corpus.name)
        if before is None:
            continue
        subject = f"{role} corpus {corpus.name}"
        yield from _change(f"the probability of {subject}", before.probability, corpus.probability)
        parts = ("clips", "transcripts", "audio")
        changed_parts = [part for part in parts if getattr(before, part) != getattr(corpus, part)]
        if changed_parts:
            yield f"{subject} has other {' and '.join(changed_parts)}"
        elif before.shards and before.shards != corpus.shards:
            yield f"{subject} has other audio or text in its shards"


def _sound_changes(key: str, earlier_hash: str | None, current_hash: str | None) -> Iterator[str]:
    if earlier_hash and current_hash:
        if earlier_hash != current_hash:
            yield f"{key} has other files"
    elif earlier_hash:
        yield f"{key} was set and is not set"
    elif current_hash:
        yield f"{key} was not set and is set"


def _change(subject: str, before: Any, now: Any) -> Iterator[str]:
    """Yield one phrase if the value has changed, and otherwise none."""
    if before != now:
        yield _describe(subject, before, now)


def _describe(subject: str, before: Any, now: Any) -> str:
    return f"{subject} was {_format_value(before)} and is {_format_value(now)}"


def _format_value(value: Any) -> str:
    if value is None:
        return "not set"
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return f"{value:.12g}"
    return str(value)
