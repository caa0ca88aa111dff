from tests.distributed.conftest import fake_hosts, list_test_processes  # noqa: F401
