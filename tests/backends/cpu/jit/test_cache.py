import ast
import importlib.util
import shutil
from pathlib import Path

import pytest

from mlcli.backends import codegen
from mlcli.backends.cpu import jit, kernels
from mlcli.backends.cpu.jit import cache, target
from mlcli.backends.cpu.jit.kernel import Kernel
from tests.backends.cpu.helpers import TRAINING_SCRIPT, run_python

NO_HOME_DIRECTORY_SCRIPT = """
import platformdirs
def raise_runtime_error(_):
    raise RuntimeError
platformdirs.user_cache_path = raise_runtime_error
"""


def relocate_package(package, directory, monkeypatch):
    """Point `package` at a copy of its source in `directory`."""
    shutil.copytree(package.__path__[0], directory, ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(package, "__path__", [str(directory)])


@pytest.mark.parametrize("package", [jit, kernels, codegen], ids=["jit", "kernels", "codegen"])
def test_editing_any_source_file_changes_cache_key(package, tmp_path, monkeypatch):
    relocate_package(package, tmp_path / "copy", monkeypatch)
    source_files = list((tmp_path / "copy").rglob("*.py"))
    keys = {cache.compute_cache_key()}
    for source_file in source_files:
        source_file.write_bytes(source_file.read_bytes() + b"# edited\n")
        keys.add(cache.compute_cache_key())
    assert len(keys) == 1 + len(source_files) > 2


def test_cache_key_does_not_depend_on_directory_name(tmp_path, monkeypatch):
    expected_key = cache.compute_cache_key()
    relocate_package(kernels, tmp_path / "another_name", monkeypatch)
    assert cache.compute_cache_key() == expected_key


def test_cache_key_depends_on_target_cpu(monkeypatch):
    host_key = cache.compute_cache_key()
    monkeypatch.setattr(target, "CPU_FEATURES", target.CPU_FEATURES + ",-fma")
    assert cache.compute_cache_key() != host_key


def test_cache_key_depends_on_numba_environment_variables(monkeypatch):
    default_key = cache.compute_cache_key()
    monkeypatch.setenv("NUMBA_OPT", "0")
    assert cache.compute_cache_key() != default_key


def test_cache_key_depends_on_numba_config_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    default_key = cache.compute_cache_key()
    (tmp_path / ".numba_config.yaml").write_text("opt: 0")
    assert cache.compute_cache_key() != default_key


def test_cache_key_depends_on_numba_version(tmp_path, monkeypatch):
    spec = importlib.util.spec_from_file_location("numba", tmp_path / "__init__.py")
    monkeypatch.setattr(importlib.util, "find_spec", lambda _name: spec)
    (tmp_path / "__init__.py").touch()
    keys = set()
    for version in ("1.0", "1.1"):
        (tmp_path / "_version.py").write_text(f"version = '{version}'")
        keys.add(cache.compute_cache_key())
    assert len(keys) == 2


def test_package_without_source_files_raises_runtime_error(tmp_path, monkeypatch):
    monkeypatch.setattr(kernels, "__path__", [str(tmp_path)])
    with pytest.raises(RuntimeError, match=f"package {kernels.__name__} has no .py files"):
        cache.compute_cache_key()


def test_kernel_outside_source_packages_raises_runtime_error():
    @Kernel
    def do_nothing(_value):
        pass

    with pytest.raises(RuntimeError, match=r"do_nothing .* cache key does not cover"):
        do_nothing(1)


def test_kernel_sources_import_only_modules_that_cache_key_covers():
    """An import from elsewhere could change the machine code without invalidating the cache."""
    imported_names = set()
    for package in (jit, kernels):
        for source_file in Path(package.__path__[0]).rglob("*.py"):
            for node in ast.walk(ast.parse(source_file.read_bytes())):
                if isinstance(node, ast.ImportFrom):
                    imported_names.update(f"{node.module}.{alias.name}" for alias in node.names)
                elif isinstance(node, ast.Import):
                    imported_names.update(alias.name for alias in node.names)
    project_names = {name for name in imported_names if name.startswith("mlcli")}
    allowed_prefixes = (*(package.__name__ for package in cache.SOURCE_PACKAGES), "mlcli.utils.filesystem")
    assert project_names
    assert {name for name in project_names if not name.startswith(allowed_prefixes)} == set()


def test_kernels_compile_once_and_recompile_if_corrupt(tmp_path):
    cold_run = run_python("-c", TRAINING_SCRIPT, MLCLI_CACHE=str(tmp_path))
    assert cold_run.stderr.count("Compiling kernels") == 1
    assert cold_run.stdout.startswith("cpu True")

    warm_run = run_python("-c", TRAINING_SCRIPT, MLCLI_CACHE=str(tmp_path))
    assert warm_run.stderr == ""
    assert warm_run.stdout == cold_run.stdout.replace("True", "False")  # Numba was not imported

    kernel_file = next(tmp_path.glob("kernels/*/run_scheduler_*"))
    other_kernel_file = next(tmp_path.glob("kernels/*/gemm_*"))
    kernel_file.write_bytes(other_kernel_file.read_bytes())
    other_kernel_file.write_bytes(other_kernel_file.read_bytes()[:100])
    assert run_python("-c", TRAINING_SCRIPT, MLCLI_CACHE=str(tmp_path)).stdout == cold_run.stdout


def test_kernels_compiled_with_numba_opt_0_load_without_numba(tmp_path):
    cold_run = run_python("-c", TRAINING_SCRIPT, MLCLI_CACHE=str(tmp_path), NUMBA_OPT="0")
    warm_run = run_python("-c", TRAINING_SCRIPT, MLCLI_CACHE=str(tmp_path), NUMBA_OPT="0")
    assert warm_run.stdout == cold_run.stdout.replace("True", "False")


def test_unwritable_cache_directory_logs_one_warning(tmp_path):
    regular_file = tmp_path / "file"
    regular_file.touch()
    process = run_python("-c", TRAINING_SCRIPT, MLCLI_CACHE=str(regular_file))
    assert process.stderr.count("cannot be cached") == 1
    assert process.stdout.startswith("cpu")


def test_missing_home_directory_logs_one_warning():
    process = run_python("-c", NO_HOME_DIRECTORY_SCRIPT + TRAINING_SCRIPT, MLCLI_CACHE="")
    assert process.stderr.count("cannot be cached") == 1
    assert process.stdout.startswith("cpu")
