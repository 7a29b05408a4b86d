"""The benchmarks of zarr and HDF5 work, on host memory too."""

import pytest

from gpuio.cli import bench
from tests.cli.test_bench import measure_on_the_host


@pytest.mark.frameworks
@pytest.mark.parametrize(("key", "bars"), [("V1", [1.7]), ("V2", [1, 1]), ("V3", [8])])
def test_a_row_has_its_bars_and_leaves_no_array(tmp_path, key, bars):
    if reason := bench.ROWS[key].why_unavailable(None):
        pytest.skip(reason)
    figures = measure_on_the_host(key, tmp_path)
    assert [figure["at_least"] for figure in figures if "at_least" in figure] == bars
    assert all(figure["value"] > 0 for figure in figures)
    assert [each.name for each in tmp_path.iterdir()] == ["data"]
