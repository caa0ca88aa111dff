import pytest

from mlcli import InputError
from mlcli.bench.matmul import MatmulProblem, benchmark_matmul


@pytest.mark.parametrize("transposed", [False, True])
def test_every_method_computes_the_complete_product(transposed, fake_clock):
    results = benchmark_matmul(MatmulProblem(5, 4, 3, 2, "float32", transposed, transposed), "cpu", threads=1)
    assert [result.method for result in results] == [
        "triple loop",
        "NumPy on integers",
        "NumPy's BLAS",
        "mlcli's kernel",
    ]
    for result in results:
        assert result.error < 1e-5
        assert not result.extrapolated
        assert result.seconds == fake_clock.tick_seconds
        assert result.gflops == pytest.approx(2 * 2 * 5 * 4 * 3 / result.seconds / 1e9)


def test_slow_method_is_extrapolated_from_a_slice(fake_clock):
    fake_clock.tick_seconds = 10
    results = benchmark_matmul(MatmulProblem(8, 4, 3, 3, "int64", False, False), "numpy", threads=1)
    assert [result.dtype for result in results] == ["int64", "float64"]
    for result in results:
        assert result.extrapolated
        assert result.seconds == 120  # the slice is 2 of 8 rows in 1 of 3 matrices


def test_empty_matrix_raises_input_error():
    with pytest.raises(InputError, match="at least 1; got --size 4 0 4"):
        benchmark_matmul(MatmulProblem(4, 0, 4, 1, "float32", False, False), "numpy")
