"""Load a model's weights into vLLM with `load_format="gpuio"`, from a folder and from a server.

To serve a model, the same takes one option:

    vllm serve MODEL --load-format gpuio --model-loader-extra-config '{"uri": "s3://bucket/model"}'

This program makes a small Llama, and builds vLLM's model for it without an engine. It needs
`pip install vllm`.

    python examples/vllm_loader.py
"""

import tempfile

import torch
import transformers
from vllm import distributed
from vllm.config import LoadConfig, ModelConfig, VllmConfig, set_current_vllm_config
from vllm.model_executor.model_loader import get_model_loader
from vllm.plugins import load_general_plugins
from vllm.utils.torch_utils import set_default_torch_dtype

import gpuio


def weights_of(folder: str, load_format: str, **extra) -> dict[str, torch.Tensor]:
    """Do as an engine's worker does, up to the point where the model has its weights."""
    config = VllmConfig(
        model_config=ModelConfig(folder, skip_tokenizer_init=True, enforce_eager=True),
        load_config=LoadConfig(load_format, model_loader_extra_config=extra),
    )
    with set_current_vllm_config(config):
        if not distributed.model_parallel_is_initialized():
            distributed.init_distributed_environment(1, 0, f"file://{folder}/ranks", 0, "gloo")
            distributed.initialize_model_parallel()
        loader = get_model_loader(config.load_config)
        with set_default_torch_dtype(config.model_config.dtype), config.device_config.device:
            model = loader.create_model(config, config.model_config)
        loader.load_weights(model, config.model_config)
    return dict(model.named_parameters())


def main(folder: str) -> None:
    shape = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4}
    llama = transformers.LlamaConfig(vocab_size=1000, num_hidden_layers=2, **shape)
    transformers.LlamaForCausalLM(llama).save_pretrained(folder, max_shard_size="2MB")

    load_general_plugins()
    stock = weights_of(folder, "auto")
    torch.testing.assert_close(weights_of(folder, "gpuio"), stock, rtol=0, atol=0)
    with gpuio.Context() as ctx, gpuio.serve(ctx, folder) as server:
        remote = weights_of(folder, "gpuio", uri=server.url)
    torch.testing.assert_close(remote, stock, rtol=0, atol=0)
    print(f"All {len(stock)} weights are those of vLLM's own loader.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(temporary)
