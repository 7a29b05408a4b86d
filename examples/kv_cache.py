"""A language model's KV cache in a block store, with a region of memory and a folder as its tiers.

The first request computes a long prompt and spills its blocks. The store is then closed and opened
again, as after a restart. A second request with the same beginning restores those blocks and
computes only the rest. It needs PyTorch and transformers 5.27, and uses a GPU if there is one.

    python examples/kv_cache.py [MODEL]
"""

import hashlib
import os
import sys
import tempfile

import torch
import transformers

import gpuio

BLOCK_TOKENS, BLOCKS = 16, 32
DOCUMENT = " ".join(f"Room {n} of the hotel is on floor {n // 4}." for n in range(16))


def keys_of(tokens: list[int]) -> list[bytes]:
    """Return a key for each whole block. A block's KV depends on every token up to its end."""
    keys, key = [], b""
    for end in range(BLOCK_TOKENS, len(tokens) + 1, BLOCK_TOKENS):
        keys.append(
            key := hashlib.sha256(key + repr(tokens[end - BLOCK_TOKENS : end]).encode()).digest()
        )
    return keys


class PagedModel:
    """A model with a paged KV cache: each layer is an array with a row for each block."""

    def __init__(self, name: str) -> None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
        self.model = transformers.AutoModelForCausalLM.from_pretrained(name).to(device)
        _, cache = self.compute([0])
        self.layers = [
            each.keys.new_zeros(BLOCKS, 2, each.keys.shape[1], BLOCK_TOKENS, each.keys.shape[3])
            for each in cache.layers
        ]

    @torch.no_grad()
    def compute(self, tokens: list[int], cache=None):
        """Return the logits of tokens that follow those in the cache, and the longer cache."""
        ids = torch.tensor([tokens], device=self.model.device)
        output = self.model(ids, cache=cache, use_cache=True)
        return output.logits[0], output.cache

    def write_rows(self, rows: list[int], cache) -> None:
        for layer, each in zip(self.layers, cache.layers, strict=True):
            blocks = torch.cat([each.keys, each.values]).split(BLOCK_TOKENS, dim=2)
            layer[rows] = torch.stack(blocks[: len(rows)])

    def read_rows(self, rows: list[int]):
        cache = transformers.DynamicCache()
        for index, layer in enumerate(self.layers):
            keys, values = torch.cat(list(layer[rows]), dim=2).split(1)
            cache.update(keys, values, index)
        return cache


async def main(name: str, folder: str) -> None:
    transformers.logging.disable_progress_bar()
    model, tokenizer = PagedModel(name), transformers.AutoTokenizer.from_pretrained(name)
    tiers = {f"mem://localhost/kv-example-{os.getpid()}?pin=true": "8MiB", folder: "256MiB"}
    async with gpuio.Context() as ctx:
        tokens = tokenizer.encode(DOCUMENT)
        keys = keys_of(tokens)
        rows, length = list(range(len(keys))), len(keys) * BLOCK_TOKENS
        model.write_rows(rows, model.compute(tokens[:length])[1])
        async with ctx.block_store(tiers, model.layers, namespace=name) as store:
            put = store.put(keys, rows)
            await put.captured
            for layer in model.layers:
                layer.zero_()  # Other requests may now take these rows.
            print(f"Spilled {await put} blocks of {store.block_bytes >> 10} KiB.")

        tokens = tokenizer.encode(DOCUMENT + " Room 9 of the hotel is on floor")
        keys = keys_of(tokens[:-1])  # At least one token must be computed, to get logits.
        async with ctx.block_store(tiers, model.layers, namespace=name) as store:
            found = await store.match(keys)
            rows = torch.randperm(BLOCKS)[:found].tolist()
            restored = await store.get(keys[:found], rows)
    length = restored * BLOCK_TOKENS
    print(f"Restored {length} of {len(tokens)} tokens.")
    logits, _ = model.compute(tokens[length:], model.read_rows(rows[:restored]))

    # Rounding depends on how many tokens are computed at once, so split the prompt in the same way.
    expected, _ = model.compute(tokens[length:], model.compute(tokens[:length])[1])
    if not torch.equal(logits, expected):
        raise SystemExit("The logits differ.")
    torch.testing.assert_close(logits, model.compute(tokens)[0][length:], rtol=1e-3, atol=1e-3)
    print("The logits equal those from computing the prefix again.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        gpuio.run(main(sys.argv[1] if sys.argv[1:] else "distilbert/distilgpt2", scratch))
