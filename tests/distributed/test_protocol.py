import json
import os
import queue

import pytest

from mlcli.distributed.channel import Channel
from mlcli.distributed.protocol import (
    ChannelClosed,
    EpochEndReport,
    Heartbeat,
    Hello,
    PrepareTraining,
    RequestHello,
    StepRecord,
    StopTraining,
    TrainingJob,
    TrialFinished,
    decode_message,
    encode_message,
)
from tests.distributed.helpers import run_python


@pytest.mark.parametrize(
    "message",
    [
        StopTraining(),
        Heartbeat(pending_call_index=0),
        PrepareTraining(TrainingJob("name: a\nseed: 1\n", {"type": "Hello"}, "cpu", None, 1), local_world_size=2),
        EpochEndReport(
            steps=[StepRecord(1, 8, 120, 0.25, 1e-3, {"loss": 0.1 + 0.2})],
            worker_stats=[["a", 0.5, 0.01, 0.002, None]],
            progress_state={"first_loss": float("inf")},
        ),
        TrialFinished({"run.json": "e30="}, "山水", is_input_error=True),
    ],
    ids=lambda message: type(message).__name__,
)
def test_message_round_trips_through_one_json_line(message):
    text = encode_message(message)
    assert "\n" not in text
    assert decode_message(text) == message


def test_handshake_wire_format_is_stable():
    assert json.loads(encode_message(RequestHello())) == {"type": "RequestHello"}
    hello_of_other_version = '{"type": "Hello", "versions": {"mlcli": "9.0"}, "new_field": 1}'
    assert decode_message(hello_of_other_version) == Hello({"mlcli": "9.0"})


@pytest.mark.parametrize("text", ['{"type": "Unknown"}', '{"type": "LogMessage"}', '{"type": ', "[]"])
def test_invalid_message_raises_value_error(text):
    with pytest.raises(ValueError):
        decode_message(text)


def test_channel_skips_login_output_and_unknown_messages():
    read_fd, write_fd = os.pipe()
    received = queue.SimpleQueue()
    channel = Channel(os.fdopen(read_fd, "rb"), open(os.devnull, "wb"), received.put)  # noqa: PTH123, SIM115
    os.write(write_fd, b'Welcome\n{"type": "Unknown"}\n{"type": "Hel')
    os.write(write_fd, b'lo"}\n')
    os.close(write_fd)
    assert [received.get(timeout=30), received.get(timeout=30)] == [Hello(), ChannelClosed()]
    channel.close()


@pytest.mark.parametrize("module", ["distributed.watchdog", "distributed.__main__", "sweeps.__main__"])
def test_worker_entry_points_import_no_heavy_library(module):
    script = f"import sys, mlcli.{module}; assert not {{'numpy', 'pydantic', 'psutil'}} & set(sys.modules)"
    assert run_python(script) == 0
