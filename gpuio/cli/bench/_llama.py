"""The model of most rows, which has the shapes of Llama."""

from gpuio.cli.bench._fixture import BenchFixture, GiB, KiB
from gpuio.cli.bench._model_file import ModelFile

# These give 3.6 GB of bfloat16. With a file under 4 GiB, the model is made narrower.
LAYERS, HIDDEN, VOCABULARY = 25, 2048, 128_256


def llama(fixture: BenchFixture) -> ModelFile:
    hidden = HIDDEN
    while hidden**2 > HIDDEN**2 * fixture.size // (4 * GiB):
        hidden //= 2
    layer = {
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
        **{f"self_attn.{kind}_proj": (hidden, hidden) for kind in "qo"},
        **{f"self_attn.{kind}_proj": (hidden // 4, hidden) for kind in "kv"},
        **{f"mlp.{kind}_proj": (4 * hidden, hidden) for kind in ("gate", "up")},
        "mlp.down_proj": (hidden, 4 * hidden),
    }
    shapes = {"embed_tokens": (VOCABULARY * hidden // HIDDEN, hidden), "norm": (hidden,)}
    shapes |= {f"layers.{n}.{name}": shape for n in range(LAYERS) for name, shape in layer.items()}
    tensors = {f"model.{name}.weight": ("bfloat16", shapes[name]) for name in sorted(shapes)}
    return ModelFile(fixture, "llama", tensors, data_alignment=4 * KiB)
