def test_document_has_shapes_parameters_and_flops(run_json):
    document = run_json("summary", "small.yaml")
    assert document["parameters"] == 4 * 10 + 3 * 37
    assert document["flops"] == 2 * (4 * 36 * 9 + 3 * 36)
    assert document["layers"][0]["shapes"] == [[None, 4, 6, 6]]


def test_layer_name_is_not_parsed_as_markup(run_mlcli):
    assert "[red]" in run_mlcli("summary", "small.yaml", "model.layers.head.name='[red]'").out


def test_nested_blocks_are_counted_once(run_mlcli):
    assert "77,754 parameters" in run_mlcli("summary", "fashion-resnet").out
