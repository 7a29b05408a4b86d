"""Headers are parsed a part at a time. `json.loads` of the whole text says what is right."""

import json
import math
import random
import re

import numpy as np
import pytest

from gpuio import FormatError
from gpuio.formats import TensorLayout, TensorTable, _json, distinct_rows, safetensors, sharded

PIECES = [
    *(bytes([c]) for c in b'{}[]",:\\ \n\x0c\x00019-.e\xff\xc3'),
    *(b"true", b"null", b"NaN", b"\\u0061", b"\\ud83d", b'\\"', "名".encode(), b"9" * 18),
    *(b'"data_offsets":[0,4]', b'"data_offsets":[0,4],', b'"__metadata__"', b'"t1"'),
]
FILE_BYTES = 2**62


def changed(text, generator):
    text = bytearray(text)
    for _ in range(generator.choice([0, 1, 1, 1, 2, 3])):
        at = generator.randrange(len(text))
        text[at : at + generator.choice([0, 0, 1, 1, 4])] = generator.choice([b"", *PIECES])
    return bytes(text)


def dumped(value, generator):
    style = generator.choice([{}, {"separators": (",", ":")}, {"indent": 1}])
    return json.dumps(value, ensure_ascii=generator.random() < 0.5, **style).encode()


def random_header(generator):
    entries, end = [], 0
    for number in range(generator.randrange(10)):
        code, shape = generator.choice([("U8", [4]), ("U8", [4]), ("F32", [0]), ("F4", [2, 3])])
        span = [end, end := end + math.prod(shape) // (2 if code == "F4" else 1)]
        fields = [("dtype", code), ("shape", shape), ("data_offsets", span)]
        if generator.random() < 0.2:
            fields.append(("more", {"data_offsets": [1, 2], "x": "]"}))
            generator.shuffle(fields)
        entries.append((generator.choice(["t", 'é"{', "😀"]) + str(number), dict(fields)))
    entries.append(("__metadata__", {"a": 'some "text" of é\n and 😀😀 \\ more words', "b": ""}))
    generator.shuffle(entries)
    return dumped(dict(entries), generator)


def parsed_whole(header):
    """Return the tensors and the metadata, or None for a header that must be refused."""
    try:
        entries = json.loads(header[8:].decode(), object_pairs_hook=safetensors._without_duplicates)
        metadata = entries.pop("__metadata__", None) or {}
        tensors = {name: safetensors._tensor(name, e, len(header)) for name, e in entries.items()}
        if not all(type(text) is str for text in metadata.values()):
            return None
    except (ValueError, AttributeError, FormatError):
        return None
    spans = sorted((t.offset, t.offset + t.nbytes) for t in tensors.values() if t.nbytes)
    bounds = [*(bound for span in spans for bound in span), FILE_BYTES]
    clipped = [(name, t._replace(offset=min(t.offset, FILE_BYTES))) for name, t in tensors.items()]
    return (clipped, metadata) if bounds == sorted(bounds) else None


@pytest.fixture
def short_parts(monkeypatch):
    monkeypatch.setattr(_json, "KEYS_PER_PARSE", 2)
    monkeypatch.setattr(_json, "STRING_BYTES_PER_PARSE", 3)


def test_a_fuzzed_header_means_what_json_says(short_parts, rounds=4000):
    generator, accepted = random.Random(0), 0
    for _ in range(rounds):
        header = b'[[[["[[[' + changed(random_header(generator), generator)
        try:
            found = safetensors.parse(header, FILE_BYTES)
        except FormatError:
            assert parsed_whole(header) is None, header
        else:
            assert (list(found.tensors.items()), found.metadata) == parsed_whole(header), header
            accepted += 1
    assert rounds / 10 < accepted < rounds * 0.9


def test_a_fuzzed_index_means_what_json_says(short_parts, rounds=2000):
    generator = random.Random(0)
    index = {"metadata": {"n": [1, 2.5]}, "weight_map": {"t0": "a", "t1": "b", "é": "a"}}
    for _ in range(rounds):
        text = changed(dumped(index, generator), generator)
        try:
            expected = json.loads(text)["weight_map"]
            assert all(type(file) is str and sharded._is_below(file) for file in expected.values())
        except (ValueError, KeyError, TypeError, AttributeError, AssertionError):
            with pytest.raises(FormatError):
                sharded.parse_index(text)
        else:
            assert list(sharded.parse_index(text)[0].items()) == list(expected.items()), text


def header_of(count, shape_of, start_of=lambda number: 100 * number):
    entries = {
        f"t{n}": {
            "dtype": "U8",
            "shape": shape_of(n),
            "data_offsets": [start_of(n), start_of(n) + math.prod(shape_of(n))],
        }
        for n in range(count)
    }
    return bytes(8) + json.dumps(entries).encode()


def test_only_one_entry_of_each_kind_is_parsed():
    tensors = safetensors.parse(header_of(5000, lambda n: [n % 7]), FILE_BYTES).tensors
    assert len(tensors) == 5000 and len(tensors.kinds) == 7


def test_more_kinds_than_the_scanner_remembers_are_all_right():
    tensors = safetensors.parse(header_of(20_000, lambda n: [0, n % 19_000]), FILE_BYTES).tensors
    assert [tensors.kinds[k].shape[1] for k in tensors.kind_numbers] == [
        n % 19_000 for n in range(20_000)
    ]


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (b"[400000, 400004]", b"[400000, 400005]", "data_offsets of 't4000' do not fit"),
        (b"[400000, 400004]", b"[400004, 400000]", "data_offsets of 't4000' do not fit"),
        (b"[400000, 400004]", b"[2, 6]", "'t0' and 't4000' overlap"),
        (b"[400000, 400004]", b"[0400000, 400004]", "not JSON"),
        (b"[400000, 400004]", b"[%d, %d]" % (2**63 - 1, 2**63 + 3), "cut short"),
        (b'"t4000"', b'"t\\u0031"', "names 't1' twice"),
        (b'"t4000"', b'"t\xff"', "not JSON in UTF-8"),
        (b'"t4000":', b'"t4000"', "expected a colon at byte"),
    ],
)
def test_one_bad_entry_among_thousands_is_named(old, new, words):
    with pytest.raises(FormatError, match=re.escape(words)):
        safetensors.parse(header_of(5000, lambda _: [4]).replace(old, new), FILE_BYTES)


def test_a_table_of_a_dict_gives_its_tensors_back():
    tensors = {f"t{n}": TensorLayout((n % 3,), np.dtype("f4"), n, n % 2 == 0) for n in range(5000)}
    table = TensorTable.of(tensors)
    assert dict(table) == tensors and len(table.kinds) == 6
    assert table.rows_of(["t7", "absent"]).tolist() == [7, -1]


@pytest.mark.parametrize("count", [0, 1, 300])
@pytest.mark.parametrize("scales", [(1, 1, 1), (0, 1, 0), (1 << 40,), (0, 0)])
def test_distinct_rows_are_numbered_as_they_appear(count, scales):
    columns = np.random.default_rng(0).integers(-2, 3, (len(scales), count)) * np.c_[list(scales)]
    number_of = {}
    expected = [number_of.setdefault(tuple(row), len(number_of)) for row in columns.T]
    firsts, numbers = distinct_rows(*columns)
    assert numbers.tolist() == expected
    assert firsts.tolist() == [expected.index(number) for number in number_of.values()]
