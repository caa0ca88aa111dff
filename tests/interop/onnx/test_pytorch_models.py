"""Models from both of PyTorch's exporters reproduce PyTorch's outputs after the import, for any batch size."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from mlcli import import_onnx, load
from tests.helpers import assert_close

torch = pytest.importorskip("torch")

from tests.interop.onnx.torch_models import MODEL_CASES  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")

EXPORT_OPTIONS = {
    "dynamo-dynamic": {"dynamo": True, "batch_size": 2, "dynamic_shapes": [{0: "batch"}]},
    "dynamo-static": {"dynamo": True},
    "torchscript-dynamic": {"batch_size": 2, "input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}},
    "torchscript-unfolded": {"batch_size": 4, "do_constant_folding": False},
    "torchscript-opset14": {"opset_version": 14},
}


def export_torch_model(name, path, *, dynamo=False, batch_size=1, **export_options):
    """Create the model `name`, export it to `path`, and return it in evaluation mode."""
    torch.manual_seed(0)
    case = MODEL_CASES[name]
    model = case.create_model()
    with torch.no_grad():  # move the running statistics, scales and biases away from their initial 0 or 1
        model(case.create_batch(8))
        for parameter in model.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
    example_inputs = (case.create_batch(batch_size),)
    torch.onnx.export(model.eval(), example_inputs, path, dynamo=dynamo, verbose=False, **export_options)
    return model


def write_color_images(directory, rng):
    """Write 20 noisy 16×16 images for each of the classes "red" and "blue"."""
    for class_name, color in (("red", (200, 0, 0)), ("blue", (0, 0, 200))):
        (directory / class_name).mkdir(parents=True)
        for index in range(20):
            pixels = (rng.integers(0, 50, (16, 16, 3)) + color).astype(np.uint8)
            Image.fromarray(pixels).save(directory / class_name / f"{index}.png")


@pytest.mark.parametrize("name", MODEL_CASES)
@pytest.mark.parametrize("export_mode", EXPORT_OPTIONS)
def test_imported_model_matches_pytorch(name, export_mode, tmp_path):
    torch_model = export_torch_model(name, tmp_path / "model.onnx", **EXPORT_OPTIONS[export_mode])
    model = load(import_onnx(tmp_path / "model.onnx", tmp_path / "run"), device="numpy")
    x = MODEL_CASES[name].create_batch(3)
    assert_close(model.predict(x.numpy()), torch_model(x).detach())


@pytest.mark.parametrize("dynamo", [False, True])
def test_layers_are_named_after_pytorch_modules(dynamo, run_mlcli):
    export_torch_model("resnet", "resnet.onnx", dynamo=dynamo)
    run_mlcli("import", "resnet.onnx")
    config = Path("runs/resnet/config.yaml").read_text()
    assert "- conv2d: {filters: 16, kernel: 3, stride: 2, padding: 1, activation: relu, name: layer2_0_conv1}" in config
    assert json.loads(run_mlcli("summary", "runs/resnet", "--json").out)["layers"][-1]["name"] == "fc"


def test_imported_classifier_predicts_evaluates_and_fine_tunes(run_mlcli, rng):
    torch_model = export_torch_model("mobilenet", "mobile.onnx")
    write_color_images(Path("colors"), rng)
    class_names = ["red", "blue", *(f"other {index}" for index in range(8))]
    Path("names.txt").write_text("\r\n".join(class_names) + "\r\n\r\n", encoding="utf-16")
    run_mlcli("import", "mobile.onnx", "--classes", "names.txt", "--mean", "0.4,0.5,0.6", "--std", "0.25")

    image_path = "colors/blue/19.png"
    with Image.open(image_path) as image:
        normalized_image = (np.asarray(image) / 255 - [0.4, 0.5, 0.6]) / 0.25
    x = torch.tensor(normalized_image, dtype=torch.float32).permute(2, 0, 1).unsqueeze(0)
    (prediction,) = json.loads(run_mlcli("predict", "runs/mobile", image_path, "--json").out)["predictions"]
    assert_close([prediction["probabilities"][name] for name in class_names], torch_model(x).exp()[0].detach())

    metrics = json.loads(run_mlcli("eval", "runs/mobile", "--data", "colors", "--json").out)
    assert np.sum(metrics["confusion"], axis=1).tolist() == [20, 20] + [0] * 8

    overrides = ["data.path=colors", "model.layers.head_1.units=2", "train.init_from={run: runs/mobile, skip: head_1}"]
    fine_tuning = run_mlcli("train", "runs/mobile", *overrides, "train.epochs=15", "train.lr=0.01", "--json")
    assert "New: head_1" in fine_tuning.err
    assert json.loads(fine_tuning.out)["test"]["accuracy"] == 1
