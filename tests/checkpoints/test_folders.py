"""Which files of a folder a load reads."""

import json

import numpy as np
import pytest
from safetensors.numpy import save, save_file

import gpuio
from gpuio.checkpoints import _catalog
from gpuio.formats.folders import choose_files
from tests.checkpoints.files import assert_same, weights, write_shards
from tests.transports.objects.conftest import hub, plain_network, proxy, quick_retries  # noqa: F401

UNET = "diffusion_pytorch_model"


@pytest.mark.parametrize(
    ("variant", "chosen", "others"),
    [
        (None, "model.safetensors", "model.fp16.safetensors model.safetensors.index.json"),
        (None, "model.safetensors.index.json", "consolidated.safetensors pytorch_model.bin"),
        (None, f"{UNET}.safetensors", f"{UNET}.fp16.safetensors {UNET}.bin"),
        (None, f"{UNET}.safetensors.index.json", f"{UNET}.safetensors.index.fp16.json"),
        (None, "pytorch_model.bin", "model.fp16.safetensors training_args.bin other.bin"),
        (None, "pytorch_model.bin.index.json", "pytorch_model-00001-of-00001.bin"),
        (None, "vae.safetensors", "vae.fp16.safetensors"),
        (None, "llama-3.1.safetensors", "config.json"),
        (None, "model.fp16.safetensors", "config.json"),
        (None, "last.ckpt", "optimizer.pt rng_state_3.pth"),
        (None, "m.Q4-00001-of-00002.gguf m.Q4-00002-of-00002.gguf", "README.md"),
        ("fp16", "model.fp16.safetensors", "model.safetensors model.bf16.safetensors"),
        ("fp16", "model.safetensors.index.fp16.json", "model.safetensors"),
        ("fp16", f"{UNET}.safetensors.fp16.index.json", f"{UNET}.safetensors.index.json"),
        ("fp16", "pytorch_model.bin.index.fp16.json", "model.safetensors"),
        ("v1.5", "model.v1.5.safetensors", "model.safetensors"),
        ("ema", "a.ema-1-of-2.safetensors a.ema-2-of-2.safetensors", "a-1-of-1.safetensors"),
        ("ema", "a-1-of-2.ema.safetensors a-2-of-2.ema.safetensors", "a-1-of-1.safetensors"),
        (None, "a-1-of-1.safetensors", "a-1-of-2.ema.safetensors a.b-1-of-2.safetensors"),
    ],
)
def test_a_folder_s_names_give_its_model(variant, chosen, others):
    assert choose_files(sorted(f"{chosen} {others}".split()), variant).names == chosen.split()


@pytest.mark.parametrize(
    ("variant", "names", "words"),
    [
        ("fp8", "model.safetensors model.fp16.safetensors", "variant= may be 'fp16' or None"),
        (None, "model.bf16.safetensors model.fp16.safetensors", "only variants.*'bf16', 'fp16'"),
        (None, "model_index.json unet", "subfolder="),
        (None, "q4.gguf q8.gguf", "several models"),
        ("ema", "a.ema-1-of-2.safetensors", r"'a\.ema-2-of-2\.safetensors' is missing"),
    ],
)
def test_a_folder_without_that_model_says_what_to_pass(variant, names, words):
    with pytest.raises(gpuio.FormatError, match=words):
        choose_files(names.split(), variant)


def pipeline():
    """Return the files of a pipeline. The value of each model's tensor tells which model it is."""
    shard = f"{UNET}.fp16-00001-of-00001.safetensors"
    stale = {"weight_map": {"w": f"{UNET}-00001-of-00001.safetensors"}}
    return {
        f"a/unet/{UNET}.safetensors": save({"w": np.array(1)}),
        f"a/unet/{UNET}.safetensors.index.json": json.dumps(stale).encode(),
        f"a/unet/{shard}": save({"w": np.array(2)}),
        f"a/unet/{UNET}.safetensors.index.fp16.json": b'{"weight_map": {"w": "%b"}}'
        % shard.encode(),
    }


@pytest.fixture(params=["path", "rdma", "hf", "http", "simulator"])
def pipeline_folder(request, tmp_path):
    if request.param == "hf":
        request.getfixturevalue("hub").push("o/n", pipeline())
        return "hf://o/n"
    if request.param in ("http", "simulator"):
        server = request.getfixturevalue("proxy" if request.param == "http" else "sim")
        for name, content in pipeline().items():
            server.put(f"/data/{name}", content)
        return f"{getattr(server, 'url', '')}/data"
    (tmp_path / "a/unet").mkdir(parents=True)
    for name, content in pipeline().items():
        (tmp_path / name).write_bytes(content)
    return request.getfixturevalue("remote") if request.param == "rdma" else tmp_path


def test_variants_and_subfolders_resolve_over_every_transport(pipeline_folder):
    with gpuio.Context(device="cpu") as ctx:
        assert ctx.load(pipeline_folder, subfolder="a/unet")["w"] == 1
        assert ctx.load(f"{pipeline_folder}/a/unet/")["w"] == 1
        assert ctx.load(f"{pipeline_folder}/a", subfolder="unet", variant="fp16")["w"] == 2
        assert list(ctx.inspect(pipeline_folder, subfolder="a/unet", variant="fp16").tensors) == [
            "w"
        ]
        with pytest.raises(gpuio.FormatError, match="no weights of the variant 'ema'"):
            ctx.load(pipeline_folder, subfolder="a/unet", variant="ema")


def test_wrong_keywords_for_a_folder_are_refused(blocking, tmp_path):
    save_file(weights(), file := tmp_path / "model.safetensors")
    for outside in ("..", "/etc", "a/../../b"):
        with pytest.raises(ValueError, match="no path within the folder"):
            blocking.load(tmp_path, subfolder=outside)
    with pytest.raises(ValueError, match="not from a list"):
        blocking.load([file], variant="fp16")
    with pytest.raises(NotADirectoryError):
        blocking.load(file, variant="fp16")
    with pytest.raises(FileNotFoundError, match="unet"):
        blocking.load(tmp_path, subfolder="unet")
    assert_same(blocking.load(tmp_path, subfolder=""), weights())


def test_a_single_file_does_not_hide_shards_of_which_some_are_there(blocking, tmp_path):
    write_shards(tmp_path, weights()).rename(tmp_path / f"{UNET}.safetensors.index.json")
    save_file({"old": np.ones(1)}, tmp_path / f"{UNET}.safetensors")
    assert_same(blocking.load(tmp_path), weights())
    (tmp_path / "model-00002-of-00003.safetensors").unlink()
    with pytest.raises(gpuio.FormatError, match=r"00002-of-00003\.safetensors' is missing"):
        blocking.load(tmp_path)


def test_a_tensor_that_the_index_omits_can_be_asked_for(blocking, tmp_path):
    index = write_shards(tmp_path, tensors := weights())
    del (content := json.loads(index.read_text()))["weight_map"][omitted := "layers.1.weight"]
    index.write_text(json.dumps(content))
    assert omitted not in blocking.load(tmp_path)
    into = {name: np.zeros_like(each) for name, each in tensors.items()}
    assert_same(blocking.load(tmp_path, into=into), tensors)
    (first := tmp_path / "model-00001-of-00003.safetensors").unlink()
    assert_same(blocking.load(tmp_path, names=[omitted]), {omitted: tensors[omitted]})
    with pytest.raises(KeyError, match="no tensor 'nowhere'"):
        blocking.load(tmp_path, names=["nowhere"])
    save_file({omitted: np.ones(1)}, first)
    with pytest.raises(gpuio.FormatError, match="in two shards"):
        blocking.load(tmp_path, names=[omitted])


def test_an_index_that_is_replaced_during_a_load_is_read_again(blocking, tmp_path, monkeypatch):
    write_shards(tmp_path, weights(), 3)
    follow, newer = _catalog._follow_index, weights(4, (2,))

    async def replace_then_follow(*arguments):
        for old in tmp_path.glob("*-of-00003.safetensors"):
            old.unlink()
        write_shards(tmp_path, newer, 2)
        return await follow(*arguments)

    monkeypatch.setattr(_catalog, "_follow_index", replace_then_follow)
    assert_same(blocking.load(tmp_path), newer)


@pytest.mark.frameworks
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("library", ["transformers", "diffusers"])
def test_a_folder_gives_what_its_library_loads_from_it(blocking, tmp_path, library):
    torch, module = pytest.importorskip("torch"), pytest.importorskip(library)

    def new_model():
        if library == "diffusers":
            return module.AutoencoderKL(block_out_channels=(8,), norm_num_groups=4)
        sizes = {"n_layer": 1, "n_embd": 16, "n_head": 2, "vocab_size": 50, "n_positions": 8}
        return module.GPT2LMHeadModel(module.GPT2Config(**sizes))

    saves = {None: {}, "a": {"max_shard_size": 5000}, "b": {}}
    if library == "diffusers":
        saves["c"] = {"safe_serialization": False}
        saves["d"] = {"safe_serialization": False, "max_shard_size": 5000}
    for variant, keywords in saves.items():
        new_model().save_pretrained(tmp_path / "part", variant=variant, **keywords)
    for variant in saves:
        with torch.device("meta"):
            model = new_model()
        where = {"subfolder": "part", "variant": variant}
        safe = saves[variant].get("safe_serialization", True)
        expected = type(model).from_pretrained(tmp_path, use_safetensors=safe, **where)
        blocking.load(tmp_path, into=model, **where)
        torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)
