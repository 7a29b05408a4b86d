"""The benchmarks of zarr and HDF5 work, on host memory too."""

import pytest

from gpuio.cli import bench
from tests.cli.test_bench import measure_on_the_host


@pytest.mark.frameworks
@pytest.mark.parametrize(
    ("name", "bars"), [("zarr-read", [1.7]), ("zarr-boxes", [1, 1]), ("hdf5-read", [8])]
)
def test_a_row_has_its_bars_and_leaves_no_array(tmp_path, name, bars):
    if reason := bench.ROWS[name].why_unavailable(None):
        pytest.skip(reason)
    figures = measure_on_the_host(name, tmp_path)
    assert [figure["at_least"] for figure in figures if "at_least" in figure] == bars
    assert all(figure["value"] > 0 for figure in figures)
    assert [each.name for each in tmp_path.iterdir()] == ["data"]
