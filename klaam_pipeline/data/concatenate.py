"""Laying datasets end to end, though their other columns differ."""

from collections import defaultdict
from collections.abc import Sequence

from datasets import ClassLabel, Dataset, Value, concatenate_datasets

from klaam_pipeline.segment import group_name

_NUMBERS = ("int", "uint", "float")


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
