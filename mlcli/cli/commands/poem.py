"""`mlcli poem`: generate Tang poems."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, TypedDict

from typer import Option, Typer

from mlcli.cli.completion import complete_poem_form, complete_run
from mlcli.cli.options import (
    DeviceOption,
    GenerationThreadsOption,
    JsonOption,
    SeedOption,
    TemperatureOption,
    TopPOption,
)
from mlcli.cli.startup import suspend_garbage_collection

if TYPE_CHECKING:
    from rich.text import Text

    from mlcli.generation.poetry.generator import Poem

app = Typer()

_LEVEL_TONE = "平"


class PoemEntry(TypedDict):
    form: str | None
    lines: list[str]  # without punctuation
    rhyme: str | None
    tones: list[str]


class PoemDocument(TypedDict):
    poems: list[PoemEntry]


@app.command("poem", epilog="Example: mlcli poem --start 春 --form qijue --tones")
def run_poem_command(
    start: Annotated[str, Option(metavar="TEXT", description="The first characters or lines.")] = "",
    acrostic: Annotated[str, Option(metavar="TEXT", description="The first character of each line.")] = "",
    form: Annotated[
        str | None,
        Option(
            metavar="F",
            description="wujue, qijue, wulv, qilv, or 五绝, 七绝, 五律, 七律.",
            autocompletion=complete_poem_form,
        ),
    ] = None,
    rhyme: Annotated[str | None, Option(metavar="R", description="A rhyme group, or a character in it.")] = None,
    poem_count: Annotated[int, Option("-n", metavar="N", ge=1, le=10_000, description="The number of poems.")] = 1,
    seed: SeedOption = None,
    temperature: TemperatureOption = 0.8,
    top_p: TopPOption = 0.9,
    script: Annotated[
        Literal["simplified", "traditional"] | None,
        Option(metavar="simplified|traditional", description="The output script.  [default: that of the input]"),
    ] = None,
    free: Annotated[
        bool, Option("--free", description="Disable the constraints on tone, rhyme and, without --form, length.")
    ] = False,
    show_tones: Annotated[bool, Option("--tones", description="Show the tones and the rhyme.")] = False,
    run: Annotated[
        Path | None,
        Option(
            "--run",
            metavar="RUN",
            description="Generate with the model of this run.  [default: the shipped model]",
            autocompletion=complete_run,
        ),
    ] = None,
    device: DeviceOption = "numpy",
    threads: GenerationThreadsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Generate Tang poems that follow the classical rules."""
    with suspend_garbage_collection():
        from mlcli.cli.ui.console import print_json
        from mlcli.cli.ui.progress import show_progress, suspend_progress
        from mlcli.generation.poetry.generator import SHIPPED_MODEL_DIRECTORY, PoemGenerator
        from mlcli.generation.poetry.request import PoemRequest
        from mlcli.generation.sampling import load_for_generation

    request = PoemRequest.from_mapping(
        {
            "start": start,
            "acrostic": acrostic,
            "form": form,
            "rhyme": rhyme,
            "script": script,
            "free": free,
            "n": poem_count,
            "seed": seed,
            "temperature": temperature,
            "top_p": top_p,
        }
    )
    generator = PoemGenerator(load_for_generation(run or SHIPPED_MODEL_DIRECTORY, device, threads))
    entries = []
    with show_progress("Generating" if poem_count > 1 else "", poem_count) as task:
        for poem in generator.generate_poems(request):
            task.completed += 1
            if as_json:
                entries.append(_build_poem_entry(poem))
            else:
                with suspend_progress():
                    _print_poem(poem, show_tones, acrostic_length=len(acrostic))
    if as_json:
        print_json(PoemDocument(poems=entries))


def _build_poem_entry(poem: Poem) -> PoemEntry:
    return {"form": poem.form, "lines": poem.lines, "rhyme": poem.rhyme, "tones": poem.tones}


def _print_poem(poem: Poem, show_tones: bool, acrostic_length: int) -> None:
    """Print a poem in a frame in a terminal, and otherwise as plain lines followed by an empty line."""
    from rich.panel import Panel
    from rich.text import Text

    from mlcli.cli.ui.console import stdout_console
    from mlcli.report.poems import format_poem_title

    title = format_poem_title(poem, include_rhyme=show_tones)
    lines = _render_lines(poem, show_tones, acrostic_length)
    if stdout_console.is_terminal:
        stdout_console.print(Panel.fit(Text("\n").join(lines), title=title or None, border_style="dim", padding=(1, 4)))
        return
    if show_tones:
        stdout_console.print(title)
    stdout_console.print(*lines, "", sep="\n")


def _render_lines(poem: Poem, show_tones: bool, acrostic_length: int) -> list[Text]:
    from rich.text import Text

    from mlcli.report.poems import punctuate_lines

    rendered_lines = []
    for line_index, (line, tone_marks) in enumerate(zip(punctuate_lines(poem), poem.tones, strict=True)):
        text = Text(line)
        if line_index < acrostic_length:
            text.stylize("bold cyan", 0, 1)
        if show_tones:
            if poem.rhyme and _is_rhyming_line(line_index, tone_marks):
                text.stylize("bold red", -2, -1)  # the character before the punctuation mark
            text.append(f"  {tone_marks}", "dim")
        rendered_lines.append(text)
    return rendered_lines


def _is_rhyming_line(line_index: int, tone_marks: str) -> bool:
    """The second line of each couplet rhymes, and so does the first line of a poem if it ends in a level tone."""
    if line_index == 0:
        return tone_marks[-1] == _LEVEL_TONE
    return line_index % 2 == 1
