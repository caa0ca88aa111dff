"""`mlcli report`: write an HTML report."""

from pathlib import Path
from typing import Annotated, TypedDict

from typer import Option, Typer

from mlcli.cli.options import DeviceOption, JsonOption, RunsArgument, ThreadsOption

app = Typer()


class ReportDocument(TypedDict):
    report: str


@app.command("report", epilog="Example: mlcli report runs/mnist --output mnist.html")
def run_report_command(
    runs: RunsArgument,
    output_path: Annotated[
        Path | None,
        Option("--output", metavar="FILE.html", description="The file to write.  [default: a new report.html]"),
    ] = None,
    device: DeviceOption = "cpu",
    threads: ThreadsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write a self-contained HTML report on one or more runs.

    The report shows the training curves, the layers, and misclassified images, filters or generated text.
    """
    from mlcli.cli.ui.console import print_json, print_output_path, warn_on_overwrite
    from mlcli.cli.ui.progress import show_progress

    with warn_on_overwrite(output_path), show_progress("Writing the report"):
        from mlcli.report.html import write_report  # slow: matplotlib builds its font cache on first use

        report_path = write_report(runs, output_path, device=device, threads=threads)
    if as_json:
        print_json(ReportDocument(report=str(report_path)))
    else:
        print_output_path(report_path, report_path.stat().st_size)
