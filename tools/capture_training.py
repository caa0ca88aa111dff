"""Generate docs/training.svg, a screenshot of `mlcli train mnist` in its last epoch. Needs tmux and an idle machine."""

import io
import re
import subprocess
import tempfile
import time
from pathlib import Path

from rich.console import CONSOLE_SVG_FORMAT, Console
from rich.text import Text

COMMAND = "mlcli train mnist"
TERMINAL_COLUMNS = 80
TERMINAL_ROWS = 24
POLL_INTERVAL_SECONDS = 0.1
LAST_EPOCH_PATTERN = re.compile(r"5/5\n.*step.* [3-8]\d/92")  # epoch 5 of 5, at a step from 30 to 89
OUTPUT_PATH = Path(__file__).parent.parent / "docs" / "training.svg"


def capture_screen(working_directory: str) -> str:
    """Run COMMAND in tmux, and return the screen during the last epoch, with its ANSI color codes."""

    def run_tmux(*arguments: str) -> str:
        socket_path = f"{working_directory}/tmux"
        return subprocess.check_output(["tmux", "-u", "-S", socket_path, *arguments], encoding="utf-8")

    # Fill the kernel cache first, so that no compilation message appears on the screen.
    subprocess.run([*COMMAND.split(), "--run", "warmup"], cwd=working_directory, check=True)
    run_tmux(
        "new-session", "-d", "-c", working_directory, "-x", str(TERMINAL_COLUMNS), "-y", str(TERMINAL_ROWS), COMMAND
    )
    screen = ""
    while not LAST_EPOCH_PATTERN.search(screen):
        time.sleep(POLL_INTERVAL_SECONDS)
        screen = run_tmux("capture-pane", "-p", "-e")
    run_tmux("kill-server")
    return screen.rstrip()


def render_svg(screen: str) -> str:
    console = Console(record=True, width=TERMINAL_COLUMNS, file=io.StringIO())
    console.print(Text(f"$ {COMMAND}"), Text.from_ansi(screen), sep="\n")
    # Rich's template downloads a web font, so local fonts replace it.
    template = re.sub(r"@font-face \{\{.*?\}\}|<!--.*?-->", "", CONSOLE_SVG_FORMAT, flags=re.DOTALL)
    template = template.replace("Fira Code", "Menlo, Consolas, DejaVu Sans Mono")
    template = template.replace("<svg ", '<svg xml:space="preserve" ')  # some viewers drop leading spaces otherwise
    return console.export_svg(title="", code_format=template, unique_id="terminal")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        OUTPUT_PATH.write_text(render_svg(capture_screen(temporary_directory)), encoding="utf-8")
