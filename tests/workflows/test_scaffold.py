import errno
import io
import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest

import mlcli
from mlcli.runs.config import read_config
from mlcli.workflows.scaffold import copy_shipped_configs, generate_config
from tests.data.helpers import CLEAN_CSV, NUMPY_OPTIONS, write_image_classes

pytestmark = pytest.mark.usefixtures("workspace")


@pytest.mark.parametrize(
    ("labels", "expected_loss"),
    [(["a"], "cross_entropy"), (["a", "b"], "bce"), (["price"], "mse"), (["a", "price"], "mse")],
)
def test_chosen_loss_fits_the_labels_and_trains(labels, expected_loss):
    Path("table.csv").write_text("x,a,b,price\n" + "".join(f"{n},{n % 2},{n // 8},{n * 100}\n" for n in range(16)))
    config_path = generate_config("table.csv", label=labels).path
    assert read_config(config_path).train.loss[0].kind == expected_loss
    assert mlcli.train(config_path, ["train.epochs=1"], **NUMPY_OPTIONS).steps == 1


def test_label_is_chosen_by_name_and_identifiers_are_dropped():
    rows = "".join(f"{n},{'ab'[n % 2]},name {n},{n / 2}\n" for n in range(20))
    Path("table.csv").write_text(f"userId,Target,name,size\n{rows}")
    source = read_config(generate_config("table.csv").path).data
    assert source.label == ("Target",)
    assert source.drop == ("userId", "name")


def test_spatial_targets_get_a_reshaped_head_and_no_augmentation(rng):
    np.savez("pairs.npz", x=rng.random((20, 1, 16, 16)), y=rng.random((20, 4, 4)))
    config_path = generate_config("pairs.npz").path
    assert "augment" not in config_path.read_text()
    run = mlcli.train(config_path, ["train.epochs=1"], **NUMPY_OPTIONS).run
    assert mlcli.predict(run, "pairs.npz", **NUMPY_OPTIONS).values.shape == (20, 16)


def test_shipped_configs_do_not_overwrite_files():
    Path("mnist.yaml").write_text("user content")
    was_written = copy_shipped_configs(Path())
    assert [path.name for path in was_written if not was_written[path]] == ["mnist.yaml"]
    assert Path("mnist.yaml").read_text() == "user content"


def test_generated_config_does_not_overwrite_a_file():
    Path("table.csv").write_text(CLEAN_CSV, "utf-8")
    Path("table.yaml").write_text("user content")
    with pytest.raises(mlcli.InputError, match="already exists"):
        generate_config("table.csv")
    assert Path("table.yaml").read_text() == "user content"


def write_each_kind_of_data(rng):
    Path("table.csv").write_text(CLEAN_CSV, "utf-8")
    write_image_classes(Path("photos"), 10)
    Path("photos/README.md").write_text("Two classes.")
    np.savez("arrays.npz", x=rng.random((40, 3)), y=np.arange(40) % 2)
    Path("cifar").mkdir()
    for index in range(1, 6):
        records = rng.integers(10, size=(20, 3073), dtype=np.uint8)
        records.tofile(f"cifar/data_batch_{index}.bin")
    Path("notes").mkdir()
    Path("notes/story.txt").write_text("The quick brown fox, it is said, jumps.\nIt lands.\n\n" * 40)
    Path("prose.txt").write_text("今天天气很好，我们去公园散步。回家以后，大家一起吃了晚饭。\n\n" * 40, "utf-8")
    poems = [
        "{}，{}。{}，{}。".format(*map("".join, rng.choice(list("春江花月夜山水风云"), (4, 5)))) for _ in range(60)
    ]
    Path("verses.txt").write_text("\n".join(poems), "utf-8")
    Path("verses.json").write_text(json.dumps([{"paragraphs": [poem]} for poem in poems]))


@pytest.mark.parametrize(
    ("data", "expected_source"),
    [
        ("table.csv", "csv"),
        ("photos", "images"),
        ("arrays.npz", "npz"),
        ("digits", "idx"),
        ("digits/train-labels-idx1-ubyte", "idx"),
        ("cifar", "cifar10"),
        ("notes", "text"),
        ("notes/story.txt", "text"),
        ("prose.txt", "text"),
        ("verses.txt", "poems"),
        ("verses.json", "poems"),
    ],
)
def test_each_kind_of_data_gets_a_config_that_trains(data, expected_source, rng):
    write_each_kind_of_data(rng)
    config_path = generate_config(data, "configs").path
    assert read_config(config_path).data.source == expected_source
    assert mlcli.train(config_path, ["train.epochs=1"], **NUMPY_OPTIONS).validation["loss"] > 0


def test_named_dataset_gets_a_config_without_a_path():
    source = read_config(generate_config("mnist").path).data
    assert (source.source, source.path) == ("mnist", None)


def test_one_hot_labels_are_classes(rng):
    np.savez("noise.npz", x=rng.random((300, 5)), y=np.eye(10)[np.arange(300) % 10])
    result = mlcli.train(generate_config("noise.npz").path, ["train.epochs=1"], **NUMPY_OPTIONS)
    assert mlcli.load(result.run, **NUMPY_OPTIONS).classes == list(range(10))
    assert result.test["accuracy"] < 0.3


@pytest.mark.parametrize(
    ("labels", "task", "expected_loss"),
    [
        (np.arange(120) % 40, None, "cross_entropy"),
        (np.arange(120) % 40 * 7, None, "mse"),
        (np.arange(120) % 40 * 7, "classify", "cross_entropy"),
        (np.arange(120) % 3, "regress", "mse"),
    ],
)
def test_task_overrides_the_loss_that_integer_labels_suggest(labels, task, expected_loss, rng):
    np.savez("arrays.npz", x=rng.random((120, 2)), y=labels)
    assert read_config(generate_config("arrays.npz", task=task).path).train.loss[0].kind == expected_loss


def test_options_are_written_to_the_config(run_cli):
    rows = "".join(f"{n % 7},{n % 3},{n % 4},{n * n % 11},{n % 2}\n" for n in range(40))
    for name in ("table.csv", "held out.csv"):
        Path(name).write_text(f'no,"a, b",zone,2e5,y\n{rows}')
    options = """--label 2e5 --drop 'no,"a, b"' --categorical zone --task regress --test 'held out.csv' --name first"""
    run_cli("init", "configs", "--data", "table.csv", *shlex.split(options))
    config = read_config("configs/first.yaml")
    source = config.data
    assert (config.name, source.label, source.drop, source.categorical) == (
        "first",
        ("2e5",),
        ("no", "a, b"),
        ("zone",),
    )
    assert (source.task, source.test.resolve()) == ("regress", Path("held out.csv").resolve())


def test_classes_and_splits_are_printed(run_cli, rng):
    labels = np.where(np.arange(400) < 4, "fraud", "[ok]")
    np.savez("payments.npz", x=rng.random((400, 2)), y=labels)
    lines = [line.split() for line in run_cli("init", "--data", "payments.npz").out.splitlines()]
    assert ["fraud", "4", "train", "2", "validation", "1", "test", "1"] in lines
    assert ["test", "41", "samples", "random", "samples"] in lines
    assert "2 classes: [ok], fraud" in run_cli("train", "payments.yaml", "train.epochs=1", "--device", "numpy").err


@pytest.mark.parametrize(
    ("data", "advice_pattern"),
    [
        ("table.csv", r"--name=[\w-]+"),
        ("tiny.npz", r"--test=0 and --validation=0"),
        ("files", r"--data files\S+csv|--data '.*'"),
    ],
)
def test_advice_works_as_typed(data, advice_pattern, run_cli):
    Path("files").mkdir()
    for name in ("table.csv", "files/test.csv", "files/train.csv"):
        Path(name).write_text(CLEAN_CSV, "utf-8")
    Path("table.yaml").write_text("user content")
    np.savez("tiny.npz", x=np.eye(2), y=[0.5, 1.5])
    message = run_cli("init", "--data", data, status=2).err
    advice = re.search(advice_pattern, message)[0].replace(" and ", " ")
    config_path = json.loads(run_cli("init", "--data", data, *shlex.split(advice), "--json").out)["config"]
    assert mlcli.train(config_path, ["train.epochs=1"], **NUMPY_OPTIONS).steps > 0


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("--data digits --drop a", "--drop does not apply"),
        ("--data absent", "does not exist"),
        ("--data digits --name a/b", "--name names a directory"),
        ("--data digits --source idy", "Did you mean 'idx'"),
        ("--data table.csv --label size --task classify", "Remove --task"),
        ("--data table.csv --task regress", "require --task=classify"),
        ("--data table.csv --test unlabeled.csv", "--test requires labeled data"),
        ("--task classify", "with --data"),
    ],
)
def test_invalid_option_is_named_and_nothing_is_written(arguments, expected_message, run_cli):
    Path("table.csv").write_text(CLEAN_CSV, "utf-8")
    Path("unlabeled.csv").write_text("size,town\n1.5,Rome\n")
    assert expected_message in run_cli("init", "configs", *arguments.split(), status=2).err
    assert not Path("configs").exists()


def test_full_disk_leaves_nothing_that_blocks_a_retry(monkeypatch):
    class FullDiskFile(io.FileIO):
        def write(self, content):
            raise OSError(errno.ENOSPC, "No space left on device")

    open_path = Path.open

    def open_on_full_disk(path, mode="r", *arguments, **options):
        return FullDiskFile(path, mode) if mode == "xb" else open_path(path, mode, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", open_on_full_disk)
        with pytest.raises(OSError, match="No space"):
            generate_config("digits")
        with pytest.raises(OSError, match="No space"):
            copy_shipped_configs()
    assert generate_config("digits").path.stat().st_size > 0
    assert all(copy_shipped_configs().values())


@pytest.mark.parametrize("step", [1, -1])
def test_latest_rows_of_a_table_in_date_order_are_held_out(step, rng):
    days = (np.datetime64("2020-01-01") + np.arange(100))[::step]
    Path("weather.csv").write_text("day,temperature\n" + "".join(f"{day},{rng.normal():.2f}\n" for day in days))
    test_rows = read_config(generate_config("weather.csv").path).load_splits().test.rows
    assert sorted(days[test_rows]) == sorted(days)[-10:]


def test_ambiguous_table_is_resolved_by_options(run_cli):
    rows = [f"{31 + n}.690\t0{1 + n % 9}/0{1 + n % 7}/2024\t{'ab'[n % 2]}\n" for n in range(30)]
    Path("table.csv").write_text("size\tday\ty\n" + "".join(rows))
    assert "Set --decimal" in run_cli("init", "--data", "table.csv", status=2).err
    output = run_cli("init", "--data", "table.csv", "--decimal", ",", "--date-order", "day").out
    assert re.search(r"day +date, day first +feature", output)
    assert mlcli.train("table.yaml", ["train.epochs=1"], **NUMPY_OPTIONS).steps > 0


def test_repeated_notice_about_the_data_is_printed_once(run_cli):
    write_image_classes(Path("photos"), 10)
    Path("photos/[red]/broken.png").write_text("not an image")
    assert run_cli("init", "--data", "photos").err.count("broken.png") == 1


@pytest.mark.parametrize(("encoding", "expected_field"), [("gbk", "gb18030"), ("utf-8", None)])
def test_encoding_of_text_is_printed_with_a_sample_and_stored(encoding, expected_field):
    Path("diary.txt").write_text("今天天气很好，我们去公园散步。回家以后，大家一起吃了晚饭。\n" * 40, encoding)
    generated = generate_config("diary.txt")
    [(_, sample)] = dict(generated.description)["Encoding"]
    assert sample.startswith("今天天气很好")
    assert read_config(generated.path).data.encoding == expected_field


@pytest.mark.parametrize(("validation", "expected_train_size"), [(None, 50), (0.2, 40)])
def test_generated_config_with_test_0_holds_out_only_a_stated_validation_fraction(validation, expected_train_size, rng):
    np.savez("samples.npz", x=rng.random((50, 3)), y=np.arange(50) % 2)
    config_path = generate_config("samples.npz", validation=validation).path
    assert read_config(config_path).data.validation == (validation or 0.1)
    assert len(read_config(config_path, ["data.test=0"]).load_splits().train) == expected_train_size


def test_warning_names_the_option_instead_of_the_field(run_cli):
    Path("table.csv").write_text("city,label\n" + "Köln,a\nRom,b\n" * 20, "cp1252")
    stderr = run_cli("init", "--data", "table.csv").err
    assert "--encoding" in stderr
    assert "data.encoding" not in stderr
    assert stderr.count("samples are distinct") == 1
