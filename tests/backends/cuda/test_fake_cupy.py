"""The fake must be no more permissive than CuPy, or the tests that run on it prove nothing."""

import inspect
import operator
import os
import types

import numpy as np
import pytest

from tests import fake_cupy
from tests.fake_cupy import arrays


@pytest.fixture
def real_cupy():
    """Importing CuPy needs no GPU. CI installs it, and must not skip these tests."""
    if os.environ.get("CI"):
        import cupy

        return cupy
    return pytest.importorskip("cupy")


def list_attribute_paths(namespace):
    for name, value in vars(namespace).items():
        if isinstance(value, types.SimpleNamespace):
            yield from (f"{name}.{path}" for path in list_attribute_paths(value))
        else:
            yield name


@pytest.mark.parametrize(
    "misuse",
    [
        lambda x: x + np.ones(2),
        lambda x: np.asarray(x),
        lambda x: x * [1, 2],
        lambda x: np.maximum.reduce(x),
        lambda x: x.flat,
    ],
)
def test_fake_rejects_unsupported_use(misuse, fake_gpu):
    with pytest.raises((AssertionError, AttributeError, TypeError)):
        misuse(fake_gpu.zeros(2))


def test_cupy_has_every_name_and_keyword_of_the_fake(real_cupy):
    paths = [*list_attribute_paths(fake_cupy.create_cupy_module()), *arrays.UFUNCS]
    paths += [f"ndarray.{name}" for name in arrays.ATTRIBUTES]
    keywords_by_path = dict.fromkeys(paths, ()) | arrays.FUNCTIONS
    keywords_by_path |= {f"ndarray.{name}": keywords for name, keywords in arrays.METHODS.items()}
    for path, keywords in keywords_by_path.items():
        member = operator.attrgetter(path)(real_cupy)
        for keyword in keywords:  # a Cython method has its signature in the first line of its docstring
            signature = str(inspect.signature(member)) if inspect.isfunction(member) else member.__doc__.splitlines()[0]
            assert keyword in signature, path


@pytest.mark.usefixtures("real_cupy")
def test_cublas_has_every_name_and_constant_of_the_fake():
    from nvmath.bindings import cublas

    fake_cublas = fake_cupy.create_cublas_module()
    for path in list_attribute_paths(fake_cublas):
        get_member = operator.attrgetter(path)
        if isinstance(get_member(fake_cublas), int):
            assert get_member(cublas) == get_member(fake_cublas), path
        else:
            assert callable(get_member(cublas)), path
