import pytest

from tests.backends.cpu.guard_pages import GUARD_SIDES, use_guard_pages


@pytest.fixture(params=GUARD_SIDES)
def guard_pages(request):
    """Run the test twice: with a guard page after every buffer, and with one before it."""
    with use_guard_pages(request.param):
        yield
