import pytest

from mlcli.runs.migrations import FORMAT_VERSION, NewerFormatError, migrate_checkpoint_state, migrate_metadata


def test_metadata_without_worker_keys_becomes_that_of_a_single_process():
    assert migrate_metadata({"format": 1}) == {"format": 1, "workers": None, "shares": []}


def test_checkpoint_state_without_shard_assignments_gets_none():
    assert migrate_checkpoint_state({"step": 3}) == {"step": 3, "shares": []}


def test_current_content_is_unchanged():
    metadata = {"format": FORMAT_VERSION, "workers": {"threads": 1}, "shares": [{"step": 0}]}
    assert migrate_metadata(metadata) == metadata
    state = {"shares": [[0, {"a": 1.0}]]}
    assert migrate_checkpoint_state(state) == state


@pytest.mark.parametrize("content", [None, [], "text"])
def test_malformed_metadata_is_left_to_validation(content):
    assert migrate_metadata(content) == content


def test_newer_format_raises():
    with pytest.raises(NewerFormatError) as raised:
        migrate_metadata({"format": FORMAT_VERSION + 1})
    assert raised.value.version == FORMAT_VERSION + 1
