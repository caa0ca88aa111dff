"""Fuzz tests of the files in a run directory."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st

import mlcli
from mlcli.config.yaml import read_yaml_file
from mlcli.runs.checkpoints import load_checkpoint
from mlcli.runs.config import read_config
from mlcli.runs.directory import RunDirectory
from tests.data.helpers import NUMPY_OPTIONS
from tests.fuzz.harness import assert_acceptance_rate, copy_path, reduce_example_count, run_command
from tests.fuzz.mutations import mutate_bytes, mutate_tree
from tests.fuzz.seed_corpus import CONFIGS, DATA_PATHS, IMAGE_PATH, write_yaml

LAST_CHECKPOINT = "checkpoints/last.safetensors"
RUN_FILES = ["run.json", "config.yaml", "metrics.jsonl", "checkpoints/best.safetensors", LAST_CHECKPOINT]
PREDICTION_INPUTS = DATA_PATHS | {"idx": IMAGE_PATH}
COMMON_COMMANDS = ["eval", "runs", "compare", "report", "export", "pack", "resume"]
TRAINING_OVERRIDES = [
    "train.optimizer=rmsprop",
    "train.optimizer=sgd",
    "train.batch_size=4",
    "train.epochs=5",
    "train.metrics=[]",
    "train.lr=0",
    "data.validation=0.4",
]

sources = st.sampled_from(sorted(CONFIGS))
commands = st.sampled_from([*COMMON_COMMANDS, "predict", "sample", "poem"])
command_pairs = st.lists(commands, min_size=2, max_size=2, unique=True)


@pytest.fixture
def run_commands(corpus_directory):
    """A function that runs commands on runs/<source> in the working directory, and returns whether each succeeded."""

    def run_each(command_names, source):
        run_path = Path("runs", source)
        arguments = {
            "eval": [run_path],
            "predict": [run_path, corpus_directory / PREDICTION_INPUTS[source]],
            "runs": [],
            "compare": [run_path, corpus_directory / run_path],
            "report": [run_path],
            "export": [run_path, "--output", "model.onnx"],
            "pack": [run_path, "--output", "packed"],
            "sample": [run_path, "--length", 3],
            "poem": ["--run", run_path, "--free"],
            "resume": [run_path, "train.epochs=3"],
        }
        return {name: run_command(name, *arguments[name]) for name in command_names}

    return run_each


@st.composite
def mutate_tensors(draw, original):
    """Generate copies of `original` in which one tensor is deleted, renamed, reshaped, cast or made non-finite."""
    tensors = dict(original)
    name = draw(st.sampled_from(sorted(tensors)))
    array = tensors.pop(name)
    variants = [array, array[:0], array[None], np.array(array.sum()), array * np.nan, array + np.inf]
    variants += [array.astype(dtype) for dtype in (bool, np.int64, np.float64, np.float16, np.complex64)]
    replacements = [{}, {"other": array}, *({name: variant} for variant in variants)]
    return tensors | draw(st.sampled_from(replacements))


@pytest.mark.parametrize("source", CONFIGS)
def test_unmutated_run_is_accepted(temporary_workspace, run_commands, source):
    inference_commands = ["sample", "poem"] if source == "poems" else ["predict"]
    command_names = inference_commands + COMMON_COMMANDS
    with temporary_workspace(f"runs/{source}"):
        assert run_commands(command_names, source) == dict.fromkeys(command_names, True)


@given(sources, command_pairs, st.data())
@reduce_example_count
def test_mutated_metadata_does_not_crash(temporary_workspace, run_commands, source, command_names, data):
    with temporary_workspace(f"runs/{source}"):
        path = Path("runs", source, "run.json")
        metadata = data.draw(mutate_tree(json.loads(path.read_bytes())))
        path.write_text(json.dumps(metadata))
        run_commands(command_names, source)


def test_mutated_metadata_is_often_valid(temporary_workspace):
    run = RunDirectory(Path("runs/csv"))

    def write_and_read(metadata):
        run.metadata_path.write_text(json.dumps(metadata))
        run.read_metadata()

    with temporary_workspace("runs/csv"):
        assert_acceptance_rate(mutate_tree(run.read_raw_metadata()), write_and_read)


@given(sources, command_pairs, st.data())
@reduce_example_count
def test_mutated_config_does_not_crash(temporary_workspace, run_commands, source, command_names, data):
    with temporary_workspace(f"runs/{source}"):
        path = Path("runs", source, "config.yaml")
        write_yaml(path, data.draw(mutate_tree(read_yaml_file(path))))
        run_commands(command_names, source)


def test_mutated_config_is_often_valid(temporary_workspace):
    path = Path("runs/csv/config.yaml")

    def write_and_read(config):
        write_yaml(path, config)
        read_config(path)

    with temporary_workspace("runs/csv"):
        assert_acceptance_rate(mutate_tree(read_yaml_file(path)), write_and_read)


@given(st.sampled_from(["compare", "report", "resume"]), st.data())
@reduce_example_count
def test_mutated_metrics_log_does_not_crash(temporary_workspace, run_commands, command_name, data):
    with temporary_workspace("runs/csv"):
        path = Path("runs/csv/metrics.jsonl")
        rows = [json.loads(line) for line in path.read_bytes().splitlines()]
        mutated_rows = data.draw(mutate_tree(rows))
        path.write_text("".join(f"{json.dumps(row)}\n" for row in mutated_rows))
        run_commands([command_name], "csv")


@given(sources, command_pairs, st.data())
@reduce_example_count
def test_mutated_checkpoint_does_not_crash(temporary_workspace, run_commands, source, command_names, data):
    """The files are valid safetensors without a checksum, as another program would write them."""
    with temporary_workspace(f"runs/{source}"):
        last_path = Path("runs", source, LAST_CHECKPOINT)
        tensors = data.draw(mutate_tensors(safetensors.numpy.load_file(last_path)))
        mutated_states = mutate_tree(load_checkpoint(last_path).training_state).map(json.dumps)
        state = data.draw(mutated_states | st.sampled_from(["", "[]"]))
        for path in last_path.parent.iterdir():
            safetensors.numpy.save_file(tensors, path, {"state": state})
        run_commands(command_names, source)


def test_mutated_checkpoint_often_loads(temporary_workspace):
    path = Path("runs/csv", LAST_CHECKPOINT)

    def write_and_load(tensors):
        safetensors.numpy.save_file(tensors, path)
        mlcli.load(path, **NUMPY_OPTIONS)

    with temporary_workspace("runs/csv"):
        assert_acceptance_rate(mutate_tensors(safetensors.numpy.load_file(path)), write_and_load)


@given(sources, st.sampled_from(TRAINING_OVERRIDES), st.permutations(["original", "variant"]))
@reduce_example_count
def test_checkpoint_of_a_similar_run_does_not_crash(corpus_directory, temporary_workspace, source, override, runs):
    checkpoint_run, resumed_run = runs
    with temporary_workspace():
        shutil.copytree(corpus_directory / "runs" / source, "original")
        mlcli.train(corpus_directory / f"{source}.yaml", [override], run="variant", **NUMPY_OPTIONS)
        shutil.copy(Path(checkpoint_run, LAST_CHECKPOINT), Path(resumed_run, LAST_CHECKPOINT))
        run_command("resume", resumed_run, "train.epochs=4")


@given(sources, command_pairs, st.sampled_from([*RUN_FILES, "checkpoints"]), st.data())
@reduce_example_count
def test_corrupt_replaced_or_missing_file_does_not_crash(
    corpus_directory, temporary_workspace, run_commands, source, command_names, file_name, data
):
    with temporary_workspace(f"runs/{source}"):
        path = Path("runs", source, file_name)
        backup_path = path.rename("backup")
        match data.draw(st.sampled_from(["corrupt", "corrupt", "replaced", "replaced", "directory", "missing"])):
            case "corrupt":
                content = backup_path.read_bytes() if backup_path.is_file() else b""
                path.write_bytes(data.draw(mutate_bytes(content)))
            case "replaced":
                other_run = corpus_directory / "runs" / data.draw(sources)
                other_file_name = data.draw(st.sampled_from([file_name] * 9 + RUN_FILES))
                copy_path(other_run / other_file_name, path)
            case "directory":
                path.mkdir()
        run_commands(command_names, source)
