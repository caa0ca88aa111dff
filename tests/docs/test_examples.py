"""Runs each page's examples in order, in a directory with small versions of the files that they mention.

An example that cannot run here must be listed in `SKIPPED_COMMANDS` or `SKIPPED_PAGES`, with the reason.
"""

import itertools
import json
import re
import shlex
import shutil
import sys
import types
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import requests
from PIL import Image
from typer.main import get_command

import mlcli
from mlcli.cli.app import app
from mlcli.config import loading
from mlcli.config.yaml import parse_yaml
from mlcli.interop.model_format import MODEL_FORMATS
from mlcli.layers import Layer
from mlcli.training.config import TrainConfig
from tests.docs.helpers import DOCS_DIRECTORY, REPOSITORY_PATH, find_code_blocks, get_page_id

SKIPPED_PAGES = {
    "api.md": "Its code blocks are generated signatures.",
    "writing-a-kernel.md": "Its code blocks are excerpts, which test_pages.py compares with the source.",
}

# Regular expressions. If a skipped command calls mlcli, its arguments are still parsed.
SKIPPED_COMMANDS = {
    r"-m venv |pip install ": "Installs packages. tools/check_wheel.py tests the installation.",
    r"^\S*pytest\b": "Runs these tests.",
    r"^python -m benchmarks\.": "A benchmark that takes minutes, and needs PyTorch, Keras or a GPU.",
    r"^npm pack |mlcli data fetch ": "Downloads a dataset.",
    r"mlcli data add ": "Needs the real archive, whose checksum is verified.",
    r" --hosts ": "Needs other hosts. tests/distributed and tests/sweeps test it with a fake ssh.",
    r"^(mpiexec|srun) ": "Needs an external launcher. tests/distributed/launchers/test_external.py tests mpiexec.",
    r" --install-completion": "Edits the user's shell configuration.",
}

# The configs to train first, for pages whose examples read runs/<config>.
PREREQUISITE_CONFIGS = {"onnx.md": ["mnist"], "runs.md": ["mnist"]}

ALL_PAGES = sorted([*REPOSITORY_PATH.glob("README*.md"), *DOCS_DIRECTORY.glob("*.md")])
PAGES = [page for page in ALL_PAGES if page.name not in SKIPPED_PAGES and find_code_blocks(page)]
SHIPPED_POEM_MODEL = Path("mlcli/generation/poetry/model")
SAMPLE_LIMIT = 64


@pytest.fixture
def example_files(workspace, rng):
    """The user's files that the pages mention, and the parts of a checkout that they use."""
    for directory in ("pets/cat", "pets/dog", "holiday"):
        Path(directory).mkdir(parents=True)
        for index in range(12):
            Image.fromarray(rng.integers(0, 256, (20, 20, 3), np.uint8)).save(f"{directory}/{index}.jpg")
    for name in ("new.jpg", "photo.jpg"):
        shutil.copy("holiday/0.jpg", name)

    rows = "".join(f"{area},{'ab'[area % 2]},{area * 1000.5}\n" for area in rng.integers(20, 200, 80))
    for name in ("homes.csv", "offers.csv", "sold.csv"):
        Path(name).write_text(f"area,town,price\n{rows}")
    Path("names.txt").write_text("cat\ndog\n")

    # Random quatrains, with enough distinct characters to satisfy the tone and rhyme rules.
    run_metadata = json.loads((REPOSITORY_PATH / SHIPPED_POEM_MODEL / "run.json").read_text(encoding="utf-8"))
    characters = re.findall(r"[一-鿿]", run_metadata["data"]["characters"])[:400]
    poems = ["{}，{}。{}，{}。".format(*map("".join, rng.choice(characters, (4, 5)))) for _ in range(200)]
    Path("my-poems.txt").write_text("\n\n".join(poems), encoding="utf-8")

    for directory in ("configs", SHIPPED_POEM_MODEL):
        shutil.copytree(REPOSITORY_PATH / directory, directory)


@pytest.fixture
def small_datasets(monkeypatch):
    """Use a small part of MNIST, replace the Tang corpus with my-poems.txt, and forbid downloads."""
    load_config_file = loading.load_config_file

    def load_config_with_small_dataset(path, *arguments):
        config = load_config_file(path, *arguments)
        if path.name == "config.yaml":  # a run's stored config is already small
            return config
        data_config = config.get("data", {})
        if data_config.get("source") == "mnist":
            data_config.update(limit=SAMPLE_LIMIT, validation=0.001, test=0.001)
        elif data_config.get("source") == "tang":
            corpus_path = str(Path("my-poems.txt").resolve())
            data_config.update(source="poems", path=corpus_path, regular=False, extra=False, limit=SAMPLE_LIMIT)
        return config

    def reject_request(_session, _method, url, **_options):
        pytest.fail(f"An example downloads {url}. Add it to SKIPPED_COMMANDS.")

    monkeypatch.setattr(loading, "load_config_file", load_config_with_small_dataset)
    monkeypatch.setattr(requests.Session, "request", reject_request)


@pytest.fixture
def example_module(monkeypatch):
    """The module in which Python examples run. The classes that they register are removed afterwards."""
    for family in (Layer, mlcli.DataSource, mlcli.Metric, mlcli.Optimizer):
        monkeypatch.setattr(family, "registry", dict(family.registry))
    module = types.ModuleType("example")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    with mock.patch.dict(MODEL_FORMATS):
        yield module


def define_torch_network(module):
    """Define the `torch` and `net` that docs/onnx.md assumes."""
    torch = pytest.importorskip("torch")
    module.torch = torch
    module.net = torch.nn.Sequential()
    module.net.add_module("conv", torch.nn.Conv2d(3, 4, 8, 8))
    module.net.add_module("pool", torch.nn.AdaptiveAvgPool2d(1))
    module.net.add_module("flatten", torch.nn.Flatten())
    module.net.add_module("fc", torch.nn.Linear(4, 2))


def split_commands(script):
    """Return the words of each command in a shell script."""
    commands = []
    for line in script.replace("\\\n", " ").splitlines():
        words = shlex.split(line, comments=True)
        commands += [list(group) for is_separator, group in itertools.groupby(words, "&&".__eq__) if not is_separator]
    return commands


def find_skip_patterns(words):
    return [pattern for pattern in SKIPPED_COMMANDS if re.search(pattern, " ".join(words))]


def parse_mlcli_arguments(arguments):
    """Parse `arguments` like the command line does, but run nothing. Raises a usage error if they are invalid."""
    command = get_command(app)
    while arguments[0] in getattr(command, "commands", {}):
        command = command.commands[arguments[0]]
        arguments = arguments[1:]
    if arguments[0] == "--install-completion":  # parsing this option would run it
        assert any(arguments[0] in parameter.opts for parameter in command.params)
    else:
        command.make_context(command.name, arguments)


def run_command(words, run_cli):
    if find_skip_patterns(words):
        if "mlcli" in words:
            parse_mlcli_arguments(words[words.index("mlcli") + 1 :])
        return

    program, *arguments = words
    assert Path(program).name == "mlcli", f"Cannot run `{shlex.join(words)}`. Add it to SKIPPED_COMMANDS."
    if "--workers" in arguments:
        pytest.importorskip("mpi4py")
    if arguments[0] == "sweep" or any(argument.startswith("data.limit=") for argument in arguments):
        arguments = [argument for argument in arguments if not argument.startswith("data.limit=")]
        arguments.append(f"data.limit={SAMPLE_LIMIT}")
    if ">" in arguments:
        *arguments, _, output_path = arguments
        Path(output_path).write_text(run_cli(*arguments).out, encoding="utf-8")
    else:
        run_cli(*arguments)


def run_config(text):
    """Train a complete config. Of a fragment, build the model, or validate the layers or the `train` section."""
    config = parse_yaml(text, "example.yaml")
    if config is None:  # only comments
        return
    if isinstance(config, list):
        mlcli.Sequential(config, device="numpy")
    elif "extends" in config or {"data", "model"} <= config.keys():
        Path("example.yaml").write_text(text, encoding="utf-8")
        mlcli.train("example.yaml", ["train.epochs=1"])
    else:
        assert config.keys() <= {"data", "model", "train"}
        if "data" in config:
            mlcli.DataSource.from_mapping(config["data"])
        if "model" in config:
            mlcli.Model.from_config({"input": [1, 28, 28]} | config["model"], device="numpy")
        if "train" in config:
            TrainConfig.from_mapping(config["train"])


@pytest.mark.usefixtures("example_files", "small_datasets", "fake_gpu")
@pytest.mark.parametrize("page", PAGES, ids=get_page_id)
def test_examples_run(page, example_module, run_cli):
    for config_name in PREREQUISITE_CONFIGS.get(page.name, []):
        mlcli.train(config_name)
    if page.name == "onnx.md":
        define_torch_network(example_module)

    for language, code in find_code_blocks(page):
        match language:
            case "python":
                exec(compile(code, page.name, "exec"), vars(example_module))
            case "sh":
                for words in split_commands(code):
                    run_command(words, run_cli)
            case "yaml":
                run_config(code)
            case "json":
                json.loads(code)
            case _:
                assert language == "text", "Mark a code block as python, sh, yaml or json, or as text if it is output."

    if page.name == "tutorial.md":
        assert mlcli.evaluate("runs/shapes").scores["accuracy"] > 0.95


def test_every_skip_pattern_matches_an_example():
    scripts = [block.code for page in PAGES for block in find_code_blocks(page) if block.language == "sh"]
    used_patterns = {pattern for words in split_commands("".join(scripts)) for pattern in find_skip_patterns(words)}
    assert used_patterns == SKIPPED_COMMANDS.keys()


def test_invalid_option_of_a_skipped_command_is_detected():
    with pytest.raises(Exception, match="No such option"):
        run_command(["mlcli", "train", "lenet", "--hosts", "attic", "--unknown"], run_cli=None)
