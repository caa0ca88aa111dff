"""`mlcli sample`: generate unconstrained text."""

from typing import Annotated, TypedDict

from typer import Option, Typer

from mlcli.cli.options import (
    DeviceOption,
    GenerationThreadsOption,
    JsonOption,
    RunArgument,
    SeedOption,
    TemperatureOption,
    TopPOption,
)
from mlcli.cli.startup import suspend_garbage_collection

app = Typer()


class SampleDocument(TypedDict):
    text: str


@app.command("sample", epilog="Example: mlcli sample runs/poem --start 春 --length 100")
def run_sample_command(
    run: RunArgument,
    start: Annotated[str, Option(metavar="TEXT", description="The prompt to continue.")] = "",
    length: Annotated[
        int, Option(metavar="N", ge=1, le=1_000_000, description="The maximum number of characters to generate.")
    ] = 200,
    seed: SeedOption = None,
    temperature: TemperatureOption = 0.8,
    top_p: TopPOption = 0.9,
    device: DeviceOption = "numpy",
    threads: GenerationThreadsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Generate text with a character-level language model."""
    with suspend_garbage_collection():
        from mlcli.cli.ui.console import print_json, stdout_console
        from mlcli.cli.ui.progress import show_progress
        from mlcli.generation.sampling import load_for_generation, sample

    with show_progress("Generating"):
        model = load_for_generation(run, device, threads)
        text = sample(model, start, length, seed=seed, temperature=temperature, top_p=top_p)
    if as_json:
        print_json(SampleDocument(text=text))
    elif stdout_console.is_terminal:
        stdout_console.print(text)
    else:
        print(text)  # a file or a pipe receives tabs and control characters unescaped
