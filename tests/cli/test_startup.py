import gc
import subprocess
import sys

import pytest

from mlcli.cli.startup import suspend_garbage_collection


def test_garbage_collection_resumes_after_a_failed_import():
    with pytest.raises(ImportError), suspend_garbage_collection():
        assert not gc.isenabled()
        raise ImportError
    assert gc.isenabled()
    assert gc.get_freeze_count() == 0


def test_standalone_command_keeps_imports_frozen():
    script = "import atexit, gc, runpy; atexit.register(lambda: print(gc.get_freeze_count())); "
    script += "runpy.run_module('mlcli', run_name='__main__')"
    process = subprocess.run([sys.executable, "-c", script, "layers", "relu"], capture_output=True, check=True)
    assert int(process.stdout.split()[-1]) > 0
