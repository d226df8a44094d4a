"""One dataset that holds several corpora in given shares."""

from collections.abc import Sequence

import numpy as np
from datasets import Dataset, concatenate_datasets

from klaam_pipeline.errors import InputError
from klaam_pipeline.sampling import mixing
from klaam_pipeline.sampling.bucketing import as_lengths


def interleave(
    datasets: Sequence[Dataset],
    probabilities: Sequence[float] | None = None,
    *,
    mix_by: str = "clips",
    temperature: float | None = None,
    seed: int = 0,
    epoch: int = 0,
) -> Dataset:
    """One epoch of the corpora, mixed so that every stretch of rows holds their shares.

    The shares are `probabilities`, or are proportional to size^(1/`temperature`), and count clips or
    seconds. With neither, the corpora are pooled. The epoch lasts until each corpus has been seen whole;
    a smaller one is shuffled anew each time it runs out, and the next `epoch` carries on from there.
    No audio is read or copied.
    """
    if (
        not isinstance(datasets, Sequence)
        or not datasets
        or not all(isinstance(d, Dataset) for d in datasets)
    ):
        raise InputError('datasets must be a list of splits, such as [mgb3["train"], other["train"]]')
    if epoch < 0:
        raise InputError(f"epoch is {epoch}; give 0 or more")
    amounts = []
    for number, dataset in enumerate(datasets):
        if not len(dataset):
            raise InputError(f"datasets[{number}] is empty; leave it out")
        if mix_by == "seconds" and "seconds" not in dataset.column_names:
            raise InputError(f"datasets[{number}] has no seconds column; add one, or mix by clips")
        lengths = as_lengths(dataset["seconds"]) if mix_by == "seconds" else np.ones(len(dataset))
        amounts.append(mixing.amounts_of(lengths, mix_by))
    sizes = [float(amount.sum()) for amount in amounts]
    shares = mixing.resolve_shares(sizes, probabilities, temperature) or [size / sum(sizes) for size in sizes]
    return concatenate_datasets(list(datasets)).select(mixing.mix_rows(amounts, shares, seed, epoch))
