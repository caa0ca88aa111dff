import pytest
from threadpoolctl import ThreadpoolController

from mlcli.backends.numpy.backend import NumpyBackend, _get_thread_pool_controller


@pytest.mark.parametrize(("options", "expected_count"), [([], 1), (["--threads", "1"], 1), (["--threads", "2"], 2)])
def test_blas_uses_one_thread_unless_the_option_is_given(options, expected_count, run_mlcli, monkeypatch):
    blas_controller = ThreadpoolController().select(user_api="blas")
    if not blas_controller.info():
        pytest.skip("threadpoolctl cannot limit this BLAS, such as Apple's Accelerate")
    _get_thread_pool_controller.cache_clear()  # an earlier test may have loaded SciPy's BLAS since it was created
    thread_counts = set()
    original_matmul = NumpyBackend.matmul

    def record_thread_counts(*args, **kwargs):
        thread_counts.update(pool["num_threads"] for pool in blas_controller.info())
        return original_matmul(*args, **kwargs)

    monkeypatch.setattr(NumpyBackend, "matmul", record_thread_counts)
    with blas_controller.limit(limits=2):  # the limit might be 1 already
        run_mlcli("poem", *options)
    assert thread_counts == {expected_count}


def test_text_output_has_the_title_punctuation_and_tones(run_mlcli, run_json):
    arguments = ("poem", "--form", "wujue", "--seed", "0", "--threads", "1")
    (poem,) = run_json(*arguments)["poems"]
    expected_lines = [
        f"{line}{punctuation}  {tones}"
        for line, punctuation, tones in zip(poem["lines"], "，。，。", poem["tones"], strict=True)
    ]
    assert run_mlcli(*arguments, "--tones").out.splitlines() == [f"五绝 · {poem['rhyme']}", *expected_lines, ""]
