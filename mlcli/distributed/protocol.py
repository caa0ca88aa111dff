"""The control messages between the supervisor and its workers.

A message is one line of JSON, `{"type": <class name>, <field>: <value>, ...}`, on the worker's standard streams. Under
an external launcher the same JSON travels over MPI. Nothing is ever pickled.

    supervisor                  training worker         supervisor                  sweep worker
                        <--     Hello                                       <--     Hello
    PrepareTraining     -->                             PrepareSweep        -->
                        <--     Ready                                       <--     Ready
    JoinWorld           -->                             RunTrial            -->
                        <--     WorldJoined                                 <--     TrialCheckpoint ...
    StartTraining       -->                                                 <--     TrialFinished
                        <--     ProgressReport ...      RunTrial ...        -->
    CallbacksFinished   -->
                        <--     TrainingFinished

A worker imports this module before it sends its first heartbeat, so it must depend only on the standard library.
"""

import dataclasses
import json
from dataclasses import dataclass, field
from typing import Any, get_args, get_origin

type RankEnvironment = dict[str, str]  # the PMI environment variables with which a process becomes one MPI rank
type EncodedFiles = dict[str, str]  # base64 file contents by path relative to the run directory

_MESSAGE_TYPES: dict[str, type[Message]] = {}


class Message:
    """The base class of messages. A subclass is a dataclass, and its name is its `type` on the wire."""

    def __init_subclass__(cls) -> None:
        _MESSAGE_TYPES[cls.__name__] = cls


# Messages common to all workers


@dataclass
class Hello(Message):
    """A worker's first message.

    It is how a version mismatch is detected, so its name and `versions` must be the same in every mlcli version, and
    every field needs a default.
    """

    versions: dict[str, str] = field(default_factory=dict)
    supervisor_address: str = "127.0.0.1"  # the two ends of the ssh connection, as the worker sees them
    worker_address: str = "127.0.0.1"


@dataclass
class Heartbeat(Message):
    """Sent in both directions whenever a channel has been idle for `channel.HEARTBEAT_INTERVAL`."""

    pending_call_index: int | None = None  # the MPI call in which the worker is blocked, if any


@dataclass
class Ready(Message):
    """The worker has loaded and checked the data. A training worker has also built the model."""

    device_info: dict[str, str | int] = field(default_factory=dict)


@dataclass
class ErrorReport(Message):
    """The worker raised an `InputError`, a `TrainingError`, or an `OSError` with `errno`."""

    text: str
    is_input_error: bool = False
    errno: int | None = None


@dataclass
class LogMessage(Message):
    level: int
    text: str


@dataclass
class StopTraining(Message):
    """Asks the worker to save a checkpoint and stop."""


@dataclass
class ChannelClosed(Message):
    """Generated locally when the peer's stream ends."""


@dataclass
class WorkerLost(Message):
    """Generated locally by `WorkerPool` when a worker has exited or timed out."""

    reason: str  # completes a sentence that begins with the worker's name


# Data-parallel training


@dataclass
class TrainingJob(Message):
    """Everything that a worker needs to load the run's data and build its model."""

    config_yaml: str
    run_metadata: dict[str, Any]
    device: str
    threads: int | None
    average_every: int


@dataclass
class PrepareTraining(Message):
    job: TrainingJob
    local_world_size: int  # the number of workers on the receiver's host


@dataclass
class JoinWorld(Message):
    """Asks the worker to initialize MPI."""

    rank_environment: RankEnvironment
    worker_address: str


@dataclass
class WorldJoined(Message):
    """The worker has initialized MPI."""


@dataclass
class StartTraining(Message):
    run_path: str  # only rank 0, which is on the supervisor's host, opens it
    worker_names: list[str]  # by rank
    fixed_shares: dict[str, float] | None  # by worker name; None to balance by measured speed


@dataclass
class StepRecord:
    """The fields of `Progress` that change at every step."""

    epoch: int
    step: int
    sample_count: int
    seconds: float
    lr: float
    batch_statistics: dict[str, Any]


@dataclass
class ProgressReport(Message):
    """The steps that rank 0 has completed since its previous report."""

    steps: list[StepRecord]
    worker_stats: list[list[Any]]  # the fields of one `WorkerStats` per worker


@dataclass
class TrainBeginReport(ProgressReport):
    """The loop is about to start. Rank 0 blocks until `CallbacksFinished`."""

    progress_state: Any  # a `SerializedProgress`


@dataclass
class EpochEndReport(ProgressReport):
    """An epoch has ended and its checkpoint is on disk. Rank 0 blocks until `CallbacksFinished`."""

    progress_state: Any  # a `SerializedProgress`


@dataclass
class CallbacksFinished(Message):
    should_stop: bool


@dataclass
class TrainingFinished(Message):
    """The worker has left the training loop without an error."""


# Commands that rank 0 broadcasts under an external launcher, in addition to `TrainingJob`


@dataclass
class RequestHello(Message):
    """Asks every rank for its `Hello`. Like `Hello`, it must be the same in every mlcli version."""


@dataclass
class StartFollower(Message):
    worker_names: list[str]  # by rank
    fixed_shares: dict[str, float] | None
    timeout: float  # seconds per MPI call


@dataclass
class Shutdown(Message):
    """Asks the followers to exit."""


# Sweeps


@dataclass
class PrepareSweep(Message):
    data_digests: dict[str, str]  # by the YAML of a config that loads the data
    device: str
    threads: int | None
    local_world_size: int


@dataclass
class RunTrial(Message):
    config_yaml: str
    run_files: EncodedFiles  # the run to resume; empty for a new trial
    init_from_files: EncodedFiles  # the run that `train.init_from` names, if any


@dataclass
class TrialCheckpoint(Message):
    run_files: EncodedFiles


@dataclass
class TrialFinished(Message):
    """The trial has finished, failed or been interrupted, and the worker is idle."""

    run_files: EncodedFiles
    error_text: str | None = None
    is_input_error: bool = False


# Serialization


def encode_message(message: Message) -> str:
    return json.dumps({"type": type(message).__name__, **_get_field_values(message)}, default=_get_field_values)


def decode_message(text: str | bytes | bytearray) -> Message:
    """Parse one message. Unknown fields are ignored, so that the `Hello` of any mlcli version can be read.

    Raises:
        ValueError: `text` is not JSON, has an unknown type, or lacks a required field.
    """
    values = json.loads(text)
    try:
        return _decode_value(_MESSAGE_TYPES[values["type"]], values)
    except (KeyError, TypeError) as error:
        raise ValueError(f"Not a valid message: {error!r}.") from error


def _get_field_values(instance: Any) -> dict[str, Any]:
    """Return a dataclass's fields by name. Unlike `dataclasses.asdict`, this does not copy them."""
    return {item.name: getattr(instance, item.name) for item in dataclasses.fields(instance)}


def _decode_value(annotation: Any, value: Any) -> Any:
    """Rebuild the dataclasses that `annotation` declares, directly or in a list, from parsed JSON."""
    if get_origin(annotation) is list:
        (item_type,) = get_args(annotation)
        return [_decode_value(item_type, item) for item in value]
    if isinstance(annotation, type) and dataclasses.is_dataclass(annotation):
        present_fields = [item for item in dataclasses.fields(annotation) if item.name in value]
        return annotation(**{item.name: _decode_value(item.type, value[item.name]) for item in present_fields})
    return value
