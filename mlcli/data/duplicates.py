"""Finding identical samples, which must stay in one split so that a score does not reward memorization."""

import logging
import math
from collections.abc import Iterable

import numpy as np

from mlcli.data.dataset import Dataset

_MAX_LOOKUP_COMBINATIONS = 16  # with so few, a model cannot be trained without some of them
_MIN_ROWS_PER_COMBINATION = 8  # with so many, rows are equal by chance
_MIN_MIXED_LABEL_FRACTION = 0.9  # of the rows, whose equal rows have different labels
_HASH_BLOCK_BYTES = 250_000  # a block stays in the CPU cache when it is widened to 64 bits
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)

logger = logging.getLogger(__name__)


def find_duplicate_groups(keys: Iterable[np.ndarray], labels: np.ndarray) -> np.ndarray:
    """Return the group of each row, numbered by first occurrence. Rows that agree in all `keys` form one group.

    A column of distinct integers may identify the rows, so it is ignored if the other keys cannot agree by chance.
    Each row is its own group if equal rows are independent observations, or if each distinct row must be trained on.

    Args:
        keys: Arrays of N rows, such as a table's columns. They are consumed only until all rows differ.
        labels: The N labels.
    """
    row_count = len(labels)
    single_rows = np.arange(row_count)
    hashes = np.zeros(row_count, np.uint64)
    has_identifier = False
    has_numbers = False
    value_counts = []  # of the keys that are not constant
    for key in keys:
        key_hashes = hash_rows(key)
        value_count = _count_distinct(key_hashes) if key.ndim == 1 else math.inf
        if value_count == row_count and (key == np.floor(key)).all():
            has_identifier = True
        elif value_count > 1:
            hashes = hashes * _HASH_MULTIPLIER + key_hashes
            if value_count == row_count or _count_distinct(hashes) == row_count:
                return single_rows
            has_numbers |= key.dtype.kind == "f"
            value_counts.append(float(value_count))

    combination_count = math.prod(value_counts)
    if has_identifier and combination_count < row_count**2:  # some of the N² pairs of rows may agree by chance
        return single_rows
    groups = number_groups(hashes)
    repeats_by_chance = combination_count * _MIN_ROWS_PER_COMBINATION <= row_count
    is_single_category = len(value_counts) == 1 and not has_numbers
    is_lookup_table = combination_count <= _MAX_LOOKUP_COMBINATIONS or (repeats_by_chance and is_single_category)
    if not repeats_by_chance and not is_lookup_table:
        return groups
    if _compute_mixed_label_fraction(groups, labels) >= _MIN_MIXED_LABEL_FRACTION:  # copies would share their label
        return single_rows
    if is_lookup_table:
        warn_about_shared_samples(groups)
        return single_rows
    return groups


def warn_about_shared_samples(groups: np.ndarray) -> None:
    """Log that the identical samples of `groups` (N,) are split apart."""
    logger.warning(
        "Only %d of the %d samples are distinct, too few to hold some out. The splits share samples, so their scores "
        "apply only to new samples that equal a training sample.",
        groups.max() + 1,
        len(groups),
    )


def warn_about_overlap(train: Dataset, test: Dataset) -> None:
    """Log how many samples of a predefined `test` split are identical to a training sample, if any are."""
    (train_inputs,) = train.inputs
    (test_inputs,) = test.inputs
    if train_inputs.dtype != test_inputs.dtype:
        return
    overlap_count = np.isin(hash_rows(test_inputs), train.take_rows(hash_rows(train_inputs))).sum()
    if overlap_count:
        logger.warning(
            "%s of the %s test samples are also training samples, which can raise the test score.",
            f"{overlap_count:,}",
            f"{len(test):,}",
        )


def hash_rows(array: np.ndarray) -> np.ndarray:
    """Return a 64-bit multilinear hash of each row's bytes. Two different rows collide with probability below 2⁻³²."""
    row_bytes = array[:1].nbytes
    word_dtype = np.dtype(f"u{math.gcd(row_bytes, 4)}")
    multipliers = np.random.default_rng(0).integers(2**64, size=row_bytes // word_dtype.itemsize, dtype=np.uint64)
    hashes = np.empty(len(array), np.uint64)
    rows_per_block = max(1, _HASH_BLOCK_BYTES // max(1, row_bytes))
    for start in range(0, len(array), rows_per_block):
        block = np.ascontiguousarray(array[start : start + rows_per_block])
        if block.dtype.kind == "f":
            block = block + 0.0  # converts -0.0 to 0.0
        words = block.reshape(len(block), -1).view(word_dtype).astype(np.uint64)
        hashes[start : start + len(block)] = np.einsum("nw,w->n", words, multipliers)
    return hashes


def number_groups(keys: np.ndarray) -> np.ndarray:
    """Number the distinct `keys` (N,) by first occurrence, so that the result does not depend on their values."""
    _, first_rows, sorted_indices = np.unique(keys, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first_rows))[sorted_indices]


def merge_groups(first_groups: np.ndarray, second_groups: np.ndarray) -> np.ndarray:
    """Return the connected components of the rows, where two rows are linked if they share a group of either kind."""
    components = np.arange(len(first_groups))  # the lowest row that each row is known to be linked to
    while True:
        previous_components = components.copy()
        for groups in (first_groups, second_groups):
            group_minima = np.full(groups.max() + 1, len(groups))
            np.minimum.at(group_minima, groups, components)
            np.minimum.at(components, components.copy(), group_minima[groups])  # attach each root to a lower row
            while not np.array_equal(components[components], components):
                components = components[components]
        if np.array_equal(components, previous_components):
            return number_groups(components)


def _count_distinct(values: np.ndarray) -> int:
    sorted_values = np.sort(values)
    return 1 + int(np.count_nonzero(sorted_values[1:] != sorted_values[:-1]))


def _compute_mixed_label_fraction(groups: np.ndarray, labels: np.ndarray) -> float:
    """Return the fraction of the rows whose group has more than one label."""
    label_hashes = hash_rows(labels)
    _, first_rows = np.unique(groups, return_index=True)
    differs_from_first = label_hashes != label_hashes[first_rows][groups]
    is_mixed_group = np.bincount(groups, differs_from_first) > 0
    return float(is_mixed_group[groups].mean())
