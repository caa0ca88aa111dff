"""Errors from every stage of loading a config give the file, the line and a fix."""

import pytest

from mlcli import InputError
from tests.config.helpers import MODEL_YAML, create_model_yaml


@pytest.mark.parametrize(
    ("text", "line_number", "expected_message"),
    [
        (create_model_yaml("relu", "conv2d: {filtres: 32}"), 5, "Did you mean 'filters'"),
        (create_model_yaml("conv2d:\n        filters: 3\n        kernal: 3"), 6, "Did you mean 'kernel'"),
        (create_model_yaml("convd2: 3"), 4, "Did you mean 'conv2d'"),
        (create_model_yaml("conv2d:\n        filters: 3\n        kernel: (3, 3)"), 6, "[3, 3]"),
        (create_model_yaml("conv2d: {filters: 3, kernel: (3, 3)}"), 4, "[3, 3]"),
        (create_model_yaml("conv2d:\n      filters: 3"), 5, "'filters' is at the same level as 'conv2d'"),
        (create_model_yaml("dense:10"), 4, "a space after it"),
        (create_model_yaml("dense"), 4, "requires the field 'units'"),
        (create_model_yaml("dense: 0"), 4, "'units' must be greater than or equal to 1"),
        (create_model_yaml("dense: 2.5"), 4, "must be an integer"),
        (create_model_yaml("dense: true"), 4, "must be a number"),
        (create_model_yaml("power: 0.3"), 4, "'power' must be a multiple of 0.5, not 0.3."),
        (create_model_yaml("flatten: 1"), 4, "no short form"),
        (create_model_yaml("dense: {units: 3, activation: rleu}"), 4, "Did you mean 'relu'"),
        (create_model_yaml("dense: {units: 3, activation: flatten}"), 4, "must be an activation"),
        (
            create_model_yaml("flatten", "conv2d: 3"),
            5,
            "conv2d_0: expected images (N, C, H, W), but the input shape is (N, 256)",
        ),
        (create_model_yaml("conv2d: {filters: 3, kernel: 9}"), 4, "9×9 window does not fit the 8×8"),
        (create_model_yaml("reshape: [5, 5]"), 4, "256 elements"),
        (
            create_model_yaml("sequential: [residual: [conv2d: 4]]"),
            4,
            "sequential_0.residual_0: the output shape of 'layers' is (N, 4, 6, 6), "
            "but that of 'shortcut' is (N, 4, 8, 8). Keep",
        ),
        (
            create_model_yaml("relu: {name: a}", "sequential: [tanh: {from: a}]"),
            5,
            "Nothing earlier in this container is named 'a'",
        ),
        (create_model_yaml("relu: {name: a}", "tanh: {name: a}"), 5, "'a' is taken"),
        (create_model_yaml("slice: {parts: 2}", "relu"), 5, "takes 1 input, but gets 2"),
        (create_model_yaml("slice: {parts: 2, outputs: [a]}"), 4, "2 outputs, but 'outputs' has 1 name."),
        (create_model_yaml("dense: {units: 3, tie: nobody}"), 4, "no earlier layer 'nobody'"),
        (create_model_yaml("relu: {repeat: 1000000000}"), 4, "10,000 layers"),
        (create_model_yaml("split: 1000000000"), 4, "limit is 1,024"),
        (create_model_yaml("a") + "  blocks:\n    a: {layers: [b]}\n    b: {layers: [a]}\n", 7, "a → b → a"),
        (create_model_yaml("a") + "  blocks:\n    a: {args: {n: null}, layers: [dense: $n]}\n", 4, "needs 'n'"),
        (create_model_yaml("a: 3") + "  blocks:\n    a: {args: {n: 1}, layers: [dense: $m]}\n", 6, "$m"),
        (MODEL_YAML + "train:\n  lr: 1\n  lr: 2\n", 9, "twice, here and on line 8"),
        (MODEL_YAML + "train:\n  epoch: 2\n", 8, "Did you mean 'epochs'"),
        (MODEL_YAML + "train:\n  lr: 0,01\n", 8, "with a point"),
        (MODEL_YAML + "train:\n  optimizer:\n    sgd:\n      momentun: 0.9\n", 10, "Did you mean 'momentum'"),
        (MODEL_YAML + "trian: {}\n", 7, "Did you mean 'train'"),
        (MODEL_YAML + "data: {source: minst}\n", 7, "Did you mean 'mnist'"),
        (MODEL_YAML + "name: ../up\n", 7, "names a directory"),
        (MODEL_YAML + "train: {lr: 1\n", 7, "Invalid YAML"),
        (MODEL_YAML + "train:\n\tlr: 1\n", 8, "not tabs"),
        (MODEL_YAML + "seed: !!python/object/apply:os.getpid []\n", 7, "tags are not allowed"),
        (MODEL_YAML + "extends: config.yaml\n", 7, "may not extend itself"),
        ("model: missing.yaml\n", 1, "Cannot read"),
    ],
)
def test_error_reports_line_and_fix(text, line_number, expected_message, load_config):
    with pytest.raises(InputError) as error:
        load_config(text)
    assert str(error.value).startswith(f"config.yaml, line {line_number}: ")
    assert expected_message in error.value.message


@pytest.mark.parametrize(
    ("text", "display_name"),
    [
        (MODEL_YAML + "  typo: 1", "model"),
        (MODEL_YAML + "  blocks: {a: {layers: [relu], typo: 1}}", "block"),
        (MODEL_YAML + "train: {typo: 1}", "train"),
        (MODEL_YAML + "train: {optimizer: {sgd: {typo: 1}}}", "sgd"),
        (MODEL_YAML + "data: {source: mnist, typo: 1}", "data"),
    ],
)
def test_section_names_in_errors_match_config_keys(text, display_name, load_config):
    """By default these derive from class names, so renaming a class must not change them unnoticed."""
    with pytest.raises(InputError) as error:
        load_config(text)
    assert error.value.message.startswith(f"{display_name} has no field 'typo'.")
