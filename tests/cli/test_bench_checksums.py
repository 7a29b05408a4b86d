"""The benchmark of a run's checksums works, on host memory too."""

import pytest

from tests.cli.test_bench import measure_on_the_host


@pytest.mark.frameworks
def test_the_row_has_its_bar_for_both_models_and_leaves_no_step(tmp_path):
    pytest.importorskip("torch")
    figures = measure_on_the_host("checkpoint-checksums", tmp_path)
    assert [figure["at_most"] for figure in figures if figure["unit"] == "%"] == [10, 10]
    assert all(figure["value"] > 0 for figure in figures if figure["unit"] != "%")
    assert not list(tmp_path.rglob("*.safetensors"))
