"""Deterministic datasets and configs. expected.json holds what mlcli 0.1.0 made of them, and is never regenerated."""

from pathlib import Path

import numpy as np
from PIL import Image

from tests.helpers import encode_idx

_DENSE = "[flatten, dense: 3]"
_LANGUAGE_MODEL = "[embedding: 4, gru: 4, dense: vocab]"

# name: (data section, layers, loss)
CASES = {
    "table": ("{source: csv, path: table.csv}", _DENSE, "cross_entropy"),
    "regression": ("{source: csv, path: table.csv, label: price, test: 0.3, limit: 20}", "[dense: 1]", "mse"),
    "npz": ("{source: npz, path: tokens.npz}", "[embedding: 2, flatten, dense: 3]", "cross_entropy"),
    "idx": ("{source: idx, path: idx, augment: [flip, crop: 2, cutout: 3]}", _DENSE, "cross_entropy"),
    "images": ("{source: images, path: images, augment: flip}", _DENSE, "cross_entropy"),
    "text": ("{source: text, path: text.txt, length: 12, limit: 30}", _LANGUAGE_MODEL, "cross_entropy"),
    "poems": ("{source: poems, path: poems.txt, validation: 0.2, test: 0.2}", _LANGUAGE_MODEL, "cross_entropy"),
}


def write_case(name):
    """Write all datasets and the config of case `name` to the working directory, and return the config's path."""
    rows = ["size,town,day,price,kind"]
    for n in range(60):
        size = "NA" if n % 7 == 0 else n * n / 4
        town = ("Köln", "Rome", "北京")[n % 3]
        rows.append(f"{size},{town},{n % 28 + 1}/{n % 12 + 1}/2024,{1000 + 37 * n},{'abc'[n % 5 % 3]}")
    Path("table.csv").write_text("\n".join([*rows, "Total,,,99999,"]), "utf-8")

    labels = (np.arange(60) % 3).astype(np.uint8)
    np.savez("tokens.npz", x=np.arange(60 * 4, dtype=np.int64).reshape(60, 4) % 11, y=labels)

    images = (np.arange(60 * 8 * 8) ** 2 % 251).astype(np.uint8).reshape(60, 8, 8)
    Path("idx").mkdir(exist_ok=True)
    Path("idx/train-images-idx3-ubyte").write_bytes(encode_idx(images))
    Path("idx/train-labels-idx1-ubyte").write_bytes(encode_idx(labels))
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        Path(f"images/class{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(f"images/class{label}/{index}.png")

    Path("text.txt").write_bytes(b"the quick brown fox\n" * 30)
    poems = []
    for n in range(60):
        line_length = 7 if n % 2 else 5
        text = "".join(chr(0x4E00 + (n + index * index * (n // 20 + 1)) % 23) for index in range(4 * line_length))
        lines = [text[start : start + line_length] for start in range(0, len(text), line_length)]
        poems.append("{}，{}。{}，{}。".format(*lines))
    Path("poems.txt").write_text("\n".join(poems), "utf-8")

    data, layers, loss = CASES[name]
    config_path = Path(f"{name}.yaml")
    config_path.write_text(f"data: {data}\nmodel: {{layers: {layers}}}\ntrain: {{loss: {loss}, epochs: 1}}\n")
    return config_path
