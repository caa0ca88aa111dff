from xml.etree import ElementTree

import matplotlib
import pytest

from mlcli.report.charts import draw_charts

CURVES = {"lr": [(1, 0.1), (2, 0.2)], "loss": [(1, 2.0), (2, 1.0)], "val_loss": [(2, 1.5)]}


def test_each_metric_has_one_chart_and_the_learning_rate_is_last():
    loss_chart, learning_rate_chart = draw_charts(["a", "b"], [CURVES, {"loss": [(1, 3.0)]}])
    assert loss_chart.title == "loss"
    assert learning_rate_chart.title == "learning rate"
    assert [group.get("class") for group in ElementTree.fromstring(loss_chart.svg).iterfind(".//g[@class]")] == [
        "curve training color-0",
        "curve training color-1",
        "curve validation color-0",
    ]


@pytest.mark.parametrize(
    "values",
    [[0, 0], [1, 1], [-3, 7], [1e-9, 40], [0.11, 2.9], [0.981, 0.992], [1e-3, 1e30], [2e-38, 9e37], [2e-3, 1.5]],
)
def test_value_axis_has_a_few_distinct_ticks(values):
    (chart,) = draw_charts(["a"], [{"loss": list(enumerate(values))}])
    texts = ElementTree.fromstring(chart.svg).iter("text")
    labels = [text.text for text in texts if "text-anchor: end" in text.get("style")]
    assert 2 <= len(set(labels)) == len(labels) <= 7


@pytest.mark.parametrize("name", ["春眠", r"$\unknown{$", '"></title><script>&amp;'])
def test_run_and_metric_names_stay_text(name):
    (chart,) = draw_charts([name], [{name: [(1, 1.0)]}])
    root = ElementTree.fromstring(chart.svg)
    assert root.get("aria-label") == f"{name} by step"
    assert [title.text for title in root.iter("title")] == [name]
    assert "<script" not in chart.svg


def test_element_ids_are_unique_across_charts():
    charts = draw_charts(["a"], [CURVES | {"val_accuracy": [(2, 0.5)]}])
    ids = [element.get("id") for chart in charts for element in ElementTree.fromstring(chart.svg).iterfind(".//*[@id]")]
    assert ids
    assert len(set(ids)) == len(ids)


def test_user_settings_of_matplotlib_have_no_effect():
    expected = draw_charts(["a"], [CURVES])
    with matplotlib.rc_context({"text.usetex": True, "lines.linestyle": ":"}):
        assert draw_charts(["a"], [CURVES]) == expected
