"""`mlcli gradcheck`: verify the backward passes of a model."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, TypedDict

from typer import Exit, Option, Typer

from mlcli.cli.error_handling import ExitStatus
from mlcli.cli.options import ConfigArgument, DeviceOption, JsonOption, OverridesArgument, ThreadsOption
from mlcli.cli.startup import suspend_garbage_collection

if TYPE_CHECKING:
    from mlcli.inspection.gradcheck import GradientCheck

app = Typer()


class CheckEntry(TypedDict):
    subject: str
    against: str
    error: float
    limit: float
    passed: bool


class GradcheckDocument(TypedDict):
    passed: bool
    checks: list[CheckEntry]


@app.command("gradcheck", epilog="Example: mlcli gradcheck lenet")
def run_gradcheck_command(
    config: ConfigArgument,
    overrides: OverridesArgument = None,
    batch_size: Annotated[int, Option("--batch", metavar="N", ge=1, description="The number of random samples.")] = 4,
    device: DeviceOption = "cpu",
    threads: ThreadsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Check every backward pass against finite differences.

    The fused kernels are then checked against the unfused layers. The exit status is 1 if any check fails.
    """
    with suspend_garbage_collection():
        from mlcli.backends import open_backend
        from mlcli.cli.ui.console import print_json
        from mlcli.cli.ui.progress import show_progress
        from mlcli.inspection.gradcheck import check_gradients
        from mlcli.inspection.random_inputs import build_graph_from_config
        from mlcli.runs.config import read_config

    with show_progress("Checking gradients"):
        run_config = read_config(config, overrides or ())
        graph = build_graph_from_config(run_config)
        checks = list(check_gradients(graph, open_backend(device, threads), batch_size, run_config.seed))
    all_passed = all(check.passed for check in checks)
    if as_json:
        print_json(GradcheckDocument(passed=all_passed, checks=[_build_check_entry(check) for check in checks]))
    else:
        _print_checks(checks)
    if not all_passed:
        raise Exit(ExitStatus.FAILURE)


def _build_check_entry(check: GradientCheck) -> CheckEntry:
    return {
        "subject": check.subject,
        "against": check.against,
        "error": check.error,
        "limit": check.limit,
        "passed": check.passed,
    }


def _print_checks(checks: Sequence[GradientCheck]) -> None:
    from rich.text import Text

    from mlcli.cli.ui.console import stdout_console
    from mlcli.cli.ui.tables import create_table

    table = create_table("checked", "reference", "error", "", text_column_count=2)
    for check in checks:
        status = Text("ok", "green") if check.passed else Text("FAILED", "bold red")
        table.add_row(check.subject, check.against, f"{check.error:.1e}", status)
    stdout_console.print(table, "", sep="\n")

    failure_count = sum(1 for check in checks if not check.passed)
    if failure_count:
        stdout_console.print(f"{failure_count} of {len(checks)} checks failed.", style="bold")
    else:
        stdout_console.print(f"All {len(checks)} checks passed.", style="bold")
