"""The schema of run.json. Every field names its key explicitly, so renaming an attribute does not change the format."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from mlcli.data.metadata import DatasetMetadata
from mlcli.runs.migrations import FORMAT_VERSION


def _check_device_info(device_info: dict[str, str | int]) -> dict[str, str | int]:
    if not isinstance(device_info.get("device"), str) or not isinstance(device_info.get("threads"), int):
        raise ValueError("must have a device and a number of threads, under the keys 'device' and 'threads'")
    return device_info


# A backend's description: all that must be equal for results to be bit-identical.
DeviceInfo = Annotated[dict[str, str | int], AfterValidator(_check_device_info)]
RunStatus = Literal["running", "finished", "interrupted", "failed"]


class _StoredModel(BaseModel):
    """Constructed by attribute name, and serialized by alias."""

    model_config = ConfigDict(
        defer_build=True, ser_json_inf_nan="constants", validate_by_name=True, serialize_by_alias=True
    )


class WorkersMetadata(_StoredModel):
    """The workers that a run was last started on."""

    settings: Annotated[dict[str, Any], Field(alias="settings")]  # the fields of `Workers`
    threads: Annotated[int | None, Field(alias="threads")]  # as requested; None for the default
    device_info_by_worker: Annotated[dict[str, DeviceInfo], Field(alias="machines")]


class ConfigChange(_StoredModel):
    """A config field that `resume` changed, with effect from the step after `step`."""

    step: Annotated[int, Field(alias="step")]
    key: Annotated[str, Field(alias="key")]  # as in an override, such as train.lr
    old_value: Annotated[Any, Field(alias="old")]
    new_value: Annotated[Any, Field(alias="new")]
    is_reverted: Annotated[bool, Field(alias="reverted")] = False  # training failed, and the finished run was restored


class RunMetadata(_StoredModel):
    """The content of run.json. Progress and scores are those of the last checkpoint."""

    format_version: Annotated[int, Field(alias="format")] = FORMAT_VERSION
    status: Annotated[RunStatus, Field(alias="status")] = "running"
    versions: Annotated[dict[str, str], Field(alias="versions")]  # of mlcli, Python and the numerical libraries
    device_info: Annotated[DeviceInfo, Field(alias="machine")]
    data: Annotated[DatasetMetadata, Field(alias="data")]
    workers: Annotated[WorkersMetadata | None, Field(alias="workers")] = None
    # A copy of the last checkpoint's, for people to read.
    shard_assignments: Annotated[list[dict[str, Any]], Field(alias="shares")] = []
    epoch: Annotated[int, Field(alias="epoch")] = 0
    steps: Annotated[int, Field(alias="steps")] = 0
    seconds: Annotated[float, Field(alias="seconds")] = 0.0
    best_epoch: Annotated[int | None, Field(alias="best_epoch")] = None
    validation: Annotated[dict[str, float] | None, Field(alias="validation")] = None  # the best epoch's scores
    test: Annotated[dict[str, float] | None, Field(alias="test")] = None
    error: Annotated[str | None, Field(alias="error")] = None
    changes: Annotated[list[ConfigChange], Field(alias="changes")] = []
    # The scores of a constant prediction on the split of the final scores, and that prediction.
    baseline: Annotated[dict[str, float] | None, Field(alias="baseline")] = None
    label_means: Annotated[list[float] | None, Field(alias="label_means")] = None
    # Of a model that was trained in Python on a data frame: its columns.
    feature_names: Annotated[list[str] | None, Field(alias="feature_names")] = None

    @property
    def worker_threads(self) -> dict[str, int]:
        """The number of threads of each worker, by name. Empty for a single process."""
        if self.workers is None:
            return {}
        return {name: int(device_info["threads"]) for name, device_info in self.workers.device_info_by_worker.items()}


def parse_metadata(content: Any) -> RunMetadata:
    """Validate the migrated content of run.json.

    Raises:
        ValueError: With the path of the first invalid key, and the cause.
    """
    try:
        return RunMetadata.model_validate(content, by_alias=True, by_name=False)
    except ValidationError as error:
        first_error = error.errors()[0]
        key = ".".join(map(str, first_error["loc"]))
        cause = first_error.get("ctx", {}).get("error") or first_error["msg"]
        raise ValueError(f"{key}: {cause}") from None
