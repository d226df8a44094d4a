"""Mixing several datasets into one: in set shares, or end to end."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from datasets import ClassLabel, Dataset, Value, concatenate_datasets

from klaam_pipeline.errors import InputError
from klaam_pipeline.sampling import mixing
from klaam_pipeline.sampling.bucketing import as_lengths
from klaam_pipeline.segment import group_name

_NUMBERS = ("int", "uint", "float")


def interleave(
    datasets: Sequence[Dataset],
    probabilities: Sequence[float] | None = None,
    *,
    mix_by: str = "clips",
    temperature: float | None = None,
    seed: int = 0,
    epoch: int = 0,
) -> Dataset:
    """Return one epoch of several datasets, mixed so that every stretch of rows holds their shares.

    The datasets are interleaved in a fixed pattern, not sampled at random. An epoch lasts until every dataset
    has been seen whole. A smaller one is shuffled anew each time it runs out, so its rows repeat. No audio is
    read or copied.

    Args:
        datasets: One split of each corpus, such as `build_dataset(...)["train"]`.
        probabilities: Each dataset's share. They add up to 1. Without them or a `temperature`, the datasets
            are pooled, and each row comes once.
        mix_by: What the shares count: `clips`, or `seconds`, which needs a column of that name.
        temperature: Makes the shares proportional to size ** (1 / temperature), in place of `probabilities`.
        seed: The seed of each dataset's shuffling.
        epoch: Which epoch to return, from 0. Each continues through the datasets where the last one stopped.

    Returns:
        A `Dataset` in the mixed order. It has every dataset's columns, empty where a dataset lacks one.

    Raises:
        InputError: `datasets` is not a list of `Dataset`s, one is empty, or a setting is out of range.

    Example:
        >>> mix = interleave([mgb2["train"], mgb3["train"]], probabilities=[0.7, 0.3])
        >>> batches = BucketBatchSampler(mix["seconds"], batch_seconds=200)
    """
    is_list = isinstance(datasets, Sequence) and all(isinstance(dataset, Dataset) for dataset in datasets)
    if not is_list or not datasets:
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
    shares = mixing.resolve_shares(sizes, probabilities, temperature)
    if shares is None:
        shares = [size / sum(sizes) for size in sizes]
    rows = mixing.mix_rows(amounts, shares, seed, epoch)
    return concatenate(datasets).select(rows)


def concatenate(datasets: Sequence[Dataset]) -> Dataset:
    """Return all the rows. A column that a dataset lacks is empty there, and one of several types widens."""
    if len(datasets) == 1:
        return datasets[0]
    features = defaultdict(list)
    for dataset in datasets:
        for column, feature in dataset.features.items():
            features[column].append(feature)
    for column, column_features in features.items():
        differ = any(feature != column_features[0] for feature in column_features)
        if differ and all(isinstance(feature, Value | ClassLabel) for feature in column_features):
            are_numbers = all(
                isinstance(feature, Value) and feature.dtype.startswith(_NUMBERS)
                for feature in column_features
            )
            common = Value("float64" if are_numbers else "string")
            datasets = [_converted(dataset, column, common) for dataset in datasets]
    return concatenate_datasets(list(datasets))


def _converted(dataset: Dataset, column: str, common: Value) -> Dataset:
    """Replace one column. `cast_column` would write all the audio again."""
    feature = dataset.features.get(column, common)
    if feature == common:
        return dataset
    values = dataset.with_format(None)[column][:]
    if isinstance(feature, ClassLabel):
        values = list(map(dict(enumerate(feature.names)).get, values))
    convert = float if common.dtype == "float64" else group_name
    converted = [None if value is None else convert(value) for value in values]
    return dataset.remove_columns(column).add_column(column, converted, feature=common)
