"""`from_pretrained` gives the model that transformers gives."""

import errno
import json
import os
import pickle
import runpy
import shutil
import sys
from pathlib import Path

import pytest

import gpuio
from gpuio.testing import Simulator
from tests.support import ROOT

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")
from safetensors.torch import load_file, save_file  # noqa: E402
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM  # noqa: E402

from gpuio.integrations import transformers as adapter  # noqa: E402
from gpuio.integrations.transformers import from_pretrained  # noqa: E402

pytestmark = [pytest.mark.frameworks, pytest.mark.filterwarnings("error:.*without gpuio")]

HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"
on_a_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
LAYERS = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
LAYERS |= {"num_attention_heads": 4}
TEXT = {**LAYERS, "vocab_size": 128, "num_key_value_heads": 2}
FAMILIES = {
    "llama": ("AutoModelForCausalLM", {**TEXT, "tie_word_embeddings": True}),
    "mixtral": ("AutoModelForCausalLM", {**TEXT, "num_local_experts": 12}),
    "gpt2": ("AutoModelForCausalLM", {"n_embd": 32, "n_layer": 2, "n_head": 4, "vocab_size": 128}),
    "bert": ("AutoModelForMaskedLM", {**LAYERS, "vocab_size": 128}),
    "t5": (
        "AutoModelForSeq2SeqLM",
        {"d_model": 32, "d_ff": 64, "num_layers": 1, "vocab_size": 128},
    ),
    "resnet": ("AutoModelForImageClassification", {"hidden_sizes": [8, 8], "depths": [1, 1]}),
    "llava": (
        "AutoModelForImageTextToText",
        {
            "text_config": {"model_type": "llama", **TEXT},
            "vision_config": {"model_type": "clip_vision_model", **LAYERS},
        },
    ),
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Return the folder of a small model of some family."""
    root = tmp_path_factory.mktemp("models")

    def folder_of(family):
        if not (root / family).exists():
            cls, settings = FAMILIES[family]
            model = getattr(transformers, cls).from_config(AutoConfig.for_model(family, **settings))
            for weight in model.parameters():
                weight.data.normal_()
            if model.can_generate():
                model.generation_config.max_length = 77
            model.save_pretrained(
                root / family, max_shard_size="1GB" if family == "bert" else 30000
            )
        return root / family

    return folder_of


@pytest.fixture
def llama(saved, tmp_path):
    """A copy of the folder of a sharded Llama, which the test may change."""
    return shutil.copytree(saved("llama"), tmp_path / "llama")


def pop_weights(folder):
    weights = {}
    for path in sorted(folder.glob("*.safetensors*")):
        if path.suffix == ".safetensors":
            weights |= {name: tensor.clone() for name, tensor in load_file(path).items()}
        path.unlink()
    return weights


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps(config))


def tensors_of(model):
    return {**model.state_dict(keep_vars=True), **dict(model.named_buffers())}


def description(model):
    """Return all that should be equal in two models, but for their tensors' values."""
    first_names = {}
    tensors = {
        name: (
            *(type(each), each.dtype, each.device, each.requires_grad),
            first_names.setdefault(id(each), name),
        )
        for name, each in tensors_of(model).items()
    }
    modules = {name: (type(each), each.training) for name, each in model.named_modules()}
    config = {**model.config.to_dict(), "_name_or_path": None}
    generation = model.can_generate() and model.generation_config.to_dict()
    conversions = getattr(model, "_weight_conversions", None)
    others = model.config._attn_implementation, getattr(model, "hf_device_map", None)
    return tensors, modules, config, generation, others, repr(conversions)


def check_same(cls, folder, source=None, context=None, by_gpuio=True, **kwargs):
    """Load a folder in both ways, gpuio's from `source`, and return gpuio's model."""
    kwargs = {"device_map": DEVICE, "output_loading_info": True, **kwargs}
    torch.manual_seed(0)
    stock, stock_info = cls.from_pretrained(folder, **kwargs)
    torch.manual_seed(0)
    with pytest.MonkeyPatch.context() as patch:
        if by_gpuio:  # transformers must open no file of weights.
            patch.setattr(transformers.modeling_utils, "safe_open", None)
            patch.setattr(torch, "load", None)
        model, info = from_pretrained(cls, source or folder, context=context, **kwargs)
    assert info == stock_info
    assert description(model) == description(stock)
    assert model.name_or_path == model.config.name_or_path == str(source or folder)
    torch.testing.assert_close(tensors_of(model), tensors_of(stock), rtol=0, atol=0)
    return model


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("dtype", ["auto", torch.float16])
def test_each_family_gives_the_stock_model(saved, family, dtype):
    check_same(getattr(transformers, FAMILIES[family][0]), saved(family), dtype=dtype)


@pytest.mark.parametrize(
    "kwargs",
    [
        {"device_map": None},
        {"device_map": "auto"},
        {"device_map": {"model": DEVICE, "lm_head": "cpu"}, "tie_word_embeddings": False},
        {"dtype": "bfloat16", "attn_implementation": "eager", "rms_norm_eps": 0.5},
        {"num_hidden_layers": 1},
        {"num_hidden_layers": 3},
        {"vocab_size": 100, "ignore_mismatched_sizes": True},
        {"key_mapping": {r"layers\.1": "layers.7"}},
        {"generation_config": transformers.GenerationConfig(max_length=5)},
    ],
    ids=lambda kwargs: "-".join(kwargs),
)
def test_keywords_have_their_usual_effect(saved, kwargs):
    check_same(AutoModelForCausalLM, saved("llama"), **kwargs)


@pytest.mark.parametrize(
    "cls", ["AutoModel", "LlamaForCausalLM", "AutoModelForSequenceClassification"]
)
def test_other_classes_take_the_same_checkpoint(saved, cls):
    check_same(getattr(transformers, cls), saved("llama"))


def test_a_config_may_be_given_as_an_object(saved):
    config = AutoConfig.from_pretrained(saved("llama"), num_hidden_layers=1)
    assert len(check_same(AutoModel, saved("llama"), config=config).layers) == 1


def test_a_model_generates_is_pickled_and_is_saved_as_usual(saved, tmp_path):
    model = check_same(AutoModelForCausalLM, saved("mixtral"))
    assert model.generate(torch.tensor([[1, 5]], device=DEVICE), max_new_tokens=2).shape == (1, 4)
    model.save_pretrained(tmp_path / "again")
    original = pop_weights(shutil.copytree(saved("mixtral"), tmp_path / "original"))
    torch.testing.assert_close(pop_weights(tmp_path / "again"), original, rtol=0, atol=0)
    assert b"gpuio." not in pickle.dumps(from_pretrained(AutoModel, saved("bert")))


def test_experts_are_read_ahead_in_the_order_in_which_they_are_joined(saved, monkeypatch):
    scheduled, taken, reader = [], [], adapter.TensorReader
    schedule, take = reader.schedule, reader.take
    monkeypatch.setattr(
        reader, "schedule", lambda *args: scheduled.append(args[1]) or schedule(*args)
    )
    monkeypatch.setattr(reader, "take", lambda *args: taken.append(args[1]) or take(*args))
    monkeypatch.setattr(adapter, "MIN_READ_AHEAD_BYTES", 1)
    monkeypatch.setattr(adapter, "MAX_READ_AHEAD_BYTES", 40000)
    check_same(AutoModel, saved("mixtral"))
    early, planned = map(list, scheduled[:2])
    assert taken == planned and set(early) - set(planned) == {"lm_head.weight"}


def test_old_names_of_weights_are_renamed(saved, tmp_path):
    folder = shutil.copytree(saved("bert"), tmp_path / "bert")
    old = {k.replace("Norm.weight", "Norm.gamma"): v for k, v in pop_weights(folder).items()}
    save_file(old, folder / "model.safetensors")
    model = check_same(AutoModel, folder)
    assert torch.equal(
        model.embeddings.LayerNorm.weight.cpu(), old["bert.embeddings.LayerNorm.gamma"]
    )


def test_a_head_that_differs_from_its_embedding_is_treated_as_by_transformers(llama):
    weights = pop_weights(llama) | {"lm_head.weight": torch.ones(128, 32)}
    save_file(weights, llama / "model.safetensors")
    check_same(AutoModelForCausalLM, llama)


@pytest.mark.parametrize("scheme", ["", "nvme://"])
def test_a_variant_in_a_subfolder_has_the_dtype_of_its_file(llama, scheme):
    half = {name: tensor.half() for name, tensor in pop_weights(llama).items()}
    save_file({"other": torch.ones(1)}, llama / "model.safetensors")
    save_file(half, llama / "model.fp16.safetensors")
    edit_config(llama, dtype=None)
    options = {"variant": "fp16", "subfolder": llama.name}
    model = check_same(AutoModel, llama.parent, f"{scheme}{llama.parent}", **options)
    assert model.dtype == torch.float16


@pytest.mark.parametrize("scheme", ["", "nvme://"])
@pytest.mark.parametrize("shards", [1, 2])
def test_bin_files_with_views_and_shared_storages(llama, scheme, shards):
    weights = pop_weights(llama)
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"]
    weights[name] = weights[name := "model.layers.0.mlp.up_proj.weight"].T.contiguous().T
    weights["model.norm.weight"] = torch.arange(100.0)[10:42]
    names = ["pytorch_model.bin"] if shards == 1 else ["first.bin", "second.bin"]
    file_of = {name: names[number % shards] for number, name in enumerate(weights)}
    for file in names:
        torch.save({k: v for k, v in weights.items() if file_of[k] == file}, llama / file)
    index = {"metadata": {}, "weight_map": file_of}
    (llama / "pytorch_model.bin.index.json").write_text(json.dumps(index))
    check_same(AutoModelForCausalLM, llama, f"{scheme}{llama}")


def test_a_quantized_checkpoint_goes_through_its_quantizer(llama):
    weights = pop_weights(llama)
    for name in [name for name in weights if name.endswith("_proj.weight")]:
        weights[f"{name}_scale_inv"] = torch.rand([each // 16 for each in weights[name].shape])
        weights[name] = weights[name].to(torch.float8_e4m3fn)
    save_file(weights, llama / "model.safetensors")
    settings = {"quant_method": "fp8", "weight_block_size": [16, 16], "dequantize": True}
    edit_config(llama, quantization_config=settings)
    check_same(AutoModelForCausalLM, llama, f"nvme://{llama}")


@pytest.mark.parametrize("scheme", ["", "nvme://"])
def test_a_model_s_own_code_runs_only_if_it_is_trusted(llama, scheme, monkeypatch, tmp_path):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "hf"))
    monkeypatch.syspath_prepend(tmp_path / "hf")
    monkeypatch.delitem(sys.modules, "transformers_modules", raising=False)
    (llama / "own.py").write_text("import transformers\nclass Own(transformers.LlamaModel): pass\n")
    edit_config(llama, auto_map={"AutoModel": "own.Own"})
    stock = from_pretrained(AutoModel, f"{scheme}{llama}", trust_remote_code=False)
    monkeypatch.setattr(transformers.modeling_utils, "safe_open", None)
    own = from_pretrained(AutoModel, f"{scheme}{llama}", trust_remote_code=True)
    assert (type(stock).__name__, type(own).__name__) == ("LlamaModel", "Own")
    torch.testing.assert_close(own.state_dict(), stock.state_dict(), rtol=0, atol=0)


def test_a_model_s_own_code_finds_the_text_files_at_a_uri(llama):
    class Own(transformers.LlamaModel):
        def __init__(self, config):
            super().__init__(config)
            self.labels = Path(config.name_or_path, "labels.txt").read_text()

    (llama / "labels.txt").write_text("cat dog")
    assert from_pretrained(Own, f"nvme://{llama}", trust_remote_code=True).labels == "cat dog"


def test_the_shards_of_ranks_are_left_to_transformers(llama):
    if not hasattr(transformers.modeling_utils, "get_distributed_checkpoint_dir"):
        pytest.skip("this release does not load them")
    import torch.distributed.checkpoint as dcp

    state = AutoModel.from_pretrained(llama).state_dict()
    state = {name: tensor.clone() for name, tensor in state.items()}
    pop_weights(llama)
    writer = dcp.HuggingFaceStorageWriter(str(llama), save_distributed=True)
    dcp.save(state, storage_writer=writer, no_dist=True)
    with pytest.warns(UserWarning, match="For a distributed checkpoint"):
        model = from_pretrained(AutoModel, llama)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    with pytest.raises(NotImplementedError, match="a distributed checkpoint"):
        from_pretrained(AutoModel, f"nvme://{llama}")


def test_a_peft_adapter_is_applied_to_a_local_model_and_refused_at_a_uri(llama, tmp_path):
    peft = pytest.importorskip("peft")
    lora = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    tuned = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(llama), lora)
    tuned.save_pretrained(folder := tmp_path / "adapter")
    model, stock = (
        from_pretrained(AutoModelForCausalLM, folder),
        AutoModelForCausalLM.from_pretrained(folder),
    )
    assert any("lora_B" in name for name in model.state_dict())
    torch.testing.assert_close(model.state_dict(), stock.state_dict(), rtol=0, atol=0)
    with pytest.raises(NotImplementedError, match="PEFT adapter"):
        from_pretrained(AutoModelForCausalLM, f"nvme://{folder}")


def test_offloading_is_left_to_transformers_with_a_warning(llama, tmp_path):
    on_host = ["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"]
    device_map = {**dict.fromkeys(on_host, "cpu"), "model.layers": "disk"}
    options = {"device_map": device_map, "offload_folder": tmp_path}
    with pytest.warns(UserWarning, match="offloading to the disk"):
        model = from_pretrained(AutoModelForCausalLM, llama, **options)
    tokens, stock = torch.tensor([[1, 2, 3]]), AutoModelForCausalLM.from_pretrained(llama)
    torch.testing.assert_close(model(tokens).logits, stock(tokens).logits)
    with pytest.raises(NotImplementedError, match="offloading to the disk"):
        from_pretrained(AutoModelForCausalLM, f"nvme://{llama}", **options)


def test_a_pickle_that_holds_code_is_refused_by_transformers_too(llama):
    torch.save({**pop_weights(llama), "call": os.getcwd}, llama / "pytorch_model.bin")
    with pytest.warns(UserWarning, match="gpuio refuses"), pytest.raises(pickle.UnpicklingError):
        from_pretrained(AutoModel, llama)
    with pytest.raises(gpuio.FormatError, match="getcwd"):
        from_pretrained(AutoModel, f"nvme://{llama}")


@pytest.mark.parametrize(
    ("kwargs", "error", "text"),
    [
        ({"gguf_file": "x.gguf"}, NotImplementedError, "gguf_file="),
        ({"tp_plan": "auto"}, NotImplementedError, "tp_plan="),
        ({"revision": "v2"}, ValueError, "hf://org/name@revision"),
        ({"variant": "fp16"}, OSError, r"(?s)model\.fp16\.safetensors.* stood for nvme://"),
        ({"subfolder": "none"}, FileNotFoundError, "none"),
        ({"subfolder": "../llama"}, ValueError, "outside the model's folder"),
    ],
)
def test_what_a_uri_cannot_do_is_refused_by_name(llama, kwargs, error, text):
    with pytest.raises(error, match=text):
        from_pretrained(AutoModel, f"nvme://{llama}", **kwargs)


def test_an_index_at_a_uri_cannot_name_a_local_file(llama, saved):
    index = {"metadata": {}, "weight_map": {"w": str(saved("bert") / "model.safetensors")}}
    (llama / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(gpuio.FormatError, match="outside the model's folder"):
        from_pretrained(AutoModel, f"nvme://{llama}")


def test_every_transport_gives_the_stock_model(saved, store):
    check_same(AutoModelForCausalLM, saved("llama"), store.publish(saved("llama")), store.ctx)


@pytest.mark.parametrize("store", ["hf"], indirect=True)
def test_a_push_to_the_hub_during_a_load_is_not_seen(llama, store, hub, monkeypatch):
    def push_and_schedule(*args, schedule=adapter._schedule):
        hub.push("org/model", {})
        schedule(*args)

    monkeypatch.setattr(adapter, "_schedule", push_and_schedule)
    check_same(AutoModel, llama, store.publish(llama), store.ctx)


def test_a_failed_read_is_raised_once_and_leaves_nothing_running(saved):
    with Simulator() as sim, gpuio.Context() as ctx:
        for path in saved("bert").iterdir():
            sim.put(f"rdma://host/{path.name}", path.read_bytes())
        size = len(sim.get(weights := "rdma://host/model.safetensors"))
        sim.fail(weights, errno.EIO, at=range(size - 5000, size))
        with pytest.raises(OSError, match="Input/output error"):
            from_pretrained(transformers.BertForMaskedLM, "rdma://host/", context=ctx)
        assert all(request.state not in ("queued", "running") for request in sim.requests)


def test_a_shard_that_is_cut_short_is_named(llama):
    os.truncate(shard := max(llama.glob("*.safetensors")), shard.stat().st_size - 1)
    with pytest.raises(gpuio.FormatError, match=shard.name):
        from_pretrained(AutoModel, llama)


def test_transformers_own_calls_do_not_use_gpuio(llama, monkeypatch):
    monkeypatch.setattr(adapter, "TensorReader", None)
    assert AutoModel.from_pretrained(llama).embed_tokens.weight.shape == (128, 32)


@pytest.mark.parametrize(
    ("name", "value", "text"),
    [
        ("__version__", "4.57.1", r"transformers 4\.57\.1: it needs 5\.17"),
        ("modeling_utils._get_dtype", lambda cls, dtype: None, "_get_dtype does not take"),
        ("modeling_utils.caching_allocator_warmup", None, "no function caching_allocator_warmup"),
    ],
)
def test_another_release_is_refused_and_left_unchanged(monkeypatch, name, value, text):
    monkeypatch.setattr(f"transformers.{name}", value)
    before = transformers.core_model_loading.spawn_materialize
    with pytest.raises(gpuio.UnavailableError, match=text):
        runpy.run_path(adapter.__file__)
    assert transformers.core_model_loading.spawn_materialize is before


@on_a_gpu
@pytest.mark.parametrize(("dtype", "most"), [("auto", 1.02), ("bfloat16", 1.3)])
def test_the_gpu_holds_little_besides_the_model(tmp_path, monkeypatch, dtype, most):
    monkeypatch.setattr(adapter, "MIN_READ_AHEAD_BYTES", 1)
    monkeypatch.setattr(adapter, "MAX_READ_AHEAD_BYTES", 8 << 20)
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 16}
    AutoModel.from_config(AutoConfig.for_model("llama", **TEXT | sizes)).save_pretrained(tmp_path)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    model = from_pretrained(AutoModel, tmp_path, device_map="cuda", dtype=dtype)
    assert torch.cuda.max_memory_allocated() - before < most * model.get_memory_footprint()


@pytest.mark.skipif(not os.environ.get("GPUIO_TEST_MODEL"), reason="needs GPUIO_TEST_MODEL")
def test_a_model_on_the_hub():
    check_same(AutoModelForCausalLM, os.environ["GPUIO_TEST_MODEL"], revision="main")


def test_the_example(saved, capsys):
    model = os.environ.get("GPUIO_TEST_MODEL") or str(saved("gpt2"))
    runpy.run_path(ROOT / "examples/from_pretrained.py")["main"](model)
    assert capsys.readouterr().out == "Both models generate the stock model's tokens.\n"
