from mlcli import Model


def test_product_gradient_is_finite_where_an_input_is_zero(device):
    config = {"inputs": {"a": [1], "b": [1], "c": [1]}, "layers": [{"eltwise": "prod"}]}
    model = Model.from_config(config, device=device)
    model.forward([[0]], [[2]], [[3]], training=True)
    assert [gradient.item() for gradient in model.backward([[1]])] == [6, 0, 0]


def test_first_of_equal_maxima_receives_eltwise_gradient(device):
    config = {"inputs": {"a": [1], "b": [1], "c": [1]}, "layers": [{"eltwise": "max"}]}
    model = Model.from_config(config, device=device)
    model.forward([[1]], [[2]], [[2]], training=True)
    assert [gradient.item() for gradient in model.backward([[5]])] == [0, 5, 0]
