import dataclasses
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from mlcli.report.analysis import analyze_run
from mlcli.report.html import write_report
from tests.cli.helpers import assert_contains_all, train_language_model, train_run

pytestmark = pytest.mark.usefixtures("workspace")


def generate_page(run):
    return write_report([Path(run)], device="numpy", threads=1).read_text(encoding="utf-8")


def test_page_is_self_contained_and_escapes_layer_names():
    page = generate_page(train_run("train.lr=1e-6", "model.layers.head.name=<script>"))
    assert_contains_all(page, "<svg", "Confusion matrix", "Worst misclassifications", "&lt;script&gt;")
    assert "<script" not in page
    assert page.count('alt="Filter') == 4
    assert all(link.startswith(("data:", "#")) for link in re.findall(r'(?:src|href)="([^"]*)', page))
    assert "://" not in page


def test_damaged_run_is_reported_beside_the_others():
    shutil.copytree(train_run(), "runs/broken")
    for name in ("run.json", "config.yaml", "metrics.jsonl"):
        Path("runs/broken", name).write_text("{")
    assert_contains_all(generate_page("runs"), "Status: damaged", "cannot be loaded", "Confusion matrix")


def test_missing_test_data_omits_only_the_sections_that_need_it():
    train_run()
    train_run("train.lr=1e-3")
    shutil.rmtree("digits")
    page = generate_page("runs")
    assert_contains_all(
        page, 'class="warning">The test data cannot be read', "First-layer filters", "Settings that differ"
    )
    assert "Confusion matrix" not in page


def test_regression_run_has_no_class_section_and_no_warning():
    page = generate_page(train_run("train.loss=mse", "model.layers.head.units=1"))
    assert "test loss" in page
    assert "Confusion matrix" not in page
    assert 'class="warning"' not in page


def test_generated_text_is_escaped():
    page = generate_page(train_language_model("<b> and <i> went out. " * 100))
    generated_text = page.partition("Generated text")[2].partition("</pre>")[0]
    assert "&lt;" in generated_text


def test_poem_model_shows_six_quatrains():
    characters = [chr(code_point) for code_point in range(0x4E00, 0x4E00 + 600)]
    poems = ["".join(np.random.default_rng(seed).choice(characters, 20)) for seed in range(300)]
    corpus = "\n".join(f"{poem[:5]}，{poem[5:10]}。{poem[10:15]}，{poem[15:]}。" for poem in poems)
    page = generate_page(train_language_model(corpus, source="poems"))
    assert len(re.findall(r"<p>\w{5,7}[，。]</p>", page)) == 6 * 4


@pytest.mark.parametrize("class_count", [3, 50])
def test_class_names_are_escaped_and_limited_to_40(class_count, monkeypatch):
    run = train_run("train.lr=1e-6")
    analysis = analyze_run(run, "numpy", 1)
    classes = np.arange(class_count)
    analysis.evaluation = dataclasses.replace(
        analysis.evaluation,
        classes=[f'"><script>{index}' for index in range(class_count)],
        samples=dataclasses.replace(analysis.evaluation.samples, true_classes=classes, predicted_classes=classes),
    )
    monkeypatch.setattr("mlcli.report.html.analyze_run", lambda *_: analysis)
    page = generate_page(run)
    assert "<script" not in page
    assert page.count('<td class="text">&#34;&gt;&lt;script&gt;') == min(class_count, 40)
    assert ("Confusion matrix" in page) == (class_count <= 40)
