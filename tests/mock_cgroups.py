"""A mock of the cgroup file system."""

from mlcli.utils import cgroups


def install_mock_cgroups(membership, files, directory, monkeypatch):
    """`membership` is the text of /proc/self/cgroup, or None. `files` maps relative paths to their text."""
    monkeypatch.setattr(cgroups, "MEMBERSHIP_FILE", directory / "membership")
    monkeypatch.setattr(cgroups, "CGROUP_ROOT", directory / "cgroup")
    if membership is not None:
        cgroups.MEMBERSHIP_FILE.write_text(membership)
    for name, text in files.items():
        path = cgroups.CGROUP_ROOT / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")
