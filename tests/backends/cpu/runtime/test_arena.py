import numpy as np

from mlcli.backends import open_backend
from tests.helpers import assert_close


def test_replay_reads_new_inputs_and_reuses_temporaries(rng):
    ops = open_backend("cpu", 2)
    x = ops.persistent((300, 300))
    temporary_addresses = set()

    def compute_chain():
        y = x
        for _ in range(10):
            y = ops.map(lambda y: y + 1, y)
            temporary_addresses.add(y.ctypes.data)
        (sine,) = ops.python(lambda: (np.sin(y),))
        return ops.matmul(y, sine)

    captured_chain = ops.capture(compute_chain)
    for _ in range(3):
        x[...] = rng.standard_normal(x.shape)
        assert_close(captured_chain(), (x + 10) @ np.sin(x + 10))
    assert max(temporary_addresses) - min(temporary_addresses) < 2 * x.nbytes


def test_buffer_pool_reuses_only_results_without_live_views():
    ops = open_backend("cpu")
    size = 500_000
    viewed_result = ops.to_numpy(np.full(size, 1, np.float32))
    dropped_result = ops.to_numpy(np.full(size, 2, np.float32))
    live_view = viewed_result[5:]
    dropped_address = dropped_result.ctypes.data
    del viewed_result, dropped_result

    assert ops.to_numpy(np.zeros(size, np.float32)).ctypes.data == dropped_address
    assert (live_view == 1).all()
