"""`--load-format gpuio`, with vLLM's own model classes. Its default loader is the oracle.

These tests build models and load their weights, but start no engine. `make test-vllm` runs them.
"""

import argparse
import contextlib
import importlib.util
import os
import runpy
import shutil

import pytest

import gpuio
from tests.support import ROOT

if not importlib.util.find_spec("vllm"):
    pytest.skip("needs vLLM", allow_module_level=True)
os.environ.update(
    VLLM_TARGET_DEVICE="cpu",
    VLLM_NO_USAGE_STATS="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
)
import torch
import transformers
from safetensors.torch import load_file, save_file
from vllm import ModelRegistry, distributed
from vllm.config import LoadConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.models.llama import LlamaForCausalLM
from vllm.platforms import current_platform
from vllm.plugins import load_general_plugins
from vllm.utils.argparse_utils import FlexibleArgumentParser

pytestmark = pytest.mark.frameworks


@pytest.fixture(scope="module", autouse=True)
def _vllm():
    load_general_plugins()
    # vLLM would otherwise start another interpreter to inspect this class.
    ModelRegistry.register_model("LlamaForCausalLM", LlamaForCausalLM)
    with pytest.MonkeyPatch.context() as patch:
        # That check asks for the compiler of its CPU kernels, and no kernel runs here.
        patch.setattr(type(current_platform), "check_and_update_config", lambda *_: None)
        yield
    distributed.destroy_model_parallel()
    distributed.destroy_distributed_environment()


def save_llama(folder, **options):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=128, num_hidden_layers=12, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder, **options)
    return folder


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_llama(tmp_path_factory.mktemp("llama"), max_shard_size="300KB")


def loader_for(load_format="gpuio", **extra):
    return get_model_loader(LoadConfig(load_format, model_loader_extra_config=extra))


def weights_from(loader, folder, **attributes):
    """Return what a loader gives to a model that has these attributes."""
    vars(model := torch.nn.Module()).update(attributes)
    config = argparse.Namespace(model=str(folder), revision=None)
    found = loader.get_all_weights(config, model)
    return [(name, each.dtype, each.shape, each.numpy().tobytes()) for name, each in found]


def check_same(folder, attributes=None, **extra):
    ours = weights_from(loader_for(**extra), folder, **attributes or {})
    assert ours and ours == weights_from(loader_for("auto"), folder, **attributes or {})


def test_the_example_fills_a_real_model(tmp_path, capsys):
    runpy.run_path(ROOT / "examples/vllm_loader.py")["main"](str(tmp_path))
    assert capsys.readouterr().out.endswith("All 15 weights are those of vLLM's own loader.\n")


def test_the_command_line_chooses_the_loader(llama):
    extra = '{"uri": "s3://bucket/llama", "buffer_bytes": 1000}'
    words = ["--model", str(llama), "--load-format", "gpuio", "--model-loader-extra-config", extra]
    parsed = EngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args(words)
    loader = get_model_loader(EngineArgs.from_cli_args(parsed).create_load_config())
    assert type(loader).__module__ == "gpuio.integrations.vllm"
    loader.download_model(argparse.Namespace(model="org/has-only-a-config", revision=None))


@pytest.mark.parametrize("buffer_bytes", [1, 20000, 1 << 30])
def test_the_tensors_and_their_order_are_the_default_loader_s(llama, buffer_bytes):
    check_same(llama, buffer_bytes=buffer_bytes)


@pytest.mark.parametrize("scheme", ["", "nvme://"])
@pytest.mark.parametrize("other", ["stale.safetensors", "consolidated.safetensors"])
def test_the_same_files_are_chosen(llama, tmp_path, other, scheme):
    folder = shutil.copytree(llama, tmp_path / "llama")
    save_file({"other": torch.ones(2)}, folder / other)
    check_same(folder, uri=f"{scheme}{folder}")


def test_a_bin_file_loads(tmp_path):
    weights = load_file(save_llama(tmp_path / "saved") / "model.safetensors")
    torch.save(dict(reversed(weights.items())), tmp_path / "pytorch_model.bin")
    torch.save(argparse.Namespace(), tmp_path / "training_args.bin")
    check_same(tmp_path)


def test_every_transport_gives_the_same_tensors(llama, store, tmp_path, monkeypatch):
    uri = store.publish(llama)
    monkeypatch.setattr(gpuio, "Context", lambda: contextlib.nullcontext(store.ctx))
    assert weights_from(loader_for(uri=uri), tmp_path) == weights_from(loader_for("auto"), llama)


def test_the_uri_is_not_for_a_draft_model_or_a_reload_from_another_path(llama, tmp_path):
    config = LoadConfig("gpuio", model_loader_extra_config={"uri": f"nvme://{llama}"})
    stock, draft = loader_for("auto"), save_llama(tmp_path / "draft")
    for model, folder in [(tmp_path, llama), (draft, draft), (tmp_path, llama)]:
        assert weights_from(get_model_loader(config), model) == weights_from(stock, folder)


def test_secondary_weights_get_their_prefix(llama, tmp_path):
    (tmp_path / "audio").mkdir()
    save_file({"w": torch.ones(3)}, tmp_path / "audio/model.safetensors")
    source = loader_for().Source(str(tmp_path), None, subfolder="audio", prefix="audio.")
    check_same(llama, {"secondary_weights": [source]}, uri=f"nvme://{llama}")


def test_other_ranks_experts_and_unused_weights_are_not_read(tmp_path):
    names = [f"mlp.experts.{number}.up.weight" for number in range(4)]
    save_file({name: torch.ones(2) for name in [*names, "mtp.w"]}, tmp_path / "model.safetensors")
    (loader := loader_for()).local_expert_ids = {1, 3}
    found = weights_from(loader, tmp_path, is_unused_checkpoint_weight=lambda name: "mtp" in name)
    assert [name for name, *_ in found] == names[1::2]


def test_reading_ahead_stays_within_the_buffer(llama, monkeypatch):
    asked, load = [], gpuio.Context.load

    def noting(ctx, file, names, **options):
        asked.extend(load(ctx, file, names=names, framework="torch").values())
        return load(ctx, file, names=names, **options)

    monkeypatch.setattr(gpuio.Context, "load", noting)
    config, taken, ahead = argparse.Namespace(model=str(llama), revision=None), 0, []
    for _, tensor in loader_for(buffer_bytes=200_000).get_all_weights(config, torch.nn.Module()):
        taken += tensor.nbytes
        ahead.append(sum(each.nbytes for each in asked) - taken)
    assert 100_000 < max(ahead) <= 200_000 < taken / 5


@pytest.mark.parametrize(
    ("extra", "text"),
    [
        ({"url": "s3://bucket"}, "no key 'url'. Its keys are uri"),
        ({"buffer_bytes": "1GB"}, "buffer_bytes must be a positive integer"),
        ({"uri": "org/name"}, "uri must be a URI or a local folder"),
        ({"uri": ["https://host/model?sig=hunter2"]}, "folder, not list$"),
    ],
)
def test_bad_options_are_named(extra, text):
    with pytest.raises(ValueError, match=text):
        loader_for(**extra)


def test_a_release_that_would_not_call_the_loader_is_refused(monkeypatch):
    monkeypatch.delattr(type(loader_for("auto")), "_get_weights_iterator")
    with pytest.raises(gpuio.UnavailableError, match="has no _get_weights_iterator"):
        loader_for()


def test_a_folder_without_weights_is_named(tmp_path):
    with pytest.raises(RuntimeError, match=f"(?s)Cannot find any model weights.*nvme://{tmp_path}"):
        weights_from(loader_for(uri=f"nvme://{tmp_path}"), tmp_path)
