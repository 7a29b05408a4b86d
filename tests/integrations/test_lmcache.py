"""The L2 adapter, through LMCache's own factory, storage manager and benchmark.

`make test-lmcache` runs these tests.
"""

import argparse
import contextlib
import dataclasses
import importlib.util
import json
import os
import select
import time

import pytest

import gpuio

if not importlib.util.find_spec("lmcache"):
    pytest.skip("needs LMCache", allow_module_level=True)
os.environ["LMCACHE_TRACK_USAGE"] = "false"
import torch
from lmcache.v1.distributed import api, config
from lmcache.v1.distributed.l2_adapters import create_l2_adapter
from lmcache.v1.distributed.l2_adapters.config import parse_args_to_l2_adapters_config
from lmcache.v1.distributed.storage_manager import StorageManager, l1_owners_of
from lmcache.v1.memory_management import MemoryObjMetadata, TensorMemoryObj
from lmcache.v1.platform import consume_fd

from gpuio.cli.bench import _lmcache
from gpuio.cli.bench._fixture import BenchFixture, BenchSettings
from gpuio.cli.bench._report import RowResults

pytestmark = pytest.mark.frameworks

BLOCK = 16 << 10
KEYS = [api.ObjectKey(bytes([n]) * 32, "org/model", 0) for n in range(64)]


def spec_of(tier, capacity="4MiB", **parameters):
    parameters = {"tiers": {str(tier): capacity}, "block_bytes": BLOCK, **parameters}
    names = {"module_path": "gpuio.integrations.lmcache", "class_name": "GpuioL2Adapter"}
    return json.dumps({"type": "plugin", **names, "adapter_params": parameters})


def adapter_on(*arguments, **parameters):
    parsed = argparse.Namespace(l2_adapter=[spec_of(*arguments, **parameters)])
    [one] = parse_args_to_l2_adapters_config(parsed).adapters
    return contextlib.closing(create_l2_adapter(one))


def objects_of(count, nbytes=2 * BLOCK, gap=0, dtype=torch.uint8):
    """Return objects of random bytes, which are `gap` bytes apart in one allocation."""
    rows = torch.randint(256, (count, nbytes + gap), dtype=torch.uint8)[:, :nbytes]
    shape = torch.Size([nbytes // dtype.itemsize])
    return [
        TensorMemoryObj(row, MemoryObjMetadata(shape, dtype, 0, nbytes, 1), None) for row in rows
    ]


def bytes_of(objects):
    return [bytes(each.byte_array) for each in objects]


def wait(fd):
    assert select.select([fd], [], [], 30)[0]
    consume_fd(fd)


def store(adapter, keys, objects):
    task = adapter.submit_store_task(keys, objects)
    wait(adapter.get_store_event_fd())
    return adapter.pop_completed_store_tasks()[task]


def lock(adapter, keys, nbytes=2 * BLOCK):
    layout = api.MemoryLayoutDesc([torch.Size([nbytes])], [torch.uint8])
    task = adapter.submit_lookup_and_lock_task(keys, {0: layout})
    wait(adapter.get_lookup_and_lock_event_fd())
    return adapter.query_lookup_and_lock_result(task).get_indices_list()


def load(adapter, keys, objects):
    task = adapter.submit_load_task(keys, objects)
    wait(adapter.get_load_event_fd())
    loaded = adapter.query_load_result(task).get_indices_list()
    assert adapter.query_load_result(task) is None
    return loaded


@pytest.mark.parametrize("gap", [0, 100])
@pytest.mark.parametrize("nbytes", [1, BLOCK, 3 * BLOCK, 2 * BLOCK + 5])
def test_objects_of_any_size_come_back_after_a_restart(tmp_path, nbytes, gap):
    given, taken = objects_of(5, nbytes, gap), objects_of(5, nbytes, gap)
    with adapter_on(tmp_path) as adapter:
        assert store(adapter, KEYS[:5], given).bytes_transferred() >= 5 * nbytes
        again = store(adapter, KEYS[:5], given)
        assert again.is_successful() and again.bytes_transferred() == 0
    with adapter_on(tmp_path) as adapter:
        assert lock(adapter, KEYS[:6], nbytes) == load(adapter, KEYS[:5], taken) == [0, 1, 2, 3, 4]
    assert bytes_of(taken) == bytes_of(given)


def test_each_transport_is_a_tier(shm, remote):
    for tier, residency in [("mem://localhost/kv", "local"), (f"{remote}/kv", "remote")]:
        given, taken = objects_of(3), objects_of(3)
        with adapter_on(tier) as adapter:
            store(adapter, KEYS[:3], given)
            assert load(adapter, KEYS[:3], taken) == [0, 1, 2]
            assert adapter.get_memory_tags().residency == residency
        assert bytes_of(taken) == bytes_of(given)


def test_a_miss_hides_no_later_object(tmp_path):
    given, taken = objects_of(6), objects_of(6)
    with adapter_on(tmp_path) as adapter:
        store(adapter, KEYS[:6], given)
        adapter.delete([KEYS[0], KEYS[3], KEYS[5]])
        assert lock(adapter, KEYS[:6]) == load(adapter, KEYS[:6], taken) == [1, 2, 4]
    assert all(bytes_of(taken)[n] == bytes_of(given)[n] for n in (1, 2, 4))


def test_every_field_of_a_key_and_the_layout_count(tmp_path):
    changes = [
        {"chunk_hash": bytes(31) + b"x"},
        {"model_name": "org/other"},
        {"kv_rank": 1},
        {"object_group_id": 1},
        {"cache_salt": "tenant"},
    ]
    assert len(changes) == len(dataclasses.fields(api.ObjectKeyIdentity))
    others = [dataclasses.replace(KEYS[0], **change) for change in changes]
    with adapter_on(tmp_path) as adapter:
        store(adapter, KEYS[:1], objects_of(1))
        assert load(adapter, [*others, KEYS[0]], objects_of(6)) == [5]
        assert not load(adapter, KEYS[:1], objects_of(1, BLOCK))
        assert not load(adapter, KEYS[:1], objects_of(1, dtype=torch.float16))
    with adapter_on(tmp_path, namespace="other") as adapter:
        assert not lock(adapter, KEYS[:1])


def test_an_object_is_not_evicted_until_its_last_lock_ends(tmp_path):
    def fill(salt):
        for key in KEYS:
            key = dataclasses.replace(key, cache_salt=salt)
            store(adapter, [key], objects_of(1))
            load(adapter, [key], objects_of(1))

    with adapter_on(tmp_path, "1MiB") as adapter:
        store(adapter, KEYS[:1], objects_of(1))
        assert lock(adapter, KEYS[:1]) == lock(adapter, KEYS[:1]) == [0]
        adapter.submit_unlock(KEYS[:2])
        fill("a")
        assert lock(adapter, KEYS[:1]) == [0]
        adapter.submit_unlock([KEYS[0]] * 2)
        fill("b")
        assert not lock(adapter, KEYS[:1])
        usage = adapter.get_usage()
        assert 0 < usage.total_bytes_used <= usage.total_capacity_bytes <= 1 << 20


def test_a_corrupt_object_is_a_finished_load_without_its_bit(tmp_path):
    given, taken = objects_of(3), objects_of(3)
    with adapter_on(tmp_path) as adapter:
        store(adapter, KEYS[:3], given)
        for path in filter(os.path.isfile, tmp_path.rglob("*")):
            if (offset := path.read_bytes().find(bytes_of(given)[1][-64:])) >= 0:
                with path.open("r+b") as file:
                    os.pwrite(file.fileno(), bytes(64), offset)
        assert load(adapter, KEYS[:3], taken) == lock(adapter, KEYS[:3]) == [0, 2]
        assert adapter.report_status()["tiers"][str(tmp_path)]["dropped"] == 1
    assert bytes_of(taken)[::2] == bytes_of(given)[::2]


def test_the_keys_of_stored_blocks_do_not_change(tmp_path):
    key = api.ObjectKey(b"\0'\xff", "org/mod\u00e8le", 3, cache_salt="salt")
    with adapter_on(tmp_path) as adapter:
        store(adapter, [key], objects_of(1, dtype=torch.float16))
    stem = rb"""('org/mod\xe8le', 3, 0, 'salt', b"\x00'\xff", 32768, '[torch.float16]')"""
    with (
        gpuio.Context() as ctx,
        ctx.block_store({tmp_path: "4MiB"}, BLOCK, namespace="lmcache/1/") as blocks,
    ):
        assert blocks.match([stem + b"0", stem + b"1"]) == 2


def test_a_close_waits_for_the_tasks(tmp_path):
    with adapter_on(tmp_path) as adapter:
        given = objects_of(len(KEYS))
        tasks = [adapter.submit_store_task([k], [o]) for k, o in zip(KEYS, given, strict=True)]
    results = adapter.pop_completed_store_tasks()
    assert all(results[task].is_successful() for task in tasks)


def test_a_task_that_raises_is_reported_as_failed(tmp_path, caplog):
    with adapter_on(tmp_path) as adapter:
        assert not store(adapter, KEYS[:2], objects_of(1)).is_successful()
        assert load(adapter, KEYS[:2], objects_of(1)) == []
    assert "A load for LMCache failed" in caplog.text


def test_lmcache_s_storage_manager_prefetches_what_an_earlier_one_stored(tmp_path):
    words = ["--l1-size-gb", "0.01", "--no-l1-use-lazy", "--eviction-policy", "LRU"]
    options = config.parse_args([*words, "--l2-adapter", spec_of(tmp_path)])
    layout = api.MemoryLayoutDesc([torch.Size([2, 3, 256, 40])], [torch.bfloat16])
    values = torch.randn(4, *layout.shapes[0]).bfloat16()
    with contextlib.closing(StorageManager(options)) as manager:
        reserved = manager.reserve_write(KEYS[:4], layout)
        for key, value in zip(KEYS, values, strict=False):
            reserved[key].tensor.copy_(value)
        manager.finish_write(KEYS[:4], l1_owners_of(reserved))
        [(_, adapter)], deadline = manager.l2_adapters(), time.monotonic() + 30
        while adapter.get_usage().total_bytes_used < values.nbytes:
            assert time.monotonic() < deadline
            time.sleep(0.005)
    with contextlib.closing(StorageManager(options)) as manager:
        spec = api.PrefetchTaskSpec([api.GroupedObjectKeys(KEYS[:6], 0, layout)])
        assert manager.wait_prefetch_status(handle := manager.submit_prefetch_task(spec), 30)
        assert manager.query_prefetch_status(handle).l2_hit_count == 4
        with manager.read_prefetched_results(KEYS[:4]) as objects:
            assert torch.equal(torch.stack([each.tensor for each in objects]), values)
        manager.touch_cached_keys(KEYS[:4])
        assert manager.report_status()["is_healthy"]


def test_lmcache_s_benchmark_verifies_every_adapter(tmp_path):
    fixture, results = BenchFixture(BenchSettings(tmp_path, 16 << 20, 1, 1, False)), RowResults("")
    gpuio.run(_lmcache.bench_l2(fixture, results))
    assert len(results.figures) == 8 and all(each["value"] > 0 for each in results.figures)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"tiers": "/nvme/kv"}, 'needs "tiers"'),
        ({"tier": {}}, "takes only tiers"),
        ({"block_bytes": "1MiB"}, "block_bytes must be an integer"),
    ],
)
def test_bad_parameters_are_refused(tmp_path, parameters, message):
    names = json.loads(spec_of(tmp_path))
    names["adapter_params"].update(parameters)
    parsed = parse_args_to_l2_adapters_config(argparse.Namespace(l2_adapter=[json.dumps(names)]))
    with pytest.raises(ValueError, match=message):
        create_l2_adapter(parsed.adapters[0])
