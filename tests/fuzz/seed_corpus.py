"""The seed corpus: one small valid config and dataset per data source, which the fuzz tests mutate."""

import json
from pathlib import Path

import numpy as np
from PIL import Image

from mlcli.config.yaml import dump_yaml
from tests.helpers import write_digits

_POEM_CHARACTERS = "春江花月夜山水风云天人来去不知何处高楼明秋雨寒烟长"
_TRAIN_CONFIG = {"batch_size": 64, "epochs": 2}


def create_table_row(index, price):
    town = ["Köln", "Rome"][index % 2]
    label = "ab"[index // 12]
    return [f"{index % 7}.5", town, f"2024-03-{index + 1:02}", price, label]


def create_quatrain(seed):
    """Return two couplets of random five-character lines."""
    text = "".join(np.random.default_rng(seed).permutation(list(_POEM_CHARACTERS)))
    return [f"{text[:5]}，{text[5:10]}。", f"{text[10:15]}，{text[15:20]}。"]


def format_table(rows, delimiter=","):
    return "".join(delimiter.join(row) + "\n" for row in rows)


TABLE_HEADER = ["size", "town", "day", "price", "kind"]
TABLE_TEXT = format_table([TABLE_HEADER, *(create_table_row(index, f'"${index + 1},200.50"') for index in range(24))])
POEMS = [create_quatrain(seed) for seed in range(24)]
POEM_RECORDS = [{"paragraphs": couplets} for couplets in POEMS]

# By data source. Together they set most config fields, because a mutation can only change a field that is present.
CONFIGS = {
    "idx": {
        "name": "idx",
        "seed": 1,
        "data": {
            "source": "idx",
            "path": "digits",
            "validation": 0.2,
            "limit": 20,
            "augment": {"crop": 1, "flip": True, "cutout": 2},
        },
        "model": {
            "input": [1, 8, 8],
            "blocks": {
                "wide": {"args": {"a": 2}, "layers": [{"conv2d": {"filters": "$a", "kernel": 3, "padding": 1}}]}
            },
            "layers": [
                {"conv2d": {"filters": 2, "kernel": [2, 2], "stride": 1, "dilation": 1, "init": {"normal": 0.1}}},
                {"residual": {"layers": [{"wide": 2}, {"batchnorm": {"eps": 1e-5, "momentum": 0.1}}], "repeat": 1}},
                {"maxpool2d": {"kernel": 2, "stride": 2, "padding": 0, "ceil_mode": True}},
                "flatten",
                {"dropout": 0.1},
                {"dense": {"units": 3, "name": "head", "activation": "softmax"}},
            ],
        },
        "train": {
            **_TRAIN_CONFIG,
            "optimizer": {"sgd": {"momentum": 0.9, "weight_decay": 0.1}},
            "lr": 0.01,
            "schedule": {"cosine": {"warmup": 1}},
            "loss": {"cross_entropy": {"label_smoothing": 0.1, "weight": 1}},
            "metrics": ["accuracy"],
            "clip_norm": 1,
            "early_stopping": 1,
            "freeze": ["conv2d_0"],
            "checkpoint_every": 1,
        },
    },
    "csv": {
        "data": {"source": "csv", "path": "table.csv", "label": "price", "categorical": ["size"], "test": 0.2},
        "model": {"layers": [{"dense": 1}]},
        "train": {**_TRAIN_CONFIG, "loss": "mse", "optimizer": {"adam": {"betas": [0.9, 0.99], "eps": 1e-8}}},
    },
    "npz": {
        "data": {"source": "npz", "path": "arrays.npz", "normalize": True, "task": "classify"},
        "model": {
            "layers": [
                {"gru": {"units": 4}},
                {"slice": {"parts": 2, "axis": 2, "outputs": ["a", "b"]}},
                {"eltwise": {"op": "sum", "coeff": [1, 2], "from": ["a", "b"]}},
                {"tile": {"tiles": 2, "axis": 1}},
                {"reshape": [-1]},
                {"dense": 2},
            ]
        },
        "train": {**_TRAIN_CONFIG, "schedule": "one_cycle"},
    },
    "images": {
        "data": {"source": "images", "path": "images", "size": [6, 6], "channels": 3},
        "model": {"layers": [{"deconv2d": {"filters": 2, "kernel": 2, "stride": 2}}, "globalavgpool"]},
        "train": _TRAIN_CONFIG,
    },
    "poems": {
        "data": {"source": "poems", "path": "poems.json", "length": 24, "validation": 0.3, "regular": True},
        "model": {
            "layers": [{"embedding": {"dim": 4}}, {"lstm": 4}, {"dense": {"units": "vocab", "tie": "embedding_0"}}]
        },
        "train": _TRAIN_CONFIG,
    },
}
DATA_PATHS = {source: config["data"]["path"] for source, config in CONFIGS.items()}
IMAGE_PATH = "images/a/0.png"


def write_datasets():
    """Write each of DATA_PATHS in the working directory."""
    rng = np.random.default_rng(0)
    write_digits(Path("digits"))
    Path("table.csv").write_text(TABLE_TEXT, "utf-8")
    Path("poems.json").write_text(json.dumps(POEM_RECORDS))
    np.savez("arrays.npz", x=rng.normal(size=(20, 3, 2)), y=np.arange(20) % 2)
    for index in range(8):
        class_directory = Path("images", "ab"[index % 2])
        class_directory.mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(0, 256, (9, 7, 3), np.uint8)
        Image.fromarray(pixels).save(class_directory / f"{index}.png")


def write_yaml(path, config):
    Path(path).write_text(dump_yaml(config), "utf-8")
