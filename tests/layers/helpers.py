from mlcli import Model


def build_single_layer_model(layer, input_shape, device="cpu"):
    return Model.from_config({"input": input_shape, "layers": [layer]}, device=device)
