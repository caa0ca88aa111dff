def test_layers_the_whole_model_and_fused_kernels_are_checked(run_json):
    document = run_json("gradcheck", "small.yaml")
    assert document["passed"]
    assert [check["subject"] for check in document["checks"]][-3:] == ["head", "whole model", "fused cpu kernels"]
