"""The `images` source."""

import contextlib
import logging
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
from pydantic import Field, FiniteFloat, TypeAdapter, ValidationError

from mlcli.config.fields import SizePair
from mlcli.data.description import DescriptionSection
from mlcli.data.metadata import DatasetMetadata
from mlcli.data.normalization import InputScaler
from mlcli.data.pretrained import PretrainedData
from mlcli.data.recipes import SuggestedField
from mlcli.data.sources.file_types import FileType
from mlcli.data.sources.images.files import scan_directory
from mlcli.data.sources.images.layout import ImageSplit, Layout, find_layout
from mlcli.data.sources.images.pixel_range import PixelRange
from mlcli.data.sources.supervised import LabeledData, RawInputs, SupervisedSource
from mlcli.errors import InputError, Location
from mlcli.utils.formatting import format_count
from mlcli.utils.shapes import Shape

if TYPE_CHECKING:  # Pillow is slow to import
    from mlcli.data.sources.images.loading import ResizedImages
    from mlcli.data.sources.images.prediction import ImagePreprocessor

logger = logging.getLogger(__name__)


class ImageSource(SupervisedSource):
    """A directory with one subdirectory of image files per class, optionally below train/, val/ and test/."""

    kind = "images"
    accepted_file_types = (FileType.DIRECTORY,)
    path_description = "a directory with one subdirectory of images per class"
    input_shape_field = "size"
    standardizes_targets = False
    has_validation_files = True

    size: SizePair | None = Field(
        default=None, description="The height and width that images are resized to. By default they are inferred."
    )
    channels: Literal[1, 3] | None = Field(
        default=None, description="1 for grayscale, or 3 for RGB. By default it is inferred from the images."
    )

    def resolve_path(self, path: Path, location: Location | None) -> Path:
        path = super().resolve_path(path, location)
        if not path.is_dir():
            raise InputError(f"{path} is a file. Specify {self.path_description}.", location)
        return path

    def read_split(self, path: Path, split: str, metadata: DatasetMetadata | None) -> LabeledData | None:
        if metadata and not metadata.has_image_inputs:
            raise InputError(
                f"The run takes samples of shape {list(metadata.input_shape)}, not images. "
                "Pass data in the format of the training data."
            )
        layout = _find_layout(path, metadata)
        # `eval --data` may ask for a directory that training does not use.
        is_used_in_training = path == self.path and (split == "train" or (split == "validation" and self.validation))
        splits = self._select_splits(layout) if is_used_in_training else _use_validation_as_test(layout.splits)
        if split not in splits:
            return None
        images = _read_images(splits[split], metadata.input_shape if metadata else self._infer_shape(), metadata)
        left_out = _describe_errors(splits[split], images)
        if split == "train" or path != self.path:  # `load_splits` reads each split in turn
            left_out = layout.left_out + left_out
        for description in left_out:
            logger.warning("Left out %s.", description)
        if not len(images):
            raise InputError(f"No image in {splits[split].directories[0]} can be read. Replace the files.")
        labels = [label for index, label in enumerate(splits[split].labels) if index not in images.errors]
        return images, np.array(labels)

    def read_fallback_split(
        self, path: Path, metadata: DatasetMetadata | None, location: Location | None
    ) -> LabeledData:
        data = self.read_split(path, "train", metadata)
        if data is None:
            raise _create_missing_classes_error(path, location)
        return data

    def fit_encoder(self, inputs: ResizedImages, train_rows: np.ndarray) -> PixelRange | None:
        return inputs.fit_pixel_range(train_rows)

    def inherit_fields(self, pretrained: PretrainedData) -> Self:
        if not pretrained.keeps_inputs or not pretrained.metadata.has_image_inputs:
            return self
        channels, *size = pretrained.metadata.input_shape
        return self.model_copy(update={"channels": self.channels or channels, "size": self.size or tuple(size)})

    def inherit_encoder(self, inputs: ResizedImages, pretrained_encoder: PixelRange) -> PixelRange | None:
        """Keep the pretrained range, unless it would clip the new images."""
        pixel_range = inputs.fit_pixel_range(np.arange(len(inputs)))
        if pixel_range is None or pretrained_encoder.covers(pixel_range):
            return pretrained_encoder
        logger.warning("Using the pixel range %s, which exceeds the pretrained %s.", pixel_range, pretrained_encoder)
        return pixel_range

    def encode_inputs(self, inputs: RawInputs, encoder: PixelRange | None) -> np.ndarray:
        return inputs if isinstance(inputs, np.ndarray) else inputs.to_pixels(encoder)  # prediction inputs are arrays

    def store_encoder(self, metadata: DatasetMetadata, encoder: PixelRange | None) -> DatasetMetadata:
        if encoder is None:
            return replace(metadata, source_state=None)
        state = {"pixel_range": [encoder.low, encoder.high], "has_integer_pixels": encoder.is_integer}
        return replace(metadata, source_state=state)

    def get_stored_encoder(self, metadata: DatasetMetadata) -> PixelRange | None:
        state = metadata.source_state
        if state is None:
            return None
        with contextlib.suppress(ValidationError, LookupError, TypeError):
            low, high = TypeAdapter(tuple[FiniteFloat, FiniteFloat]).validate_python(state["pixel_range"])
            if low < high:
                return PixelRange(low, high, bool(state.get("has_integer_pixels")))
        raise InputError("The run is damaged: its pixel_range is not two increasing numbers. Copy the run again.")

    def fit_input_scaler(
        self, inputs: np.ndarray, train_rows: np.ndarray, encoder: Any, has_token_inputs: bool
    ) -> InputScaler:
        scaler = super().fit_input_scaler(inputs, train_rows, encoder, has_token_inputs)
        return replace(scaler, pixels=not has_token_inputs)  # float inputs are pixels too, in [0, 1]

    def create_image_preprocessor(self, metadata: DatasetMetadata) -> ImagePreprocessor:
        return replace(super().create_image_preprocessor(metadata), pixel_range=self.get_stored_encoder(metadata))

    def describe_data(self, metadata: DatasetMetadata) -> list[DescriptionSection]:
        layout = _find_layout(self.locate_data(), metadata)
        splits = self._select_splits(layout)
        rows = []
        left_out = list(layout.left_out)
        for name, split in splits.items():
            images = _read_images(split, metadata.input_shape, metadata)
            rows.append([name, ", ".join(map(str, split.directories)), format_count(len(images), "image")])
            left_out += _describe_errors(split, images)

        sections = [*super().describe_data(metadata), DescriptionSection("Directories", rows)]
        if pixel_range := self.get_stored_encoder(metadata):
            sections.append(DescriptionSection("Pixel range", [[str(pixel_range)]]))
        if left_out:
            sections.append(DescriptionSection("Left out", [[description] for description in left_out]))
        return sections

    def suggest_fields(self, metadata: DatasetMetadata) -> list[SuggestedField]:
        return [
            SuggestedField("size", list(metadata.input_shape[1:]), "every image is resized to this height and width")
        ]

    def _select_splits(self, layout: Layout) -> dict[str, ImageSplit]:
        """Return the splits that `test` and `validation` select, and add the others to `layout.left_out`."""
        splits = _use_validation_as_test(layout.splits) if self.test is None else dict(layout.splits)
        test_path = self.test.resolve() if isinstance(self.test, Path) else None
        is_overridden = {"validation": self.validation == 0, "test": self.test is not None}
        for name, split in list(splits.items()):
            if name != "train" and split.directories[0].resolve() == test_path:
                del splits[name]  # it is read as `data.test`
            elif is_overridden.get(name):
                del splits[name]
                count = format_count(len(split.files), "image")
                directories = ", ".join(map(str, split.directories))
                layout.left_out.append(f"{count} in {directories}: data.{name} is {getattr(self, name)}")
        return splits

    def _infer_shape(self) -> Shape:
        from mlcli.data.sources.images.loading import infer_image_shape

        root = self.locate_data()
        train = _find_layout(root, None).splits.get("train")
        if train is None:
            raise _create_missing_classes_error(root, self.get_location("path"))
        inferred_channels, *inferred_size = infer_image_shape(root, train.files)
        return self.channels or inferred_channels, *(self.size or inferred_size)


def _find_layout(root: Path, metadata: DatasetMetadata | None) -> Layout:
    directory = scan_directory(root)
    if metadata and metadata.rules_version == 1 and not metadata.is_imported:
        from mlcli.data.sources.images import format_1

        return format_1.find_layout(directory)
    run_classes = metadata.classes if metadata else None
    return find_layout(directory, [str(label) for label in run_classes or ()])


def _use_validation_as_test(splits: dict[str, ImageSplit]) -> dict[str, ImageSplit]:
    """Without a test directory, the validation directory is the test split."""
    if "test" in splits:
        return dict(splits)
    return {"test" if name == "validation" else name: split for name, split in splits.items()}


def _read_images(split: ImageSplit, shape: Shape, metadata: DatasetMetadata | None) -> ResizedImages:
    from mlcli.data.sources.images.loading import read_images

    uses_format_1 = metadata is not None and metadata.rules_version == 1
    return read_images(split.directories[0], split.files, shape, uses_format_1)


def _describe_errors(split: ImageSplit, images: ResizedImages) -> list[str]:
    return [f"{split.files[index]}: {message.removesuffix('.')}" for index, message in images.errors.items()]


def _create_missing_classes_error(root: Path, location: Location | None) -> InputError:
    return InputError(
        f"{root} has no subdirectories of images for training. Use one per class, as in {root / 'cat/1.jpg'} or "
        f"{root / 'train/cat/1.jpg'}.",
        location,
    )
