"""Mixing corpora in steady shares.

Each corpus is walked pass after pass. An item is due at the amount of its corpus that precedes its middle,
divided by the corpus's share; merging by that clock keeps every share right to within one item at any
moment, which drawing corpora at random would not.
"""

import math
from collections.abc import Sequence

import numpy as np

from klaam_pipeline.errors import InputError, require_choice
from klaam_pipeline.sampling.bucketing import Lengths, Rows

MIX_UNITS = ("clips", "seconds")
MAX_EPOCH_CLIPS = 200_000_000


def amounts_of(lengths: Lengths, mix_by: str) -> Lengths:
    """What each clip adds to its corpus's share."""
    require_choice("mix_by", mix_by, MIX_UNITS)
    return lengths if mix_by == "seconds" else np.broadcast_to(1.0, lengths.shape)


def resolve_shares(
    sizes: Sequence[float], probabilities: Sequence[float] | None, temperature: float | None
) -> list[float] | None:
    """Each corpus's share, or None where the corpora are simply pooled."""
    if temperature is not None:
        if probabilities is not None:
            raise InputError("both probabilities and a temperature are given; keep one of the two")
        if not temperature > 0:
            raise InputError(
                f"temperature is {temperature:g}; give 1 for shares by size, or more to even them out"
            )
        weights = [(size / max(sizes)) ** (1 / temperature) for size in sizes]
    elif probabilities is None:
        return None
    else:
        weights = list(probabilities)
        if len(weights) != len(sizes):
            raise InputError(
                f"there are {len(weights)} probabilities for {len(sizes)} corpora; give one for each"
            )
        # 0.33 three times is close enough.
        if not (all(weight >= 0 for weight in weights) and abs(sum(weights) - 1) <= 0.011):
            shown = ", ".join(f"{weight:g}" for weight in weights)
            raise InputError(f"the probabilities are {shown}; they must be 0 or more and add up to 1")
    return [weight / sum(weights) for weight in weights]


def epoch_span(sizes: Sequence[float], shares: Sequence[float]) -> float:
    """An epoch on the clock: it ends when the slowest corpus has been seen whole."""
    return max(size / share for size, share in zip(sizes, shares, strict=True) if share)


def require_plannable(clips: float) -> None:
    if not clips <= MAX_EPOCH_CLIPS:
        raise InputError(
            f"an epoch would hold {clips:,.0f} clips, over the limit of {MAX_EPOCH_CLIPS:,}; "
            "raise the probability of the largest corpus"
        )


def corpus_seed(seed: int, corpus: int) -> int:
    if seed < 0:
        raise InputError(f"seed is {seed}; give 0 or more")
    return int(np.random.SeedSequence([seed, corpus]).generate_state(1)[0])


def mix_rows(amounts: Sequence[Lengths], shares: Sequence[float], seed: int, epoch: int) -> Rows:
    """One epoch of the mix, as row numbers into the corpora laid end to end."""
    sizes = [float(amount.sum()) for amount in amounts]
    span = epoch_span(sizes, shares)
    passes = [span * share / size for share, size in zip(shares, sizes, strict=True)]
    require_plannable(sum(count * len(amount) for count, amount in zip(passes, amounts, strict=True)))
    rows, due, offset = [], [], 0
    for corpus, amount in enumerate(amounts):
        for number in range(math.floor(epoch * passes[corpus]), math.ceil((epoch + 1) * passes[corpus])):
            order = np.random.default_rng([corpus_seed(seed, corpus), number]).permutation(len(amount))
            clock = (number * sizes[corpus] + amount[order].cumsum() - amount[order] / 2) / shares[corpus]
            inside = (epoch * span <= clock) & (clock < (epoch + 1) * span)
            rows.append(offset + order[inside])
            due.append(clock[inside])
        offset += len(amount)
    return np.concatenate(rows)[np.concatenate(due).argsort(kind="stable")]
