"""A load chooses a model's files from the names in its folder, as transformers and diffusers do.

The model is the first of these that the folder has:

1. `model.safetensors`, or else its index.
2. The index of `diffusion_pytorch_model.safetensors`, or else that file. The file wins if all of
   the index's shards are gone.
3. The only safetensors index, series of numbered shards, or safetensors file.
4. `pytorch_model.bin` or `diffusion_pytorch_model.bin`, or their indexes, in the same orders.
5. The only `.pt`, `.pth`, `.bin`, `.ckpt` or `.gguf` file or series. A trainer's own files, such as
   `optimizer.pt`, do not count.

A *variant*, such as "fp16", is another copy of the weights, whose files have that word in their
names. Any other file is *plain*. With `variant="fp16"`, only the following names count. Without a
variant, they count only if the folder has no other weights.

| File | Its names |
|---|---|
| The only one | `model.fp16.safetensors` |
| The index | `model.safetensors.index.fp16.json`, `model.safetensors.fp16.index.json` |
| A shard | `model.fp16-00001-of-00002.safetensors`, `model-00001-of-00002.fp16.safetensors` |

With no index, shards "of 2" load if they are numbered 1 and 2, or 0, 1 and 2. Shards 0 and 1 are
refused as ambiguous, since some writers would have written a shard 2. If they are the whole model,
pass them as a list.

A web server cannot list a folder. There, end the URL with a slash, or pass `variant` or
`subfolder`. The names in 1, 2 and 4 are then tried in turn.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from gpuio._base.errors import FormatError
from gpuio._runtime.gil import paced
from gpuio.formats._errors import quoted
from gpuio.formats.index_writer import is_tagged

_INDEX = ".index.json"
_SAFETENSORS = ".safetensors"
_OTHER_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt", ".gguf")
_TRANSFORMERS = ("model.safetensors", "model.safetensors.index.json")
_DIFFUSERS = (
    "diffusion_pytorch_model.safetensors.index.json",
    "diffusion_pytorch_model.safetensors",
)
_PYTORCH = (
    *("pytorch_model.bin", "pytorch_model.bin.index.json"),
    *("diffusion_pytorch_model.bin.index.json", "diffusion_pytorch_model.bin"),
)
"""Each of these three is in the order in which the library tries the names."""
_NUMBERED = re.compile(r"(.*\D|)(\d{1,9})([-_]of[-_])(\d{1,9})(\D.*)", re.IGNORECASE | re.DOTALL)
_SHARD_NUMBER = r"-\d{1,9}-of-\d{1,9}"
_TRAINING_STATE = re.compile(
    r"(training_args|optimizer|scheduler|scaler|rng_state|random_states|sampler)(_\d+)?\.\w+"
)
"""Trainers put such files beside a model's, with the same suffixes."""


class ModelFiles(NamedTuple):
    """The files that make up a folder's model."""

    names: list[str]
    """This is one file, one index, or numbered shards."""
    fallback: str | None = None
    """The single file beside that index, which is the model if the index's shards are gone."""


def usual_names(variant: str | None) -> Iterator[str]:
    """Yield the names that the libraries try, for a folder that cannot be listed."""
    for name in (*_TRANSFORMERS, *_DIFFUSERS, *_PYTORCH):
        stem, _, suffix = name.rpartition(".")
        yield f"{stem}.{variant}.{suffix}" if variant else name
        if variant and name.endswith(_INDEX):
            yield f"{name.removesuffix(_INDEX)}.{variant}{_INDEX}"


def choose_files(listed: list[str], variant: str | None = None) -> ModelFiles:
    """Pick the model, or a variant of it, from a folder's names. Else raise FormatError."""
    # macOS adds files such as "._model.safetensors".
    names = [name for name in paced(listed) if _may_be_weights(name) and not name.startswith(".")]
    variants = _variants_among(names)
    if variant:
        pattern = _variant_pattern(re.escape(variant))
        name_of = {m[1] + m[3]: name for name in paced(names) if (m := pattern.fullmatch(name))}
        if chosen := _choose(name_of):
            return chosen
        others = [repr(each) for each in sorted(set(variants.values()))[:20]]
        others += ["None"] if len(variants) < len(names) else []
        remedy = f": variant= may be {' or '.join(others)}" if others else ""
        raise FormatError(f"it has no weights of the variant {quoted(variant)}{remedy}")

    if chosen := _choose({name: name for name in paced(names) if name not in variants}):
        return chosen
    if len(present := sorted(set(variants.values()))) == 1:
        return choose_files(names, present[0])
    if present:
        raise FormatError(f"it has only variants: choose one of {quoted(present)} with variant=")
    if "model_index.json" in listed:
        raise FormatError("it holds a pipeline of several models: choose one with subfolder=")
    raise FormatError("it is a folder with no safetensors file, index or other weights in it")


def _may_be_weights(name: str) -> bool:
    name = name.lower()
    if name.endswith(".json"):
        return ".index." in name and (f"{_SAFETENSORS}." in name or ".bin." in name)
    if name.endswith(_OTHER_SUFFIXES):
        return not _TRAINING_STATE.fullmatch(name)
    # Without their index, the shards of one of gpuio's saves are what a killed save has left.
    return name.endswith(_SAFETENSORS) and not is_tagged(name)


def _variant_pattern(variant: str) -> re.Pattern[str]:
    """Match a name as what is before its variant, the variant, and what is after it.

    The libraries have put the variant before and after both a shard's number and ".index".
    """
    after = rf"(?:{_SHARD_NUMBER})?\.\w+|(?:\.safetensors|\.bin)?\.index\.json"
    return re.compile(rf"(.+?)\.({variant})({after})", re.DOTALL)


def _variants_among(names: list[str]) -> dict[str, str]:
    """Return the variant of each name that has one.

    A dot may also be part of a plain name, as in "llama-3.1.safetensors". So a name counts only if
    it is a usual one without the variant, or if that plain file is there too.
    """
    pattern = _variant_pattern(r"(?!safetensors\.|bin\.|index\.)[^.]+?")
    plain = {*_TRANSFORMERS, *_DIFFUSERS, *_PYTORCH, *map(_unnumbered, paced(names))}
    matches = filter(None, map(pattern.fullmatch, paced(names)))
    return {each[0]: each[2] for each in matches if _unnumbered(each[1] + each[3]) in plain}


def _unnumbered(name: str) -> str:
    return re.sub(_SHARD_NUMBER, "", name).lower()


def _choose(name_of: dict[str, str]) -> ModelFiles | None:
    """Pick a model, given each file's name by what it would be without a variant."""
    by_lower_case = {plain.lower(): name for plain, name in paced(name_of.items())}

    def first_of(*candidates: str) -> ModelFiles | None:
        for plain in filter(by_lower_case.__contains__, candidates):
            single = plain.removesuffix(_INDEX)
            fallback = by_lower_case.get(single) if single != plain else None
            return ModelFiles([by_lower_case[plain]], fallback)
        return None

    def only_model(suffixes: tuple[str, ...]) -> ModelFiles | None:
        files = [name for plain, name in paced(name_of.items()) if plain.lower().endswith(suffixes)]
        index_suffixes = tuple(suffix + _INDEX for suffix in suffixes)
        indexes = [plain for plain in paced(by_lower_case) if plain.endswith(index_suffixes)]
        if len(indexes) == 1:
            return first_of(*indexes)
        if not indexes and (shards := _complete_series(files)):
            return ModelFiles(shards)
        if len(found := [by_lower_case[plain] for plain in indexes] or files) > 1:
            if usual := first_of(*_PYTORCH):
                return usual
            raise FormatError(
                f"it holds several models: name one of {quoted(found)}, or pass a list of files"
            )
        return ModelFiles(found) if found else None

    return (
        first_of(*_TRANSFORMERS, *_DIFFUSERS)
        or only_model((_SAFETENSORS,))
        or first_of(*_PYTORCH)
        or only_model(_OTHER_SUFFIXES)
    )


def _complete_series(files: list[str]) -> list[str] | None:
    """Return the files if they are one series of numbered shards. Raise if one may be missing.

    Most writers number the shards "of 2" as 1 and 2. Some number them 0 and 1, and others, for
    which "of 2" is the last number, write 0, 1 and 2.
    """
    numbered = [match for name in files if (match := _NUMBERED.fullmatch(name))]
    if len(numbered) < len(files) or len({match.group(1, 3, 4, 5) for match in numbered}) != 1:
        return None
    stem, digits, of, total, suffix = numbered[0].groups()
    numbers, last = {int(match[2]) for match in numbered}, int(total)

    def name_of(number: int) -> str:
        return quoted(f"{stem}{number:0{len(digits)}}{of}{total}{suffix}")

    missing = next((number for number in range(1, last + 1) if number not in numbers), None)
    remedy = "If these shards are the whole model, pass them as a list of files"
    if missing == last and 0 in numbers:
        raise FormatError(
            f"its shards are ambiguous: they are numbered from 0, so {name_of(last)} may be "
            f"missing, and there is no index to tell. {remedy}"
        )
    if missing is not None:
        raise FormatError(f"its shard {name_of(missing)} is missing: was its download cut short?")
    if max(numbers) > last:
        raise FormatError(
            f"its shards are ambiguous: {name_of(max(numbers))} is beyond their count, so more "
            f"may be missing, and there is no index to tell. {remedy}"
        )
    return sorted(files)
