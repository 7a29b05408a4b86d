"""The benchmark of `from_pretrained`, by gpuio's adapter and by transformers alone."""

import functools
import gc
import importlib
import os
from collections.abc import Callable
from typing import Any
from unittest import mock

from gpuio.cli.bench._fixture import BenchFixture
from gpuio.cli.bench._llama import LAYERS, llama
from gpuio.cli.bench._model_file import ModelFile
from gpuio.cli.bench._report import RowResults

HEADS, KEY_VALUE_HEADS = 32, 8


async def from_pretrained(fixture: BenchFixture, results: RowResults) -> None:
    """Load the model of `model-load` by `from_pretrained`, from the page cache.

    The whole call is timed, from an empty PyTorch cache. The peer is transformers alone, with the
    better of its threaded and its sequential loading.
    """
    transformers = importlib.import_module("transformers")
    adapter = importlib.import_module("gpuio.integrations.transformers")
    transformers.logging.disable_progress_bar()
    cls, file = transformers.AutoModelForCausalLM, llama(fixture)
    folder = fixture.settings.folder / "llama"
    _config_of(file, transformers).save_pretrained(folder)
    file.path = str(folder / "model.safetensors")

    def trial_of(load: Callable[..., Any], **variables: str) -> Any:
        def weights(_: str) -> Any:
            with mock.patch.dict(os.environ, variables):
                model = load(str(folder), device_map=file.device)
            return {name: weight.data for name, weight in model.named_parameters()}

        # A model is in cycles. The last one's memory must be free before the next load is timed.
        return file.load_trial(weights, gc.collect)

    with file.written():
        peers = [trial_of(cls.from_pretrained, HF_DEACTIVATE_ASYNC_LOAD=off) for off in "01"]
        await peers[0]()  # This run pays for the imports.
        trials = {
            "gpuio": trial_of(functools.partial(adapter.from_pretrained, cls)),
            "transformers": await fixture.fastest(peers),
        }
        rates = await fixture.median_rates(trials)
    results.notes.append(f"transformers {transformers.__version__}")
    for name, rate in rates.items():
        results.add(name, rate, "GB/s")
    results.add("gpuio / transformers", rates["gpuio"] / rates["transformers"], "x", at_least=4)


def _config_of(file: ModelFile, transformers: Any) -> Any:
    vocabulary, hidden = file.tensors["model.embed_tokens.weight"].shape
    return transformers.LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=hidden,
        intermediate_size=4 * hidden,
        num_hidden_layers=LAYERS,
        num_attention_heads=HEADS,
        num_key_value_heads=KEY_VALUE_HEADS,
        tie_word_embeddings=True,
        dtype="bfloat16",
    )
