"""Carrying the messages of `protocol` over a worker's standard streams, with heartbeats.

Like `protocol`, it must depend only on the standard library.
"""

import contextlib
import os
import queue
import sys
import threading
from collections.abc import Callable
from typing import IO

from mlcli.distributed.protocol import ChannelClosed, Heartbeat, Message, decode_message, encode_message

HEARTBEAT_INTERVAL = 0.5  # seconds
_READ_SIZE = 1 << 16  # bytes
_LINE_PREFIX = b'{"type": '


class Channel:
    """A two-way message stream. Background threads do the I/O, so a blocked peer never blocks the caller.

    Args:
        input_stream: The stream from the peer.
        output_stream: The stream to the peer.
        on_message: Called in the reader thread with each message, and finally with `ChannelClosed`.
        create_heartbeat: Called in the writer thread for each heartbeat.
    """

    def __init__(
        self,
        input_stream: IO[bytes],
        output_stream: IO[bytes],
        on_message: Callable[[Message], None],
        create_heartbeat: Callable[[], Heartbeat] = Heartbeat,
    ) -> None:
        self.has_received_data = False  # set by any byte, so that a long message does not count as silence
        self._on_message = on_message
        self._create_heartbeat = create_heartbeat
        self._outgoing_lines = queue.SimpleQueue[bytes | None]()  # None ends the writer thread
        threading.Thread(target=self._read_messages, args=(input_stream,), daemon=True).start()
        threading.Thread(target=self._write_messages, args=(output_stream,), daemon=True).start()

    def send(self, message: Message) -> None:
        self._outgoing_lines.put(_encode_line(message))

    def close(self) -> None:
        """Close the output stream after the queued messages have been written."""
        self._outgoing_lines.put(None)

    def _read_messages(self, stream: IO[bytes]) -> None:
        buffer = bytearray()
        with stream:
            while chunk := os.read(stream.fileno(), _READ_SIZE):
                self.has_received_data = True
                buffer += chunk
                if b"\n" in chunk:
                    *lines, buffer = buffer.split(b"\n")
                    for line in lines:
                        self._dispatch_line(line)
        self._on_message(ChannelClosed())

    def _dispatch_line(self, line: bytearray) -> None:
        if not line.startswith(_LINE_PREFIX):  # a login script may print to the same stream
            return
        try:
            message = decode_message(line)
        except ValueError:  # from another mlcli version, which its `Hello` will report
            return
        self._on_message(message)

    def _write_messages(self, stream: IO[bytes]) -> None:
        with contextlib.suppress(OSError), stream:  # the reader thread reports a disconnected peer
            while line := self._wait_for_line():
                stream.write(line)
                stream.flush()

    def _wait_for_line(self) -> bytes | None:
        try:
            return self._outgoing_lines.get(timeout=HEARTBEAT_INTERVAL)
        except queue.Empty:
            return _encode_line(self._create_heartbeat())


def _encode_line(message: Message) -> bytes:
    # The leading newline terminates any partial line that a login script has printed.
    return f"\n{encode_message(message)}\n".encode()


class WorkerConnection:
    """A worker's channel to the supervisor. It takes over stdin and stdout, and exits the process when stdin closes.

    Attributes:
        get_pending_call_index: Returns the value that each `Heartbeat` reports. The worker replaces it once MPI is up.
    """

    def __init__(self) -> None:
        self.get_pending_call_index: Callable[[], int | None] = lambda: None
        self._commands = queue.SimpleQueue[Message]()
        output_stream = os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)  # redirect stdout to stderr, so that a library's output cannot corrupt a message
        self._channel = Channel(sys.stdin.buffer, output_stream, self._enqueue_command, self._create_heartbeat)

    def send(self, message: Message) -> None:
        self._channel.send(message)

    def has_command(self) -> bool:
        """Return whether `receive` would return without blocking."""
        return not self._commands.empty()

    def receive(self) -> Message:
        """Block until the supervisor's next command."""
        return self._commands.get()

    def expect[Command: Message](self, command_type: type[Command]) -> Command:
        """Block until the next command, which the protocol requires to be a `command_type`."""
        command = self.receive()
        assert isinstance(command, command_type), f"expected {command_type.__name__}, got {type(command).__name__}"
        return command

    def _create_heartbeat(self) -> Heartbeat:
        return Heartbeat(self.get_pending_call_index())

    def _enqueue_command(self, message: Message) -> None:
        match message:
            case ChannelClosed():
                os._exit(0)
            case Heartbeat():
                pass
            case _:
                self._commands.put(message)
