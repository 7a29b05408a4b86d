"""The checks of the fuzzer, on seeded mutations of its inputs."""

import random
import sys

import pytest

from tests.formats.fuzz import TARGETS


def mutated(data, others, chance):
    data = bytearray(data)
    for _ in range(chance.randint(1, 3)):
        at, other = chance.randrange(len(data) + 1), chance.choice(others)
        start = chance.randrange(len(other))
        new = chance.choice(
            [chance.randbytes(1), chance.randbytes(4), b"\0", b"\xff" * 4, other[start : start + 9]]
        )
        data[at : at + chance.choice([len(new), len(new), 0, 3])] = new
    return bytes(data)


@pytest.mark.parametrize("target", TARGETS)
def test_a_damaged_file_is_refused_or_stays_within_its_bytes(target, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    make_seeds, check = TARGETS[target]
    seeds, chance = make_seeds(), random.Random(target)
    assert all(map(check, seeds))
    verdicts = {check(mutated(chance.choice(seeds), seeds, chance)) for _ in range(500)}
    assert verdicts == {True, False}
