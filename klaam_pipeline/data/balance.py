"""Giving each corpus, and each value of a balanced column, its share of training."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from klaam_pipeline.config.data_settings import BatchSettings
from klaam_pipeline.config.selection import Balance
from klaam_pipeline.data.clip_set import ClipSet
from klaam_pipeline.errors import InputError
from klaam_pipeline.prepare.groups import group_names, list_values
from klaam_pipeline.sampling import mixing

MAX_VALUES = 1_000
# An hour from 32 speakers counts as two hours from one.
_SPEAKER_EXPONENT = 0.2
_MAX_SPEAKER_WEIGHT = 3

_Parts = list[tuple[str, ClipSet]]  # each with its value of the column


def corpus_shares(corpora: Sequence[ClipSet], settings: BatchSettings) -> list[float] | None:
    """Return each corpus's share of the run, or None if the corpora are simply pooled."""
    balanced = [corpus.share for corpus in corpora if corpus.share is not None]
    probabilities = [corpus.probability for corpus in corpora if corpus.probability is not None]
    sizes = [_size(corpus, settings) for corpus in corpora]
    shares = balanced or mixing.resolve_shares(sizes, probabilities or None, settings.temperature)
    if shares is None and settings.weight_by_speakers:
        return _shares_by_speakers(corpora, sizes)
    return shares


def apply_balance(corpora: Sequence[ClipSet], settings: BatchSettings) -> list[ClipSet]:
    """Return the corpora with their shares, and each balanced one as a corpus for each value.

    A corpus's own balance_by divides its share. The recipe's divides the whole run.
    """
    if not any(corpus.balance for corpus in corpora):
        return list(corpora)
    sizes = [_size(corpus, settings) for corpus in corpora]
    shares = corpus_shares(corpora, settings) or [size / sum(sizes) for size in sizes]
    corpora = [replace(corpus, share=share) for corpus, share in zip(corpora, shares, strict=True)]
    groups = [corpora] if settings.balance_by else [[corpus] for corpus in corpora]
    return [part for group in groups for part in _balance(group, settings)]


def _shares_by_speakers(corpora: Sequence[ClipSet], sizes: Sequence[float]) -> list[float] | None:
    """Return shares that favour corpora with many speakers, or None if counting them changes nothing."""
    counts = [_count_speakers(corpus) for corpus in corpora]
    if not all(counts) or len(set(counts)) == 1:
        return None
    weights = np.minimum((np.array(counts) / min(counts)) ** _SPEAKER_EXPONENT, _MAX_SPEAKER_WEIGHT) * sizes
    return (weights / weights.sum()).tolist()


def _count_speakers(corpus: ClipSet) -> int:
    """Return the number of the corpus's speakers, or 0 if it does not say."""
    if corpus.scale != 1 or "speaker" not in corpus.all_columns.column_names:
        return 0
    speakers = corpus.array("speaker").unique().to_pylist()
    # Where speakers are unknown, Kaldi's utt2spk gives each clip one of its own.
    return len(speakers) if all(speakers) and len(speakers) < len(corpus.seconds) else 0


def _balance(corpora: Sequence[ClipSet], settings: BatchSettings) -> list[ClipSet]:
    """Divide the corpora's joint share among the values. Within a value, they keep their proportions."""
    balance = corpora[0].balance
    if balance is None:
        return list(corpora)
    parts = [part for corpus in corpora for part in _divide(corpus, balance.column, settings)]
    natural: dict[str, float] = defaultdict(float)
    for value, part in parts:
        natural[value] += part.share or 0.0
    present = [value for value, share in natural.items() if share]
    wanted = _wanted_shares(balance, present, ", ".join(corpus.name for corpus in corpora))
    scale = sum(natural.values()) / (sum(wanted.values()) or 1)
    return [
        replace(part, share=part.share and part.share / natural[value] * wanted[value] * scale)
        for value, part in parts
    ]


def _divide(corpus: ClipSet, column: str, settings: BatchSettings) -> _Parts:
    """Return the clips of each value, with the share that they have before balancing."""
    encoded = corpus.array(column).combine_chunks().dictionary_encode()
    if len(encoded.dictionary) > MAX_VALUES:
        raise InputError(
            f"{corpus.name}: {column} has {len(encoded.dictionary):,} values, over the limit of "
            f"{MAX_VALUES:,}; give balance_by a column of categories"
        )
    codes = encoded.indices.to_numpy()
    parts = []
    for code, value in sorted(enumerate(group_names(encoded.dictionary)), key=lambda item: item[1]):
        part = corpus.select(np.flatnonzero(codes == code))
        share = (corpus.share or 0.0) * _size(part, settings) / _size(corpus, settings)
        parts.append((value, replace(part, name=f"{corpus.name}/{value}", share=share)))
    return parts


def _wanted_shares(balance: Balance, values: list[str], where: str) -> dict[str, float]:
    if balance.shares is None or not values:
        return dict.fromkeys(values, 1.0)
    for value in balance.shares:
        if value not in values:
            known = list_values(pa.chunked_array([values]))
            raise InputError(f"{where}: no clip to train on has {balance.column}={value}; use {known}")
    if unnamed := [value for value in values if value not in balance.shares]:
        raise InputError(
            f"{where}: balance_by gives no share to {list_values(pa.chunked_array([unnamed]))}; give each "
            "one, which may be 0, or leave their clips out with where"
        )
    return balance.shares


def _size(corpus: ClipSet, settings: BatchSettings) -> float:
    return float(mixing.amounts_of(corpus.played_seconds, settings.mix_by).sum()) * corpus.scale
