import pytest


class FakeClock:
    """Replaces the `time` module. Each reading advances it by `tick_seconds`, so no result depends on real speed."""

    def __init__(self):
        self.now = 0.0
        self.tick_seconds = 0.125

    def perf_counter(self):
        self.now += self.tick_seconds
        return self.now

    def sleep(self, seconds):
        pass


@pytest.fixture
def fake_clock(monkeypatch):
    clock = FakeClock()
    for module in ("timing", "matmul", "convolution", "model"):
        monkeypatch.setattr(f"mlcli.bench.{module}.time", clock)
    return clock
