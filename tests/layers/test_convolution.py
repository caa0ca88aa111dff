from mlcli import layers as L


def test_same_padding_puts_odd_pixel_at_bottom_and_right():
    conv = L.Conv2D(1, 7, stride=2, padding="same")
    assert conv.get_window((224, 224)).padding == (2, 3, 2, 3)
    assert conv.output_shape((1, 3, 224, 224)) == (1, 1, 112, 112)


def test_dilation_applies_per_axis():
    assert L.Conv2D(1, 3, dilation=(1, 2)).output_shape((1, 1, 10, 10)) == (1, 1, 8, 6)
