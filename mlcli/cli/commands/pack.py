"""`mlcli pack`: make a compact copy of a run."""

from pathlib import Path
from typing import Annotated, TypedDict

from typer import Option, Typer

from mlcli.cli.options import DeviceOption, JsonOption, KeepRareCategoriesOption, RunArgument, ThreadsOption

app = Typer()


class PackDocument(TypedDict):
    run: str
    bytes: int


@app.command("pack", epilog="Example: mlcli pack runs/poet --output small-poet")
def run_pack_command(
    run: RunArgument,
    output_directory: Annotated[Path, Option("--output", metavar="DIR", description="The directory to create.")],
    keep_rare_categories: KeepRareCategoriesOption = False,
    device: DeviceOption = "cpu",
    threads: ThreadsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Make a compact copy of a run, for sharing.

    The copy has the best weights, in float16 unless that changes its scores. It has no path and no rare cell.
    """
    from mlcli.cli.ui.console import print_json, print_output_path
    from mlcli.cli.ui.progress import show_progress
    from mlcli.workflows.pack import pack_run

    with show_progress("Packing"):
        pack_run(run, output_directory, keep_rare_categories=keep_rare_categories, device=device, threads=threads)
    byte_count = sum(path.stat().st_size for path in output_directory.rglob("*") if path.is_file())
    if as_json:
        print_json(PackDocument(run=str(output_directory), bytes=byte_count))
    else:
        print_output_path(output_directory, byte_count)
