from tests.cli.helpers import NUMPY_OPTIONS


def test_redirected_output_keeps_control_characters(run_mlcli, tmp_path):
    prompt = "a\tb\x1b[red]"
    (tmp_path / "corpus.txt").write_text(f"{prompt} " * 200)
    (tmp_path / "text.yaml").write_text(
        "data: {source: text, path: corpus.txt, length: 16}\n"
        "model: {layers: [embedding: {dim: 8}, dense: {units: vocab}]}\n"
    )
    run_mlcli("train", "text.yaml", "train.epochs=1", *NUMPY_OPTIONS)
    assert run_mlcli("sample", "runs/text", "--start", prompt).out.startswith(prompt)
