"""Loads into PyTorch's modules, optimizers and meta tensors, compared with `load_state_dict`."""

import copy
import warnings

import pytest

import gpuio
from gpuio.checkpoints import _slab_plan, _tensor_ref_table
from tests.checkpoints.test_frameworks import DEVICES

torch = pytest.importorskip("torch")
nn = torch.nn
pytestmark = pytest.mark.frameworks
on_each_device = pytest.mark.parametrize("device", DEVICES)


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.notes = {"calls": 0}
        self.register_buffer("scale", torch.rand(()))
        self.register_buffer("cache", torch.ones(2, device="cpu"), persistent=False)

    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, state):
        self.notes = state


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.counting = nn.Embedding(9, 4), nn.BatchNorm1d(4), Counting()
        self.head = nn.Linear(4, 9, bias=False)
        self.head.weight = self.embed.weight
        self.counting.bias.requires_grad_(False)

    def forward(self, tokens):
        return self.head(self.counting(self.norm(self.embed(tokens))))


def train(model, optimizer):
    optimizer.zero_grad()
    model(torch.arange(9, device=model.embed.weight.device)).square().sum().backward()
    optimizer.step()


def trained(device="cpu"):
    model = Network().to(device)
    train(model, optimizer := torch.optim.AdamW(model.parameters(), lr=0.03))
    model.counting.notes = {"calls": 3, "peak": torch.rand(2, device=device)}
    return model, optimizer


def assert_same_state(found, expected):
    found, expected = (dict(each.state_dict()) for each in (found, expected))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.fixture
def ctx():
    with gpuio.Context() as context:
        yield context


@pytest.fixture
def file(tmp_path):
    return tmp_path / "x.safetensors"


@on_each_device
def test_a_module_is_filled_in_place(ctx, file, device):
    saved, model = trained(device)[0], Network().to(device)
    addresses = [each.data_ptr() for each in model.parameters()]
    ctx.save(file, saved.state_dict())
    assert ctx.load(file, into=model) is model
    assert_same_state(model, saved)
    assert addresses == [each.data_ptr() for each in model.parameters()]


def test_a_module_that_was_made_in_inference_mode_is_filled(ctx, file):
    ctx.save(file, (saved := trained()[0]).state_dict())
    with torch.inference_mode():
        (model := Network()).counting.register_load_state_dict_pre_hook(lambda *_: None)
        assert_same_state(ctx.load(file, into=model), saved)


@on_each_device
@pytest.mark.parametrize("on_meta", [False, True])
def test_training_resumes_in_one_call(ctx, file, device, on_meta):
    saved, its_optimizer = trained(device)
    (its_schedule := torch.optim.lr_scheduler.MultiStepLR(its_optimizer, [1, 5])).last_epoch = 4
    objects = {"model": saved, "optimizer": its_optimizer, "schedule": its_schedule}
    rest = {"epoch": 4, "rng": torch.get_rng_state()}
    ctx.save(file, {name: each.state_dict() for name, each in objects.items()} | rest)
    draw = torch.rand(1)

    with torch.device("meta" if on_meta else device):
        optimizer = torch.optim.AdamW((model := Network()).parameters(), lr=1)
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [9])
    state = {"optimizer": optimizer, "model": model, "schedule": schedule}
    ctx.load(
        file, into=(state := state | {"epoch": 0, "rng": torch.get_rng_state()}), device=device
    )
    torch.set_rng_state(state["rng"])
    assert state["epoch"] == 4 and torch.rand(1) == draw
    assert schedule.state_dict() == its_schedule.state_dict()
    torch.testing.assert_close(optimizer.state_dict()["state"], its_optimizer.state_dict()["state"])
    train(model, optimizer), train(saved, its_optimizer)
    assert_same_state(model, saved)


def test_the_state_dict_of_a_new_optimizer_is_filled_though_it_is_empty(ctx, file):
    ctx.save(file, (saved := trained()[1]).state_dict())
    found = ctx.load(
        file, into=torch.optim.AdamW(Network().parameters()).state_dict(), device="cpu"
    )
    torch.testing.assert_close(found["state"], saved.state_dict()["state"], rtol=0, atol=0)
    assert found["param_groups"] == saved.state_dict()["param_groups"]


@on_each_device
@pytest.mark.parametrize("left_out", [None, "head.weight", "embed.weight"])
def test_meta_tensors_get_real_ones_and_stay_tied(ctx, file, device, left_out):
    saved = trained(device)[0]
    (state := saved.state_dict()).pop(left_out, None)
    ctx.save(file, state)
    with torch.device("meta"):
        model, plain = Network(), Network().state_dict()
    model.embed.weight.note = "kept"
    ctx.load(file, into=model, device=device)
    assert_same_state(model, saved)
    assert model.head.weight is model.embed.weight and model.embed.weight.note == "kept"
    assert [each.requires_grad for each in model.parameters()] == [True] * 4 + [False]

    plain["counting._extra_state"] = None
    ctx.load(file, into=plain, device=device)
    torch.testing.assert_close(dict(plain), dict(saved.state_dict()), rtol=0, atol=0)
    assert plain["head.weight"].data_ptr() == plain["embed.weight"].data_ptr()


@on_each_device
def test_meta_tensors_are_checked_cast_and_sliced_as_real_ones(ctx, file, device, monkeypatch):
    monkeypatch.setattr(_slab_plan, "MIN_SHARING_TENSORS", 2)
    saved = {str(n): torch.rand(6, 300).bfloat16() for n in range(5)}
    ctx.save(file, saved)
    into = {name: torch.empty(6, 300, device="meta") for name in saved}
    into |= {"3": torch.zeros(6, 300, device=device), "4": torch.empty(2, 300, device="meta")}
    with pytest.raises(ValueError, match="cast=True"):
        ctx.load(file, into=into, slices={"4": slice(2)}, device=device)
    assert into["0"].is_meta
    ctx.load(file, into=into, slices={"4": slice(2)}, cast=True, device=device)
    expected = {name: each.float().to(device) for name, each in saved.items()}
    torch.testing.assert_close(into, expected | {"4": expected["4"][:2]}, rtol=0, atol=0)


def test_tied_meta_tensors_must_be_equal_in_the_file(ctx, file):
    ctx.save(file, {"a": torch.ones(3), "b": torch.zeros(3)})
    into = {"a": (tied := torch.empty(3, device="meta")), "b": tied.detach()}
    with pytest.raises(ValueError, match="share their memory"):
        ctx.load(file, into=into, device="cpu")
    assert into["a"] is tied


@pytest.mark.parametrize("has_metadata", [False, True])
@pytest.mark.parametrize(
    "change", ["-counting.scale", "-norm.num_batches_tracked", "-counting._extra_state", "+x", "+y"]
)
def test_missing_and_unexpected_keys_are_pytorch_s(ctx, file, change, has_metadata):
    state = trained()[0].state_dict()
    if change.startswith("-"):
        del state[change[1:]]
    else:
        state |= {"counting.cache": torch.ones(2)} if change == "+x" else {"head._extra_state": 1}
    ctx.save(file, state := state if has_metadata else dict(state))
    expected = copy.deepcopy(model := Network())
    missing, unexpected = expected.load_state_dict(state, strict=False)
    if missing or unexpected:
        before = copy.deepcopy(model)
        with pytest.raises(KeyError, match=(missing + unexpected)[0]):
            ctx.load(file, into=model)
        assert_same_state(model, before)
    (loading := ctx.load(file, into=model, strict=False, wait=False)).result()
    assert (loading.missing, loading.unexpected) == (missing, unexpected)
    assert_same_state(model, expected)


@on_each_device
@pytest.mark.parametrize("on_meta", [False, True])
def test_a_module_s_hooks_convert_an_older_file(ctx, file, device, on_meta):
    def swap(module, state, prefix, *_):
        state[f"{prefix}a"], state[f"{prefix}b"] = state[f"{prefix}b"], state[f"{prefix}a"]

    def network(weight_norm):
        pair = nn.ParameterDict({"a": torch.rand(2), "b": torch.rand(2)})
        pair.register_load_state_dict_pre_hook(swap)
        return nn.Sequential(weight_norm(nn.Linear(3, 3)), pair, nn.Linear(2, 2)).to(device)

    with warnings.catch_warnings(action="ignore"):
        old = network(nn.utils.weight_norm).state_dict()
    (expected := network(nn.utils.parametrizations.weight_norm)).load_state_dict(old)
    model = network(nn.utils.parametrizations.weight_norm).to("meta" if on_meta else device)
    ctx.save(file, {"model": old})
    ctx.load(file, into={"model": model}, device=device)
    assert_same_state(model, expected)

    del old["0.bias"]
    ctx.save(file, {"model": old | {"1.c": torch.ones(1)}})
    with pytest.raises(KeyError, match=r"'model\.0\.bias'.*'model\.1\.c'"):
        ctx.load(file, into={"model": model})


def test_a_converting_module_gets_its_version_and_may_lack_a_tied_weight(ctx, file):
    class Head(nn.Linear):
        _version = 5

        def _load_from_state_dict(self, state, prefix, metadata, *rest):
            self.version_seen = metadata.get("version")
            super()._load_from_state_dict(state, prefix, metadata, *rest)

    def network():
        model = nn.Sequential(nn.Embedding(3, 2), Head(2, 3))
        model[1].weight = model[0].weight
        return model

    del (state := (saved := network()).state_dict())["1.weight"]
    ctx.save(file, state)
    with torch.device("meta"):
        on_meta = network()
    for model in (network(), on_meta):
        assert_same_state(ctx.load(file, into=model, device="cpu"), saved)
        assert model[1].version_seen == 5 and model[1].weight is model[0].weight


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("hooked", [[0], [1], [0, 1]])
def test_the_file_may_lack_either_name_of_a_weight_tied_to_a_converting_module(
    ctx, file, hooked, device
):
    def network():
        model = nn.Sequential(nn.Embedding(3, 2), nn.Linear(2, 3))
        model[1].weight = model[0].weight
        for index in hooked:
            model[index].register_load_state_dict_pre_hook(lambda *_: None)
        return model

    saved = network()
    for lacking in (["0.weight"], ["1.weight"], ["0.weight", "1.weight"]):
        ctx.save(
            file, {key: each for key, each in saved.state_dict().items() if key not in lacking}
        )
        with torch.device(device):
            model = network()
        loading = ctx.load(file, into=model, device="cpu", strict=len(lacking) == 1, wait=False)
        assert loading.result()[1].weight is model[0].weight
        if len(lacking) == 1:
            assert_same_state(model, saved)
        else:
            assert sorted(loading.missing) == lacking and model[0].weight.device.type == device


@pytest.mark.parametrize("wrong", ["groups", "no groups", "counter"])
def test_a_wrong_optimizer_or_counter_is_found_before_anything_changes(ctx, file, wrong):
    state = dict(zip(("model", "optimizer"), (e.state_dict() for e in trained()), strict=True))
    if wrong == "groups":
        state["optimizer"]["param_groups"][0]["params"].pop()
    elif wrong == "no groups":
        del state["optimizer"]["param_groups"]
    else:
        state["model"]["norm.num_batches_tracked"] = torch.zeros(3)
    ctx.save(file, state | {"step": 5})
    before = copy.deepcopy(model := Network())
    into = {"step": 0, "model": model, "optimizer": torch.optim.AdamW(model.parameters())}
    with pytest.raises(ValueError, match=r"x\.safetensors: '(optimizer|model\.norm\.num_\w+)': "):
        ctx.load(file, into=into)
    assert_same_state(model, before)
    assert into["step"] == 0


@pytest.mark.parametrize("bias", [{}, {"bias": torch.ones(9)}])
def test_a_converting_module_s_mistake_leaves_the_step_and_the_optimizer(ctx, file, bias):
    (model := nn.Linear(2, 2)).register_load_state_dict_pre_hook(lambda *_: None)
    other, optimizer = (torch.optim.SGD(model.parameters(), lr=lr) for lr in (1, 2))
    weights = {"weight": torch.ones(2, 2)} | bias
    ctx.save(file, {"step": 5, "optimizer": other.state_dict(), "model": weights})
    with pytest.raises(ValueError, match="bias"):
        ctx.load(file, into=(into := {"step": 0, "optimizer": optimizer, "model": model}))
    assert (into["step"], optimizer.param_groups[0]["lr"]) == (0, 2)


def test_a_module_s_own_load_state_dict_need_not_take_strict(ctx, file):
    class Doubling(nn.Linear):
        def load_state_dict(self, state):
            super().load_state_dict({key: 2 * each for key, each in state.items()})

    ctx.save(file, {"weight": torch.ones(1, 1), "bias": torch.ones(1)})
    assert ctx.load(file, into=Doubling(1, 1)).weight.item() == 2


def test_a_model_alone_is_loaded_from_a_training_state_by_its_name(ctx, file):
    saved, optimizer = trained()
    ctx.save(file, {"model": saved.state_dict(), "optimizer": optimizer.state_dict()})
    assert_same_state(ctx.load(file, into={"model": Network()}, names=["model"])["model"], saved)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_lazy_module_takes_its_shapes_from_the_file(ctx, file, device):
    ctx.save(file, (saved := nn.Sequential(nn.Linear(5, 2), nn.BatchNorm1d(2))).state_dict())
    model = nn.Sequential(nn.LazyLinear(2, device=device), nn.LazyBatchNorm1d(device=device))
    assert_same_state(ctx.load(file, into=model, device="cpu"), saved)


@pytest.mark.filterwarnings("ignore:Sparse")
def test_sparse_buffers_are_filled(ctx, file):
    def network(dense):
        (model := nn.Module()).register_buffer("coo", dense.to_sparse())
        model.register_buffer("csr", dense.to_sparse_csr())
        return model

    ctx.save(file, (saved := network(torch.eye(3))).state_dict())
    assert_same_state(ctx.load(file, into=network(torch.ones(3, 3))), saved)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_module_of_many_tensors_is_looked_at_in_steps(ctx, file, device):
    def network():
        return nn.Sequential(*(nn.Linear(2, 3) for _ in range(150)), nn.BatchNorm1d(2), Counting())

    ctx.save(file, (saved := network()).state_dict())
    with torch.device(device):
        model = network()
    assert_same_state(ctx.load(file, into=model, device="cpu"), saved)


def test_meta_tensors_are_not_asked_for_their_addresses_again_and_again(ctx, file, monkeypatch):
    def look(tensors, *rest, array_table=_tensor_ref_table.array_table):
        asked.append(any(each.is_meta for each in tensors))
        return array_table(tensors, *rest)

    asked = []
    monkeypatch.setattr(_tensor_ref_table, "array_table", look)
    ctx.save(file, saved := {str(n): torch.rand(2) for n in range(200)})
    into = {name: torch.empty(2, device="meta" if int(name) > 70 else "cpu") for name in saved}
    torch.testing.assert_close(ctx.load(file, into=into, device="cpu"), saved, rtol=0, atol=0)
    assert sum(asked) == 1


def test_the_meta_device_gives_tensors_and_reads_none(ctx, file):
    ctx.save(file, {"w": torch.ones(1 << 18, dtype=torch.bfloat16), "epoch": 2})
    before = ctx.stats()["bytes"]
    found = ctx.load(file, device=torch.device("meta"))
    assert (found["w"].is_meta, found["w"].shape, found["epoch"]) == (True, (1 << 18,), 2)
    assert found["w"].dtype == torch.bfloat16 and ctx.stats()["bytes"] - before < 1 << 16
