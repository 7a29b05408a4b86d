"""Load a Hugging Face model in place, and start its first layers while the last are still loading.

It needs `pip install torch transformers`, and downloads 350 MB the first time.

    python examples/load_model.py [a model's name or folder]
"""

import os
import sys

import torch
import transformers
from huggingface_hub import snapshot_download

import gpuio

PROMPT = "The fastest way from a disk to a GPU is"


def wait_in_each_layer(model: torch.nn.Module, loading: gpuio.Loading) -> list:
    """Add hooks that make each module wait until its own weights have loaded. Return them."""

    def hook(name: str, module: torch.nn.Module):
        own = [f"{name}.{key}" for key, _ in module.named_parameters(recurse=False)]
        return module.register_forward_pre_hook(lambda *_: wait_for(own))

    def wait_for(names: list[str]) -> None:
        for name in names:
            loading.ready(name).result()

    return [hook(name, module) for name, module in model.named_modules()]


def main(name: str) -> None:
    wanted = ["*.json", "*.txt", "*.safetensors"]
    folder = name if os.path.isdir(name) else snapshot_download(name, allow_patterns=wanted)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(PROMPT, return_tensors="pt")

    with torch.device(device):
        config = transformers.AutoConfig.from_pretrained(folder)
        model = transformers.AutoModelForCausalLM.from_config(config).eval()
    with gpuio.Context() as ctx, torch.no_grad():
        # The file lacks lm_head.weight, which is tied to the embedding. It also has attention
        # masks that the model has no place for, which `names` leaves out.
        weights = model.state_dict()
        loading = ctx.load(
            folder, names=list(weights), into=weights, progress=sys.stderr.isatty(), wait=False
        )
        hooks = wait_in_each_layer(model, loading)
        logits = model(**tokens.to(device)).logits
        loading.result()
        for hook in hooks:
            hook.remove()
        print(f"Loaded {loading.nbytes / 1e6:.0f} MB to {device}, by {loading.route.path}")

        stock = transformers.AutoModelForCausalLM.from_pretrained(folder).to(device).eval()
        if not torch.equal(logits, stock(**tokens).logits):
            raise SystemExit("The logits differ from the stock loader's.")
    print("The logits are the stock loader's.")


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    main(sys.argv[1] if len(sys.argv) > 1 else "distilbert/distilgpt2")
