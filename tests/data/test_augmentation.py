from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file

import mlcli
from mlcli.data.augmentation import Augmentation
from mlcli.runs.config import read_config

IMAGE = np.arange(1, 2 * 6 * 7 + 1, dtype=np.uint8).reshape(2, 6, 7)
BATCH = np.stack([IMAGE] * 400)


def get_distinct_images(batch):
    return {image.tobytes() for image in batch}


def test_crop_produces_exactly_the_shifts_within_range(rng):
    padded = np.pad(IMAGE, [(0, 0), (1, 1), (1, 1)])
    expected_crops = [padded[:, top : top + 6, left : left + 7] for top in range(3) for left in range(3)]
    assert get_distinct_images(Augmentation(crop=1).transform(BATCH, rng)) == get_distinct_images(expected_crops)


def test_flip_mirrors_about_half_and_leaves_the_input_unchanged(rng):
    augmented = Augmentation.parse_spec("flip").transform(BATCH, rng)
    assert get_distinct_images(augmented) == get_distinct_images([IMAGE, IMAGE[:, :, ::-1]])
    assert (augmented[:, 0, 0, 0] == 1).mean() == pytest.approx(0.5, abs=0.08)
    assert get_distinct_images(BATCH) == get_distinct_images([IMAGE])


def test_cutout_zeroes_one_square_in_all_channels(rng):
    is_zero = Augmentation.parse_spec([{"cutout": 3}]).transform(BATCH, rng) == 0
    np.testing.assert_array_equal(is_zero[:, 0], is_zero[:, 1])
    assert set(is_zero[:, 0].sum((1, 2))) == {4, 6, 9}


def test_shard_is_augmented_as_in_the_full_batch():
    augmentation = Augmentation(crop=1, flip=True, cutout=2)
    shard = slice(100, 150)
    full_batch = augmentation.transform(BATCH, np.random.default_rng(0))
    sharded = augmentation.transform(BATCH[shard], np.random.default_rng(0), shard, len(BATCH))
    np.testing.assert_array_equal(sharded, full_batch[shard])


def test_augmentation_is_reproducible_and_applies_only_to_training(workspace):
    specs = ("", "[flip, crop: 1]", "{crop: 1, flip: true}")
    runs = [mlcli.train("small.yaml", [f"data.augment={spec}"]).run for spec in specs]
    unaugmented, from_list, from_mapping = (
        load_file(run / "checkpoints/last.safetensors")["head.weight"] for run in runs
    )
    np.testing.assert_array_equal(from_list, from_mapping)
    assert (unaugmented != from_list).any()

    train_split = read_config(runs[1] / "config.yaml").load_splits().train
    expected_scores = mlcli.load(runs[1]).evaluate(replace(train_split, augmentation=None))
    assert mlcli.evaluate(runs[1], "train").scores == expected_scores


def test_cutout_as_large_as_the_image_raises_input_error(workspace):
    with pytest.raises(mlcli.InputError, match="cutout=8 must be smaller than the 8×8"):
        mlcli.train("small.yaml", ["data.augment=cutout"])
