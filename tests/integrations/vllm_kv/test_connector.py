"""The KV connector under vLLM's own scheduler. `make test-vllm` runs these tests."""

import functools
import importlib.util
import json
import os
import random
import re
import shutil
from unittest import mock

import pytest

if not importlib.util.find_spec("vllm"):
    pytest.skip("needs vLLM", allow_module_level=True)
os.environ.update(VLLM_TARGET_DEVICE="cpu", VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")
import prometheus_client
import transformers
from vllm import ModelRegistry
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.lora.request import LoRARequest
from vllm.model_executor.models.llama import LlamaForCausalLM
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.v1.request import RequestStatus

from gpuio.integrations.vllm_kv import _connector
from tests.integrations.vllm_kv.engine import Engine, config_for
from tests.support import ROOT

pytestmark = pytest.mark.frameworks

MANUAL = ROOT / "docs/guides/offload-a-kv-cache.md"
PROMPT = range(100)
WHOLE_BLOCKS = 96


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    # vLLM would otherwise start another interpreter to inspect this class.
    ModelRegistry.register_model("LlamaForCausalLM", LlamaForCausalLM)
    sizes = {"hidden_size": 64, "num_attention_heads": 2, "max_position_embeddings": 256}
    config = transformers.LlamaConfig(architectures=["LlamaForCausalLM"], **sizes)
    config.save_pretrained(folder := tmp_path_factory.mktemp("model"))
    return folder


@pytest.fixture
def start(model, tmp_path):
    def start(extra=(), *, policy="recompute", folder=model, shape=(), **options):
        transfer = {
            "kv_connector": "OffloadingConnector",
            "kv_connector_module_path": "gpuio.integrations.vllm_kv",
            "kv_role": "kv_both",
            "kv_load_failure_policy": policy,
            "kv_connector_extra_config": {"tiers": {str(tmp_path / "kv"): "16MiB"}, **dict(extra)},
        }
        return Engine(config_for(folder, transfer, **options), **dict(shape))

    return start


def corrupt(folder):
    """Flip a bit in every 4 KiB of the large files, which are those that hold the blocks."""
    for path in folder.rglob("*"):
        if path.is_file() and path.stat().st_size >= 32 << 10:
            data = bytearray(path.read_bytes())
            data[2048::4096] = bytes(byte ^ 1 for byte in data[2048::4096])
            with path.open("r+b") as file:
                file.write(data)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"tp": 2},
        {"pp": 2},
        {"shape": {"layout": "BLHNC"}},
        {"shape": {"windows": (None, 32, 32, 32)}},
        {"shape": {"windows": (None, None, 32, 32)}, "pp": 2},
        {"extra": {"sync_load_budget_bytes": 1 << 30}},
    ],
    ids=str,
)
def test_a_prefix_is_restored_also_after_a_restart(start, options):
    with start(**options) as engine:
        assert engine.run(PROMPT) == 0
        assert engine.run(PROMPT) == WHOLE_BLOCKS
    with start(**options) as engine:
        assert engine.run([*PROMPT, *PROMPT]) == WHOLE_BLOCKS
        assert engine.run([1, *PROMPT]) == 0


def test_each_transport_is_a_tier(start, shm, remote):
    for tier in ("mem://localhost/kv", f"{remote}/kv"):
        with start({"tiers": {tier: "4MiB"}}, tp=2) as engine:
            assert [engine.run(PROMPT), engine.run(range(50))] == [0, 48]


def test_keys_hold_the_adapter_the_salt_and_the_whole_image_hash(start):
    def image(name):
        place = PlaceholderRange(offset=0, length=4)
        return {"mm_features": [MultiModalFeatureSpec(None, "image", "0" * 63 + name, place)]}

    loras = [{"lora_request": LoRARequest("lora", 1, path)} for path in ("/a", "/b")]
    kinds = [{}, *loras, {"cache_salt": "a"}, {"cache_salt": "b"}, image("a"), image("b")]
    with start() as engine:
        assert [engine.run(PROMPT, **kind) for kind in kinds] == [0] * len(kinds)
        assert [engine.run(PROMPT, **kind) for kind in kinds] == [WHOLE_BLOCKS] * len(kinds)


def test_another_model_or_layout_gets_no_hit(start, model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    others = [
        {},
        {"folder": folder},
        {"extra": {"namespace": "other"}},
        {"dtype": "float16"},
        {"tp": 2},
        {"shape": {"layout": "LBNHC"}},
    ]
    for options in others:
        with start(**options) as engine:
            assert engine.run(PROMPT) == 0, options
    (folder / "model.safetensors").write_bytes(b"new weights")
    with start(folder=folder) as engine:
        assert engine.run(PROMPT) == 0


def test_an_adapter_that_was_replaced_at_its_path_gets_no_hit(start, tmp_path):
    (folder := tmp_path / "lora").mkdir()
    weights, lora = folder / "adapter_model.safetensors", LoRARequest("lora", 1, str(folder))
    for content, hits in [(b"first", 0), (None, WHOLE_BLOCKS), (b"retrained", 0)]:
        if content:
            weights.write_bytes(content)
        with start() as engine:
            assert engine.run(PROMPT, lora_request=lora) == hits
    with start() as engine:
        assert engine.run(PROMPT, lora_request=lora) == WHOLE_BLOCKS
        weights.write_bytes(b"retrained again")
        assert engine.run(PROMPT, lora_request=lora) == WHOLE_BLOCKS
        reloading = LoRARequest("lora", 1, str(folder), load_inplace=True)
        assert engine.run(PROMPT, lora_request=reloading) == 0


def test_weights_that_were_replaced_at_their_uri_get_no_hit(start, tmp_path, caplog):
    folder = tmp_path / "weights"

    def are_misses(**extra):
        for _ in range(2):
            with start(extra, model_weights=folder.as_uri()) as engine:
                yield engine.run(PROMPT) == 0

    assert list(are_misses(namespace="v1")) == [True, False]
    assert "cannot be listed" not in caplog.text
    assert list(are_misses()) == [True, True]
    assert "cannot be listed" in caplog.text
    assert len(list(tmp_path.rglob("blocks-v1-*"))) == 2  # A restart leaves no further subfolder.
    with start(model_weights=folder.as_uri()) as engine:
        assert engine.run(PROMPT) == 0
        assert engine.run(PROMPT) == WHOLE_BLOCKS
    folder.mkdir()
    for content in (b"weights", b"new weights"):
        (folder / "model.safetensors").write_bytes(content)
        assert list(are_misses()) == [True, False]


def test_another_kind_of_gpu_gets_no_hit(start):
    for name, hits in [("H100", 0), ("H100", WHOLE_BLOCKS), ("B200", 0)]:
        platform = mock.Mock(is_cpu=lambda: False, get_device_name=mock.Mock(return_value=name))
        with mock.patch.object(_connector, "current_platform", platform), start() as engine:
            assert engine.run(PROMPT) == hits


def test_options_that_change_a_block_but_not_its_size_get_no_hit(start, tmp_path):
    def is_miss(**options):
        with start(**options) as engine:
            return engine.run(PROMPT) == 0

    assert [is_miss(), is_miss()] == [True, False]
    for dtype in ("float16", "bfloat16"):
        assert is_miss(cache={"mamba_ssm_cache_dtype": dtype})
    with mock.patch("vllm.__version__", "99"):
        assert is_miss()
    for content in (b"weights", b"new weights"):
        (weights := tmp_path / "weights").write_bytes(content)
        assert is_miss(model_weights=str(weights))


def test_blocks_of_updated_weights_are_kept_from_those_of_the_first(start):
    with start() as engine:
        engine.run(range(50))
        engine.weights = "updated"
        assert engine.scheduler.reset_prefix_cache(reset_connector=True)
        assert [engine.run(PROMPT), engine.run(PROMPT)] == [0, WHOLE_BLOCKS]
    with start() as engine:
        assert engine.run(PROMPT) == 48


def test_a_block_is_a_hit_only_if_every_worker_has_it(start):
    with start(tp=2) as engine:
        request = engine.add(PROMPT)
        engine.drain()
        engine.store_workers[1].store.remove([request.block_hashes[2] + bytes(4)])
        assert [engine.run(PROMPT), engine.run(PROMPT)] == [32, WHOLE_BLOCKS]


@pytest.mark.parametrize("tp", [1, 2])
def test_a_load_that_fails_midway_keeps_the_blocks_before(start, tp):
    with start(tp=tp) as engine:
        first = engine.add(PROMPT)
        engine.drain()
        store = engine.store_workers[-1].store

        def lose_a_block_and_get(*arguments, get=store.get, **keywords):
            store.remove([first.block_hashes[4] + bytes(4)])
            return get(*arguments, **keywords)

        with mock.patch.object(store, "get", lose_a_block_and_get):
            assert engine.run(PROMPT) == 64


def test_a_prefix_that_was_stored_in_pieces_loses_its_tail_first(start, tmp_path):
    with start({"tiers": {str(tmp_path): "1MiB"}}, step_tokens=32) as engine:
        engine.run(range(250))
        engine.run(range(1, 251))
        engine.run(range(2, 102))
        assert 0 < engine.run(range(250)) < 240


@pytest.mark.parametrize("shape", [{}, {"windows": (None, 32, 32, 32)}], ids=str)
def test_a_corrupt_block_is_computed_again(start, tmp_path, shape):
    with start(shape=shape) as engine:
        engine.run(PROMPT)
        corrupt(tmp_path)
        assert engine.run(PROMPT) == 0
        assert sum(t["dropped"] for t in engine.store_workers[0].store.stats().values())


def test_a_failed_load_ends_only_its_request_under_vllm_s_default_policy(start, tmp_path, caplog):
    with start(policy="fail") as engine:
        assert "kv_load_failure_policy" in caplog.text
        engine.run(PROMPT)
        engine.scheduler.reset_prefix_cache()
        corrupt(tmp_path)
        bad, good = engine.add(PROMPT), engine.add(range(1, 100))
        engine.drain()
        assert bad.status == RequestStatus.FINISHED_ERROR
        assert good.status == RequestStatus.FINISHED_LENGTH_CAPPED


@pytest.mark.parametrize("seed", range(2))
def test_preemptions_aborts_and_evictions_give_no_wrong_block_and_leave_no_hold(
    start, tmp_path, seed
):
    rng = random.Random(seed)
    shape = {"windows": (None, 48) * 2} if seed else {}
    with start({"tiers": {str(tmp_path): "2MiB"}}, blocks=36, shape=shape) as engine:
        requests = []
        for _ in range(60):
            first = rng.randrange(12) * 1000
            requests.append(engine.add(range(first, first + rng.randrange(20, 150)), max_tokens=20))
            for _ in range(rng.randrange(3)):
                engine.step()
            if rng.random() < 0.2:
                name = rng.choice(requests[-3:]).request_id
                engine.scheduler.finish_requests(name, RequestStatus.FINISHED_ABORTED)
        engine.drain()
        [worker] = engine.store_workers
        [tier] = worker.store.stats().values()
        assert tier["hits"] and tier["evictions"] and any(r.num_preemptions for r in requests)
        assert not worker._lookups and not engine.scheduler.connector.scheduler.manager._requests


def test_the_manual_s_command_gives_a_connector_with_metrics(model):
    [text] = re.findall(r"--kv-transfer-config '(.*?)'", MANUAL.read_text(), re.DOTALL)
    config = config_for(model, json.loads(text))
    connector = KVConnectorFactory.get_connector_class(config.kv_transfer_config)
    assert connector.__module__.startswith("gpuio.")
    kinds = prometheus_client.Gauge, prometheus_client.Counter, prometheus_client.Histogram
    unregistered = {kind: functools.partial(kind, registry=None) for kind in kinds}
    metrics = connector.build_prom_metrics(config, unregistered, ["engine"], {0: ["0"]})
    assert metrics._spec_cls.__name__ == "GpuioOffloadingSpec"


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"tiers": "/nvme/kv"}, 'needs "tiers"'),
        ({"tier": {}}, "Unexpected .*: tier"),
        ({"blocks_per_chunk": 2}, "remove block_size and blocks_per_chunk"),
    ],
)
def test_bad_options_are_refused(start, extra, message):
    with pytest.raises(ValueError, match=message):
        start(extra)
