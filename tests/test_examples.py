"""The examples of pipelines and models. Each runs where what it needs is installed."""

import os
import re

import pytest

from tests.support import run_python


def run(name, *arguments):
    return run_python(
        f"import runpy; runpy.run_path('examples/{name}.py', run_name='__main__')",
        *arguments,
        seconds=400,
    )


def test_three_pipelines_write_the_right_files():
    assert run("pipelines").endswith("All three outputs are right.")


def test_a_service_answers_while_it_swaps_its_model():
    pytest.importorskip("aiohttp")
    output = run("swap_model")
    assert int(re.match(r"\d+", output)[0]) > 0 and output.endswith(
        "1 served before it, and version 2 after."
    )


def test_a_load_and_a_training_loop_run_beside_urgent_reads():
    deadlines, _, *rest = run("together").splitlines()
    on_time, sent = map(int, re.match(r"(\d+) of (\d+) lookups kept", deadlines).groups())
    assert 0 < on_time <= sent  # How many are on time depends on the machine's load.
    assert rest == [
        "The loss is 0.000000, and the last checkpoint is of step 512.",
        "All 16 layers came from the server.",
    ]


@pytest.mark.frameworks
def test_training_on_token_shards_sees_each_window_once():
    pytest.importorskip("torch")
    found = re.search(r"on (\d+) of \1 windows.*loss is (\d\.\d+)", run("token_shards"), re.DOTALL)
    assert float(found[2]) < 0.8


@pytest.mark.frameworks
def test_training_resumes_to_the_same_loss():
    pytest.importorskip("torch")
    assert float(re.search(r"loss is ([\d.]+), with and without", run("train"))[1]) < 0.5


@pytest.mark.frameworks
@pytest.mark.timeout(500)
def test_a_real_model_gives_the_stock_loader_s_logits():
    """GPUIO_TEST_MODEL is a model's name, which is downloaded, or its folder."""
    if not (model := os.environ.get("GPUIO_TEST_MODEL")):
        pytest.skip("needs a model: set GPUIO_TEST_MODEL=distilbert/distilgpt2")
    assert run("load_model", model).endswith("The logits are the stock loader's.")


@pytest.mark.frameworks
@pytest.mark.timeout(500)
def test_a_restored_prefix_gives_a_real_model_s_logits():
    if not (model := os.environ.get("GPUIO_TEST_MODEL")):
        pytest.skip("needs a model: set GPUIO_TEST_MODEL=distilbert/distilgpt2")
    output = run("kv_cache", model)
    assert int(re.search(r"Restored (\d+) of", output)[1]) >= 128
    assert output.endswith("The logits equal those from computing the prefix again.")
