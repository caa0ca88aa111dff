"""Reduction of the time that a command spends importing the library, and tearing it down at exit."""

import contextlib
import gc
from collections.abc import Iterator

_keeps_imports_frozen = False


def keep_imports_frozen() -> None:
    """Exclude the library's objects from all later collections, which shortens the interpreter's exit by 0.1 s.

    Whatever else exists at that point is never finalized either, so this is only for a process that runs one command.
    """
    global _keeps_imports_frozen
    _keeps_imports_frozen = True


@contextlib.contextmanager
def suspend_garbage_collection() -> Iterator[None]:
    """Run imports without the cyclic garbage collector, which would repeatedly scan objects that are never freed."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()  # otherwise the next allocation would trigger a scan of all new objects
        if not _keeps_imports_frozen:
            gc.unfreeze()  # into the oldest generation
        if was_enabled:
            gc.enable()
