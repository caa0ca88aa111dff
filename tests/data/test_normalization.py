import numpy as np
import pytest

from mlcli import InputError
from mlcli.data.normalization import InputScaler, TargetScaler


def test_pixel_statistics_are_per_channel_and_independent_of_dtype(rng):
    images = rng.integers(0, 256, (20, 3, 4, 4), np.uint8)
    scaler = InputScaler.fit(np.array_split(images, 3), pixels=True)
    assert scaler.mean == pytest.approx(images.mean(axis=(0, 2, 3)) / 255)
    assert scaler.std == pytest.approx(images.std(axis=(0, 2, 3)) / 255)
    np.testing.assert_allclose(scaler.transform(images), scaler.transform(images / 255), atol=1e-6)


def test_feature_with_large_mean_keeps_its_variation(rng):
    features = 1e9 + rng.normal(size=(100, 1))
    standardized = InputScaler.fit([features], pixels=False).transform(features)
    np.testing.assert_allclose(standardized, (features - features.mean()) / features.std(), atol=1e-5)


def test_constant_feature_gets_unit_std():
    constant = np.full((5, 1), 7.0)
    assert InputScaler.fit([constant], pixels=False).std == [1]
    assert TargetScaler.fit(constant).std == [1]


def test_inverse_transform_restores_targets(rng):
    targets = rng.normal([5e5, 0], [1e5, 0.01], (50, 2))
    scaler = TargetScaler.fit(targets)
    np.testing.assert_allclose(scaler.transform(targets).std(axis=0), 1, rtol=1e-5)
    np.testing.assert_allclose(scaler.inverse_transform(scaler.transform(targets)), targets, rtol=1e-4, atol=1e-8)


@pytest.mark.parametrize(("mean", "std"), [([], []), ([0, 0], [1]), ([0], [0]), ([np.nan], [1])])
def test_invalid_statistics_raise_input_error(mean, std):
    with pytest.raises(InputError, match="mean and std must be finite"):
        InputScaler(False, mean, std)
    with pytest.raises(InputError, match="mean and std must be finite"):
        TargetScaler(mean, std)
