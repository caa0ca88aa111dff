from pathlib import Path

from tests.cli.helpers import NUMPY_OPTIONS, train_run


def test_only_an_explicit_output_path_is_overwritten(run_mlcli, run_json):
    arguments = ("report", str(train_run()), *NUMPY_OPTIONS)
    Path("report.html").write_text("user content")
    assert run_json(*arguments) == {"report": "report-2.html"}
    assert Path("report.html").read_text() == "user content"

    assert "Overwrote the existing report.html" in run_mlcli(*arguments, "--output", "report.html").err
    assert Path("report.html").read_bytes() == Path("report-2.html").read_bytes()
