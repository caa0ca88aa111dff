from tests.cli.helpers import NUMPY_OPTIONS, assert_contains_all, train_run


def test_eval_reproduces_the_test_scores_of_train(run_mlcli, run_json):
    test_scores = run_json("train", "small.yaml", "train.epochs=2", "--threads", "1")["test"]
    document = run_json("eval", "runs/small", "--threads", "1")
    assert {"split": "test", "count": 31, **test_scores}.items() <= document.items()
    assert [sum(row) for row in document["confusion"]] == [11, 10, 10]
    assert [entry["count"] for entry in document["classes"]] == [11, 10, 10]

    stdout = run_mlcli("eval", "runs/small", "--device", "numpy").out
    assert_contains_all(stdout, f"{document['accuracy']:.2%}", "precision", "Confusion matrix")


def test_matrix_wider_than_the_console_is_replaced_by_confused_pairs(run_mlcli, run_json, monkeypatch):
    run = str(train_run("train.lr=1e-6"))
    confusion = run_json("eval", run, *NUMPY_OPTIONS)["confusion"]
    expected_rows = [
        [str(true_class), str(predicted_class), str(count)]
        for true_class, counts in enumerate(confusion)
        for predicted_class, count in enumerate(counts)
        if count and true_class != predicted_class
    ]
    monkeypatch.setattr(
        "mlcli.report.scores.get_confusion_column_names", lambda *_: [f"{index:<60}" for index in range(3)]
    )
    stdout = run_mlcli("eval", run, *NUMPY_OPTIONS).out
    rows = [line.split() for line in stdout.partition("Most frequent misclassifications")[2].splitlines()[3:]]
    assert expected_rows
    assert sorted(rows) == expected_rows
    assert rows == sorted(rows, key=lambda row: -int(row[2]))
