"""Applying a run to unlabeled files."""

import functools
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mlcli.data.dataset import to_numeric_array
from mlcli.data.metadata import DatasetMetadata
from mlcli.data.sources.base import DataSource, PredictionInputs
from mlcli.errors import InputError, UnreadableFileError, suggest_names
from mlcli.model import Model
from mlcli.model.inputs import DataFrame, is_data_frame, select_columns
from mlcli.training import inference
from mlcli.workflows.load import open_run, require_single_batched_input
from mlcli.workflows.outputs import convert_outputs, find_label_term, name_outputs

_MAX_RETAINED_VALUES = 2**23  # 64 MB. More are computed again when they are needed

logger = logging.getLogger(__name__)


class Predictions:
    """One row of predictions for each input sample.

    Attributes:
        inputs: The name of each sample: `file` for an image, `file:line` for a table, `file[row]` for an array,
            and `DataFrame[row]` for a data frame.
        columns: The names of the classes or of the regression targets.
        labels: The most probable class of each sample, or None if the model is not a classifier.
    """

    inputs: list[str]
    columns: list[str]
    labels: list[int | str] | None

    def __init__(self, model: Model, metadata: DatasetMetadata, files: Sequence[PredictionInputs]) -> None:
        self._model = model
        self._files = files
        self._term = find_label_term(model)
        self._classes = metadata.classes if self._term else None
        self._label_names = metadata.label_names or []
        self.inputs = [name for file in files for name in file.names]

        self._retained_batches: list[np.ndarray] | None = None
        retained_batches = []
        top_indices = []
        top_values = []
        for rows, values in self.iterate_values():
            self._require_finite(rows, values)
            top_indices.append(values.argmax(axis=1))
            top_values.append(values.max(axis=1))
            if len(self.inputs) * values.shape[1] <= _MAX_RETAINED_VALUES:
                retained_batches.append(values)
        if retained_batches:  # as one batch, which spares each later pass the overhead of small ones
            self._retained_batches = [np.concatenate(retained_batches)]
        self._top_values = np.concatenate(top_values)

        self.labels = None
        self.columns = name_outputs(model, values.shape[1])
        if self._classes:
            self.labels = [self._classes[index] for index in np.concatenate(top_indices).tolist()]
            self.columns = [str(label) for label in self._classes]

    @functools.cached_property
    def values(self) -> np.ndarray:
        """An array (inputs, columns) of probabilities, or of values in the targets' original units.

        It is allocated on first access. With many classes and samples, use `iterate_values` instead.
        """
        return self._gather_values(range(len(self.columns)))

    def iterate_values(self) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield `(rows, values[rows])` for consecutive batches of rows, without holding all of them in memory."""
        start = 0
        for values in self._retained_batches or self._compute_batches():
            yield slice(start, start + len(values)), values
            start += len(values)

    def select_columns(self, names: Sequence[str]) -> dict[str, list[Any]]:
        """Return columns of the prediction and of the input tables, each with one value per sample.

        Args:
            names: Each is a target column, for its prediction; a column of the input tables, whose cells are returned
                as written; or else `input`, and for a classifier `label`, `probability` or `p(CLASS)`.

        Raises:
            InputError: If a name is unknown or repeated.
        """
        if len(set(names)) < len(names):
            raise InputError(f"Each column may be listed once; got {', '.join(names)}.")
        tables = [file.columns or {} for file in self._files]
        input_names = [name for name in tables[0] if all(name in table for table in tables)]
        default_columns: dict[str, list[Any]] = {"input": self.inputs}
        target_columns: dict[str, list[Any]] = {}
        index_by_name = {name: index for index, name in enumerate(self.columns)}
        if self.labels is not None:
            default_columns |= {"label": self.labels, "probability": self._top_values.tolist()}
            target_columns = dict.fromkeys(self._label_names, self.labels)
            index_by_name = {f"p({name})": index for name, index in index_by_name.items()}
        columns = {name: cells for name, cells in default_columns.items() if name not in input_names} | target_columns

        valid_names = dict.fromkeys([*columns, *input_names, *index_by_name])
        for name in names:
            if name not in valid_names:
                hint = suggest_names(name, valid_names)
                raise InputError(f"'{name}' is a column neither of the prediction nor of every input file. {hint}")

        if value_names := [name for name in names if name in index_by_name]:
            values = self._gather_values([index_by_name[name] for name in value_names])
            columns |= dict(zip(value_names, values.T.tolist(), strict=True))
        for name in set(names) - columns.keys():
            columns[name] = [cell for table in tables for cell in table[name]]
        return {name: columns[name] for name in names}

    def __repr__(self) -> str:
        return f"<Predictions: {len(self.inputs):,} rows, {len(self.columns):,} columns>"

    def _gather_values(self, column_indices: Sequence[int]) -> np.ndarray:
        gathered = np.empty((len(self.inputs), len(column_indices)))
        index_array = np.array(column_indices)
        for rows, values in self.iterate_values():
            gathered[rows] = values[:, index_array]
        return gathered

    def _compute_batches(self) -> Iterator[np.ndarray]:
        network = self._model.network
        output_value = self._term.loss_input if self._term else network.graph.outputs[0]
        for file in self._files:
            for (outputs,) in inference.iterate_batches(network, [output_value], file.dataset):
                values = convert_outputs(self._model, self._term, outputs)
                yield values[:, : len(self._classes)] if self._classes else values  # without surplus output units

    def _require_finite(self, rows: slice, values: np.ndarray) -> None:
        is_finite = np.isfinite(values).all(axis=1)
        if not is_finite.all():
            raise InputError(
                f"The prediction for {self.inputs[rows][is_finite.argmin()]} is not a number. "
                "Check whether the sample's values are far outside the range of the training data."
            )


def predict(
    run: str | Path,
    files: str | Path | Sequence[str | Path] | DataFrame,
    *,
    checkpoint: str | None = None,
    device: str = "cpu",
    threads: int | None = None,
) -> Predictions:
    """Predict the samples in `files`, which are preprocessed like the run's training data.

    Args:
        run: The run directory, or a checkpoint file in it. The training data is not needed.
        files: One or more images, directories of images, tables or NumPy files, as the run's source accepts. Or a
            pandas or Polars DataFrame, whose columns are matched by name.
        checkpoint: "best" or "last". The default is the best.
        device: The backend to compute on.
        threads: The number of CPU threads, or None for the default.

    Raises:
        InputError: If a file does not fit the run, the run is a language model, or a prediction is not finite.
    """
    model, config, metadata = open_run(Path(run), checkpoint, device, threads)
    require_single_batched_input(config)
    if is_data_frame(files):
        return Predictions(model, metadata, [_load_frame(files, model, metadata)])

    source = config.require_data()
    paths = [Path(files)] if isinstance(files, str | Path) else [Path(file) for file in files]
    if not paths:
        raise InputError("files is empty. Pass at least one file to predict.")

    for path in paths:
        if not path.exists():
            raise InputError(f"{path} does not exist. Check the path.")
    return Predictions(model, metadata, _load_files(source, paths, metadata))


def _load_frame(frame: DataFrame, model: Model, metadata: DatasetMetadata) -> PredictionInputs:
    from mlcli.data.sources.tabular.frames import convert_data_frame  # Polars is slow to import

    columns = None
    if encoder := metadata.table_encoder:
        table = convert_data_frame(frame, encoder.create_read_options())
        features = encoder.encode(table)
        columns = table.get_text_columns()
    else:
        features = to_numeric_array(select_columns(frame, model.feature_names) if model.feature_names else frame)
    names = [f"DataFrame[{row}]" for row in range(len(features))]
    return PredictionInputs(names, metadata.create_dataset(features), columns)


def _load_files(source: DataSource, paths: Sequence[Path], metadata: DatasetMetadata) -> list[PredictionInputs]:
    """A corrupt file is named in a warning, unless no file is readable."""
    files = []
    errors = []
    for path in paths:
        try:
            files.append(source.load_prediction_inputs(path, metadata))
        except UnreadableFileError as error:
            errors.append(error)
    raised_error = None if files else errors.pop()
    for skipped_error in errors:
        logger.warning("Left out %s", skipped_error)
    if raised_error:
        raise raised_error
    return files
