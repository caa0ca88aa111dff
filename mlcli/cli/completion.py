"""Shell completion of argument and option values.

Typer keeps the candidates that start with the incomplete word. If none is left, the shell completes file names.
"""

import re
from collections.abc import Callable, Iterable
from pathlib import Path

from mlcli.utils import resources


def create_choice_completer(*choices: str) -> Callable[[], list[str]]:
    return lambda: list(choices)


def complete_config(incomplete: str) -> list[str]:
    shipped_names = sorted(path.stem for path in resources.CONFIG_DIRECTORY.glob("*.yaml"))
    return shipped_names + _complete_path(incomplete, Path().glob("*.y*ml"))


def complete_run(incomplete: str) -> list[str]:
    from mlcli.runs.directory import DEFAULT_RUNS_DIRECTORY, find_child_runs

    return _complete_path(incomplete, [*DEFAULT_RUNS_DIRECTORY.glob("*/"), *find_child_runs(Path())])


def complete_kind() -> list[str]:
    from mlcli.inspection.schema import FAMILIES

    return sorted({name for base_class in FAMILIES for name in base_class.registry})


def complete_dataset() -> list[str]:
    from mlcli.data.datasets import DATASET_NAMES

    return list(DATASET_NAMES)


def complete_poem_form() -> list[str]:
    from mlcli.generation.poetry.prosody import FORMS

    return [form.name for form in FORMS] + [form.title for form in FORMS]


def _complete_path(incomplete: str, paths: Iterable[Path]) -> list[str]:
    # Only the shell can descend into directories and quote names, so both cases are left to it.
    if "/" in incomplete:
        return []
    names = (path.as_posix() for path in paths)
    return sorted(name for name in names if re.fullmatch(r"[\w./-]+", name))
