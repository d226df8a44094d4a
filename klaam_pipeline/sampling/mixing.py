"""Mixing corpora in steady shares.

Corpora are interleaved in a fixed pattern, not sampled at random. Each is read in one shuffled pass after
another. A clip's or a batch's due time is the amount of its corpus, in clips or seconds, that comes before
its middle, divided by the corpus's share. Merging by due time keeps every share right to within one clip or
batch at any moment.
"""

import math
from collections.abc import Sequence

import numpy as np

from klaam_pipeline.errors import InputError, require_choice
from klaam_pipeline.sampling.bucketing import Lengths, Rows

MIX_UNITS = ("clips", "seconds")
MAX_EPOCH_CLIPS = 200_000_000
_SUM_TOLERANCE = 0.011  # so that 0.33 three times counts as 1


def amounts_of(lengths: Lengths, mix_by: str) -> Lengths:
    """Return what each clip counts toward its corpus's share: its seconds, or 1."""
    require_choice("mix_by", mix_by, MIX_UNITS)
    return lengths if mix_by == "seconds" else np.broadcast_to(1.0, lengths.shape)


def resolve_shares(
    sizes: Sequence[float], probabilities: Sequence[float] | None, temperature: float | None
) -> list[float] | None:
    """Return each corpus's share, or None if neither setting is given and the corpora are simply pooled."""
    if temperature is not None and probabilities is not None:
        raise InputError("both probabilities and a temperature are given; keep one of the two")
    if temperature is not None:
        if not temperature > 0:
            raise InputError(
                f"temperature is {temperature:g}; give 1 for shares by size, or more to even them out"
            )
        weights = [(size / max(sizes)) ** (1 / temperature) for size in sizes]
    elif probabilities is not None:
        weights = list(probabilities)
        _require_distribution(weights, len(sizes))
    else:
        return None
    return [weight / sum(weights) for weight in weights]


def epoch_span(sizes: Sequence[float], shares: Sequence[float]) -> float:
    """Return the due time at which the first epoch ends, when every corpus has been seen whole."""
    return max(size / share for size, share in zip(sizes, shares, strict=True) if share)


def require_plannable(clips: float) -> None:
    """Refuse an epoch with too many clips, which a tiny share for a large corpus gives."""
    if not clips <= MAX_EPOCH_CLIPS:
        raise InputError(
            f"an epoch would hold {clips:,.0f} clips, over the limit of {MAX_EPOCH_CLIPS:,}; "
            "raise the probability of the largest corpus"
        )


def corpus_seed(seed: int, corpus: int) -> int:
    """Return an independent seed for the corpus with this number."""
    if seed < 0:
        raise InputError(f"seed is {seed}; give 0 or more")
    return int(np.random.SeedSequence([seed, corpus]).generate_state(1)[0])


def mix_rows(amounts: Sequence[Lengths], shares: Sequence[float], seed: int, epoch: int) -> Rows:
    """Return one epoch of the mix, as row numbers into the concatenated corpora."""
    sizes = [float(clip_amounts.sum()) for clip_amounts in amounts]
    span = epoch_span(sizes, shares)
    passes_per_epoch = [span * share / size for share, size in zip(shares, sizes, strict=True)]
    require_plannable(sum(passes * len(amounts[corpus]) for corpus, passes in enumerate(passes_per_epoch)))
    rows = []
    due_times = []
    first_row = 0
    for corpus, clip_amounts in enumerate(amounts):
        passes = passes_per_epoch[corpus]
        for pass_number in range(math.floor(epoch * passes), math.ceil((epoch + 1) * passes)):
            rng = np.random.default_rng([corpus_seed(seed, corpus), pass_number])
            order = rng.permutation(len(clip_amounts))
            shuffled = clip_amounts[order]
            due = (pass_number * sizes[corpus] + shuffled.cumsum() - shuffled / 2) / shares[corpus]
            in_epoch = (epoch * span <= due) & (due < (epoch + 1) * span)
            rows.append(first_row + order[in_epoch])
            due_times.append(due[in_epoch])
        first_row += len(clip_amounts)
    return np.concatenate(rows)[np.concatenate(due_times).argsort(kind="stable")]


def _require_distribution(probabilities: Sequence[float], corpus_count: int) -> None:
    if len(probabilities) != corpus_count:
        raise InputError(
            f"there are {len(probabilities)} probabilities for {corpus_count} corpora; give one for each"
        )
    adds_up = abs(sum(probabilities) - 1) <= _SUM_TOLERANCE
    if not adds_up or min(probabilities) < 0:
        listed = ", ".join(f"{probability:g}" for probability in probabilities)
        raise InputError(f"the probabilities are {listed}; they must be 0 or more and add up to 1")
