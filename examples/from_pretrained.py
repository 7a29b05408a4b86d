"""Load a Hugging Face model by gpuio, from its folder and from a server, and generate with it.

It needs `pip install torch transformers accelerate`, and downloads 350 MB the first time.

    python examples/from_pretrained.py [a model's name or folder]
"""

import os
import sys

import torch
import transformers
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM

import gpuio
from gpuio.integrations.transformers import from_pretrained


def main(name: str) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    models = [
        AutoModelForCausalLM.from_pretrained(name, device_map=device),
        from_pretrained(AutoModelForCausalLM, name, device_map=device),
    ]

    # A URI works as a name does. This one is of a server, and "s3://bucket/model" is alike.
    wanted = ["*.json", "*.safetensors"]
    folder = name if os.path.isdir(name) else snapshot_download(name, allow_patterns=wanted)
    with gpuio.Context() as ctx, gpuio.serve(ctx, folder, follow_symlinks=True) as server:
        models.append(from_pretrained(AutoModelForCausalLM, server.url, device_map=device))

    prompt = torch.tensor([[1, 2, 3]], device=device)
    stock, *ours = (each.generate(prompt, max_new_tokens=8, do_sample=False) for each in models)
    if not all(torch.equal(tokens, stock) for tokens in ours):
        raise SystemExit("The tokens differ from the stock model's.")
    print("Both models generate the stock model's tokens.")


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    main(sys.argv[1] if len(sys.argv) > 1 else "distilbert/distilgpt2")
