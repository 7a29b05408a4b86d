import pytest

from tests.cli.test_bench import measure_on_the_host

pytest.importorskip("torch")
pytestmark = pytest.mark.frameworks


@pytest.mark.parametrize(("name", "bar"), [("dcp-load", 20), ("dcp-save", 90)])
def test_the_rows_work_on_host_memory_too(tmp_path, name, bar):
    figures = measure_on_the_host(name, tmp_path)
    assert any(figure.get("at_least") == bar and figure["value"] > 0 for figure in figures)
    assert [path.name for path in tmp_path.iterdir()] == ["data"]
