"""Rendering of the report's template into a file."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

import jinja2

from mlcli.backends import open_backend
from mlcli.errors import InputError
from mlcli.report.analysis import analyze_run
from mlcli.report.views import ReportView, build_report_view
from mlcli.runs.comparison import compare_runs
from mlcli.runs.directory import generate_numbered_names
from mlcli.utils import progress
from mlcli.utils.filesystem import write_atomically


def write_report(
    runs: str | Path | Sequence[str | Path],
    output_path: str | Path | None = None,
    *,
    device: str = "cpu",
    threads: int | None = None,
) -> Path:
    """Write an HTML report on one or more runs.

    Args:
        runs: Run directories, or directories of runs such as a sweep's.
        output_path: The file to write or overwrite. By default, the first unused name of report.html, report-2.html
            and so on.
        device: The backend on which the models are evaluated.
        threads: The number of threads of that backend.

    Returns:
        The path of the report.

    Raises:
        InputError: If an argument is invalid. A damaged run is reported in the page instead.
    """
    if output_path is not None:
        output_path = Path(output_path)
        _validate_output_path(output_path)
    open_backend(device, threads)  # an invalid option must raise here, and not become a warning in the page

    comparison = compare_runs(runs)
    analyses = [
        analyze_run(Path(summary.run), device, threads)
        for summary in progress.track_items("Analyzing runs", comparison.runs)
    ]
    page = render_report(build_report_view(comparison, analyses))
    report_path = output_path or _create_numbered_file()
    write_atomically(report_path, page.encode(errors="replace"))  # a file name may contain lone surrogates
    return report_path


def render_report(report: ReportView) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("mlcli.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("report.html").render(report=report)


def _validate_output_path(path: Path) -> None:
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise InputError(f"--output {path} is not an HTML file. Use a name such as report.html.")
    if not path.parent.is_dir():
        raise InputError(f"The directory {path.parent} does not exist. Create it, or choose another --output.")


def _create_numbered_file() -> Path:
    """Create report.html or report-N.html exclusively, so that concurrent commands get different names."""
    stems = generate_numbered_names("report")
    while True:
        path = Path(f"{next(stems)}.html")
        with contextlib.suppress(FileExistsError):
            path.touch(exist_ok=False)
            return path
