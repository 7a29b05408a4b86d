"""Batches in the order of a sampler, and epochs that resume by their count of rows."""

import itertools

import numpy as np
import pytest

import gpuio


@pytest.fixture
def numbers(tmp_path):
    np.save(tmp_path / "numbers.npy", np.arange(103))
    with gpuio.open(tmp_path / "numbers.npy", device="cpu") as data:
        yield data


def rows_of(batches):
    return [row for batch in batches for row in batch.tolist()]


@pytest.mark.parametrize("kind", [list, np.array, iter])
def test_batches_follow_the_indices(numbers, kind):
    batches = gpuio.batches((numbers, np.arange(103)), 2, indices=kind([3, 9, 5, 3, -1]))
    expected = [[3, 9], [5, 3], [102]]
    assert [(x.tolist(), y.tolist()) for x, y in batches] == [(e, e) for e in expected]


def test_indices_are_shuffled_and_shared_as_rows_are(numbers):
    options = {"shuffle": True, "epoch": 1, "rank": 1, "world_size": 2}
    expected = rows_of(gpuio.batches(numbers.rows(10, 50), 4, **options))
    assert rows_of(gpuio.batches(numbers, 4, indices=range(10, 50), **options)) == expected
    assert rows_of(gpuio.batches(numbers, 4, indices=[], **options)) == []


@pytest.mark.parametrize(
    ("indices", "error"),
    [
        ([103], IndexError),
        ([0.5], TypeError),
        ([True], TypeError),
        ([[1]], TypeError),
        (5, TypeError),
    ],
)
def test_bad_indices_are_refused_by_the_call(numbers, indices, error):
    with pytest.raises(error, match="indices"):
        gpuio.batches(numbers, 2, indices=indices)


def test_an_endless_sampler_is_refused_though_it_has_a_length(numbers, monkeypatch):
    class Endless:
        def __len__(self):
            return 103

        def __iter__(self):
            return itertools.cycle(range(103))

    monkeypatch.setattr("gpuio.pipelines._indices.ENDLESS_AFTER", 50)
    assert len(gpuio.batches(numbers, 1, indices=range(103))) == 103
    for indices in (Endless(), iter(Endless())):
        with pytest.raises(ValueError, match="endless"):
            gpuio.batches(numbers, 2, indices=indices)


def test_an_epoch_resumes_with_another_batch_size_and_world_size(numbers):
    def ranks(size, world_size, consumed):
        options = {"shuffle": True, "epoch": 3, "world_size": world_size, "consumed": consumed}
        return [gpuio.batches(numbers, size, rank=rank, **options) for rank in range(world_size)]

    (order,), seen, consumed = map(rows_of, ranks(103, 1, 0)), [], 0
    for size, world_size, steps in [(4, 3, 2), (7, 1, 3), (5, 4, 3)]:
        epochs = ranks(size, world_size, consumed)
        seen += [row for epoch in epochs for row in rows_of(list(epoch)[:steps])]
        consumed = epochs[0].consumed_after(steps)
        assert sorted(seen) == sorted(order[:consumed])
    assert consumed == 103
    assert len(ranks(4, 2, 103)[0]) == 0
    with pytest.raises(ValueError, match="103 rows"):
        ranks(4, 2, 104)


@pytest.mark.frameworks
def test_a_distributed_sampler_s_rows_are_not_divided_a_second_time(numbers):
    torch = pytest.importorskip("torch")
    sampler = torch.utils.data.DistributedSampler(numbers, num_replicas=2, rank=1)
    assert rows_of(gpuio.batches(numbers, 4, indices=sampler)) == list(sampler)
    with pytest.raises(ValueError, match="one rank's rows"):
        gpuio.batches(numbers, 4, indices=sampler, rank=1, world_size=2)
