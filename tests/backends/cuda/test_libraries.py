import pytest

from mlcli.backends.cuda.libraries import preload_cuda_12_libraries

WHEEL_FILES = {
    "nvidia_cublas": ["nvidia/cu13/lib/libcublas.so.13", "nvidia/cu13/lib/libcublasLt.so.13"],
    "nvidia_cublas_cu12": ["nvidia/cublas/lib/libcublas.so.12", "nvidia/cublas/lib/libcublasLt.so.12"],
    "nvidia_cuda_nvrtc_cu12": ["nvidia/cuda_nvrtc/lib/libnvrtc.alt.so.12", "nvidia/cuda_nvrtc/lib/libnvrtc.so.12"],
}


def install_distribution(site_directory, name, files):
    metadata_directory = site_directory / f"{name}-1.0.dist-info"
    metadata_directory.mkdir()
    (metadata_directory / "METADATA").write_text(f"Name: {name}\nVersion: 1.0\n")
    (metadata_directory / "RECORD").write_text("".join(f"{file},,\n" for file in files))
    for file in files:
        (site_directory / file).parent.mkdir(parents=True, exist_ok=True)
        (site_directory / file).touch()


@pytest.mark.parametrize(
    ("cupy_distribution", "expected_names"),
    [("cupy_cuda12x", ["libnvrtc.so.12", "libcublasLt.so.12", "libcublas.so.12"]), ("cupy_cuda13x", [])],
)
def test_cuda_12_libraries_are_preloaded_only_for_cuda_12(cupy_distribution, expected_names, tmp_path, monkeypatch):
    for name, files in (WHEEL_FILES | {cupy_distribution: ["cupy/core.so"]}).items():
        install_distribution(tmp_path, name, files)
    loaded_paths = []
    with monkeypatch.context() as patch:
        patch.setattr("sys.path", [str(tmp_path)])
        patch.setattr("ctypes.CDLL", loaded_paths.append)
        preload_cuda_12_libraries.__wrapped__()
    assert [path.rpartition("/")[2] for path in loaded_paths] == expected_names
