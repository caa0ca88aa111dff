"""The fake GPU's state: its memory, its streams, and the graphs that they capture."""

import contextlib
from types import SimpleNamespace

import numpy as np


class OutOfMemoryError(MemoryError):
    pass


class CUDARuntimeError(RuntimeError):
    pass


class Device:
    @classmethod
    def reset(cls):
        cls.compute_capability = 9
        cls.free_bytes = 10**10  # the limit for any one array
        cls.synchronization_count = 0
        cls.uploaded_bytes = 0
        cls.launch_count = 0  # of kernels and graphs, by the host
        cls.stream = Stream.null
        cls.allocator = MemoryPool.malloc

    @classmethod
    def enqueue(cls, work):
        if cls.stream.is_capturing():
            cls.stream.captured_work.append(work)
        else:
            cls.launch_count += 1
            work()

    @classmethod
    def require_memory(cls, byte_count):
        if byte_count > cls.free_bytes:
            raise OutOfMemoryError

    @classmethod
    def assert_not_capturing(cls):
        assert not cls.stream.is_capturing(), "host-device transfers and synchronization are illegal during capture"


class Stream:
    ptr = 0

    def __init__(self, non_blocking):
        self.captured_work = None
        self.previous_streams = []

    def __enter__(self):
        self.previous_streams.append(Device.stream)
        Device.stream = self

    def __exit__(self, *_):
        Device.stream = self.previous_streams.pop()

    def is_capturing(self):
        return self.captured_work is not None

    def begin_capture(self):
        assert not self.is_capturing()
        self.captured_work = []

    def end_capture(self):
        if not self.is_capturing():
            raise CUDARuntimeError
        graph = Graph(self.captured_work)
        self.captured_work = None
        return graph

    def synchronize(self):
        Device.assert_not_capturing()
        Device.synchronization_count += 1


Stream.null = Stream(non_blocking=False)


class Graph:
    def __init__(self, captured_work):
        self.captured_work = captured_work

    def launch(self, stream):
        assert not stream.is_capturing()
        Device.launch_count += 1
        for work in self.captured_work:
            work()


class MemoryPool:
    @staticmethod
    def malloc(size):
        memory = np.empty(size, np.uint8)
        return SimpleNamespace(ptr=memory.ctypes.data, device_id=0, owner=memory)

    @staticmethod
    def free_bytes():
        return 0


def create_unowned_memory(address, size, owner, device_id):
    return SimpleNamespace(ptr=address, owner=owner)


@contextlib.contextmanager
def using_allocator(allocator):
    previous_allocator = Device.allocator
    Device.allocator = allocator
    try:
        yield
    finally:
        Device.allocator = previous_allocator
