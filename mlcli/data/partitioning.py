"""Assigning rows to the training, validation and test splits: at random, by group or by time."""

import hashlib
from typing import NamedTuple

import numpy as np

from mlcli.data.duplicates import merge_groups, warn_about_shared_samples
from mlcli.errors import InputError

_TEST, _VALIDATION, _TRAIN = range(3)  # in the order in which the splits are filled


class SplitFractions(NamedTuple):
    """The fractions to hold out: `test` of all rows, and then `validation` of the remaining ones."""

    validation: float
    test: float


class SplitRows(NamedTuple):
    """The row indices of each split. `train` is in random order, so that any prefix is a representative sample.

    Attributes:
        method: How the held-out rows were chosen, as `mlcli init` prints it.
    """

    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray
    method: str = "random samples"

    def has_empty_split(self, fractions: SplitFractions) -> bool:
        """Return whether a split has no rows, although `fractions` requests some."""
        is_validation_missing = fractions.validation > 0 and len(self.validation) == 0
        is_test_missing = fractions.test > 0 and len(self.test) == 0
        return len(self.train) == 0 or is_validation_missing or is_test_missing

    def compute_checksum(self) -> str:
        """Return a hash of the held-out rows, which determine the training rows too."""
        digest = hashlib.sha256(str(len(self.validation)).encode())
        for rows in (self.validation, self.test):
            digest.update(np.sort(rows).astype("<i8").data)
        return digest.hexdigest()[:16]


def split_stratified(strata: np.ndarray, fractions: SplitFractions, seed: int) -> SplitRows:
    """Partition rows at random, so that each split has the proportions of the values in `strata`, of shape (N,).

    A split with a nonzero fraction receives at least one row. This is the split of rules version 1, so its result must
    not change.
    """
    permutation = _create_stratified_permutation(strata, seed)
    test_count = _count_held_out(len(strata), fractions.test)
    validation_stop = test_count + _count_held_out(len(strata) - test_count, fractions.validation)
    return SplitRows(permutation[validation_stop:], permutation[test_count:validation_stop], permutation[:test_count])


def split_at_random(
    strata: np.ndarray, duplicate_groups: np.ndarray, fractions: SplitFractions, seed: int
) -> SplitRows:
    """Partition rows at random and by class, with identical samples in one split if there are enough distinct ones."""
    distinct_count = int(duplicate_groups.max()) + 1
    repeat_count = len(strata) - distinct_count
    rows = _split_groups(strata, duplicate_groups, fractions, seed)
    if not rows.has_empty_split(fractions):
        note = f"; duplicates ({repeat_count:,}) stay with their originals" if repeat_count else ""
        return rows._replace(method=rows.method + note)
    if repeat_count:
        warn_about_shared_samples(duplicate_groups)
    return split_stratified(strata, fractions, seed)


def split_by_group(
    strata: np.ndarray, groups: np.ndarray, duplicate_groups: np.ndarray, fractions: SplitFractions, seed: int
) -> SplitRows:
    """Hold out whole groups. As far as their number allows, groups that share a sample stay together, and each split
    has every class.

    Raises:
        InputError: If there are fewer groups than splits.
    """
    for candidate_groups in (merge_groups(groups, duplicate_groups), groups):
        for candidate_strata in (strata, np.zeros(len(strata))):
            rows = _split_groups(candidate_strata, candidate_groups, fractions, seed)
            if not rows.has_empty_split(fractions):
                return rows._replace(method="whole groups")
    raise InputError(
        f"The column of data.split_by has only {groups.max() + 1} distinct values, but each split requires a group. "
        "Choose another column, or set data.validation=0."
    )


def split_by_time(strata: np.ndarray, times: np.ndarray, fractions: SplitFractions, seed: int) -> SplitRows:
    """Hold out the latest rows for testing, and those before them for validation.

    Rows with equal `times` stay together. Rows whose time is NaN count as the earliest.
    """
    times = np.where(np.isnan(times), -np.inf, times)
    order = np.argsort(times, kind="stable")
    sorted_times = times[order]
    test_start = _find_time_boundary(sorted_times, fractions.test)
    validation_start = _find_time_boundary(sorted_times[:test_start], fractions.validation)
    train_rows = _shuffle_rows(order[:validation_start], strata, seed)
    return SplitRows(train_rows, order[validation_start:test_start], order[test_start:], "the latest rows")


def _split_groups(strata: np.ndarray, groups: np.ndarray, fractions: SplitFractions, seed: int) -> SplitRows:
    """Partition rows at random like `split_stratified`, but keep the rows of a group together.

    Whatever the fractions, a class goes to the training split, then to the test split and then to the validation
    split, as far as it has groups. A split stays empty if no class has enough.

    Args:
        strata: (N,): the class of each row.
        groups: (N,): the group of each row, numbered from 0 by first occurrence.
        fractions: The fractions of rows to hold out.
        seed: Seeds the order of the groups.
    """
    sizes = np.bincount(groups)
    has_single_rows = len(sizes) == len(groups)  # each group's number is then its row
    row_classes = _to_class_indices(strata)
    classes = row_classes if has_single_rows else _assign_group_classes(row_classes, groups)

    # A group that exceeds its class's share of a held-out split comes last, so it is held out only if nothing else is.
    min_fraction = min((fraction for fraction in fractions if fraction), default=1)
    is_oversized = sizes > np.maximum(1, min_fraction * np.bincount(classes, sizes))[classes]
    order = np.random.default_rng(seed).permutation(len(sizes))
    if is_oversized.any():
        order = order[np.argsort((sizes * is_oversized)[order], kind="stable")]
    order, ranks = _interleave_classes(order, classes, sizes)
    ordered_classes = classes[order]
    assignments = _assign_by_fractions(sizes[order], fractions)

    # A class needs a group of its own in each split, unless it is there already in a group of another class.
    is_required = np.tile([fractions.test > 0, fractions.validation > 0, True], (int(row_classes.max()) + 1, 1))
    positions = np.empty_like(order)
    positions[order] = np.arange(len(order))
    minority_rows = np.flatnonzero(row_classes != classes[groups])
    is_required[row_classes[minority_rows], assignments[positions[groups[minority_rows]]]] = False
    assignments = _enforce_min_counts(assignments, ordered_classes, ranks, is_required.astype(int))

    if has_single_rows:
        return SplitRows(order[assignments == _TRAIN], order[assignments == _VALIDATION], order[assignments == _TEST])
    row_assignments = assignments[positions[groups]]
    train, validation, test = (np.flatnonzero(row_assignments == split) for split in (_TRAIN, _VALIDATION, _TEST))
    return SplitRows(_shuffle_rows(train, strata, seed), validation, test)


def _find_time_boundary(sorted_times: np.ndarray, fraction: float) -> int:
    """Return the index at which the last `fraction` of the rows starts, moved back to the first row of its time."""
    row_count = _count_held_out(len(sorted_times), fraction)
    if row_count == 0:
        return len(sorted_times)
    return int(np.searchsorted(sorted_times, sorted_times[-row_count]))


def _count_held_out(row_count: int, fraction: float) -> int:
    return max(1, round(fraction * row_count)) if fraction and row_count else 0


def _assign_by_fractions(sizes: np.ndarray, fractions: SplitFractions) -> np.ndarray:
    """Return the split of each group: the first ones fill the test split, and the next ones the validation split."""
    row_count = int(sizes.sum())
    test_stop = _count_held_out(row_count, fractions.test)
    validation_stop = test_stop + _count_held_out(row_count - test_stop, fractions.validation)
    midpoints = np.cumsum(sizes) - sizes / 2
    return np.digitize(midpoints, [test_stop, validation_stop])


def _enforce_min_counts(
    assignments: np.ndarray, classes: np.ndarray, ranks: np.ndarray, min_counts: np.ndarray
) -> np.ndarray:
    """Reassign groups so that each class has `min_counts` (classes, splits) of them in each split, if it has enough.

    `ranks` numbers the groups within each class. The split of a class's groups must not decrease with their rank.
    """
    counts = np.bincount(3 * classes.astype(int) + assignments, minlength=min_counts.size).reshape(-1, 3)
    spare_counts = np.maximum(counts.sum(axis=1) - min_counts[:, _TRAIN], 0)
    min_test_counts = np.minimum(spare_counts, min_counts[:, _TEST])
    min_validation_counts = np.minimum(spare_counts - min_test_counts, min_counts[:, _VALIDATION])
    test_counts = np.clip(counts[:, _TEST], min_test_counts, spare_counts - min_validation_counts)
    validation_counts = np.clip(counts[:, _VALIDATION], min_validation_counts, spare_counts - test_counts)
    is_test = ranks < test_counts[classes]
    is_held_out = ranks < (test_counts + validation_counts)[classes]
    return np.select([is_test, is_held_out], [_TEST, _VALIDATION], _TRAIN)


def _to_class_indices(strata: np.ndarray) -> np.ndarray:
    classes = np.unique(strata)
    index_dtype = np.min_scalar_type(len(classes))  # NumPy uses radix sort for small integer types
    return np.searchsorted(classes, strata).astype(index_dtype)


def _assign_group_classes(row_classes: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return for each group the class of whose rows it holds the largest fraction."""
    class_sizes = np.bincount(row_classes)
    pairs, pair_sizes = np.unique(groups * len(class_sizes) + row_classes, return_counts=True)
    pair_groups, pair_classes = np.divmod(pairs, len(class_sizes))
    order = np.lexsort([pair_sizes / class_sizes[pair_classes], pair_groups])
    last_indices = np.cumsum(np.bincount(pair_groups)) - 1
    return pair_classes[order[last_indices]].astype(row_classes.dtype)


def _interleave_classes(order: np.ndarray, classes: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Reorder groups so that every contiguous range has the overall class proportions.

    A group is placed at the quantile of its midpoint among its class's rows, which keeps each class's `order`.

    Returns:
        The reordered groups, and the rank of each within its class.
    """
    by_class = order[np.argsort(classes[order], kind="stable")]
    group_counts = np.bincount(classes)
    first_indices = np.repeat(np.cumsum(group_counts) - group_counts, group_counts)
    ranks = np.arange(len(order)) - first_indices

    sorted_sizes = sizes[by_class]
    row_offsets = np.cumsum(sorted_sizes) - sorted_sizes
    midpoints = row_offsets - row_offsets[first_indices] + sorted_sizes / 2
    quantiles = midpoints / np.repeat(np.bincount(classes, sizes), group_counts)
    interleaving = np.argsort(quantiles, kind="stable")
    return by_class[interleaving], ranks[interleaving]


def _create_stratified_permutation(strata: np.ndarray, seed: int) -> np.ndarray:
    shuffled_rows = np.random.default_rng(seed).permutation(len(strata))
    return _interleave_classes(shuffled_rows, _to_class_indices(strata), np.ones(len(strata), np.int8))[0]


def _shuffle_rows(rows: np.ndarray, strata: np.ndarray, seed: int) -> np.ndarray:
    return rows[_create_stratified_permutation(strata[rows], seed)] if len(rows) else rows
