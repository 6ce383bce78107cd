"""A paged parameter is used like any other."""

import copy
import io
import pickle
import subprocess
import sys
import threading

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import offload_core
from tests.core.support import (
    Tied,
    assert_same,
    assert_trains_alike,
    is_paged,
    mlp,
    paged,
    plain,
    random_input,
    regression_loss,
    train,
    twins,
)


def test_offload_keeps_identity_attributes_hooks_and_gradients(any_engine):
    model = mlp(2)
    weight = model[0][0].weight
    weight.no_decay = True
    weight.grad = torch.ones_like(weight)
    calls = []
    weight.register_hook(lambda gradient: calls.append("before"))
    weight.register_post_accumulate_grad_hook(lambda parameter: calls.append(parameter is weight))

    assert any_engine().offload(model) is model
    assert model[0][0].weight is weight and is_paged(weight) and isinstance(weight, nn.Parameter)
    assert weight.no_decay and weight.requires_grad and weight.shape == (128, 128)
    assert_same(weight.grad, torch.ones(128, 128))
    regression_loss(model, 0).backward()
    assert calls == ["before", True] and is_paged(weight.grad)


def test_small_parameters_and_buffers_stay_plain_on_the_device(any_engine):
    engine = any_engine(min_paged_bytes="4KiB")
    model = engine.offload(nn.Sequential(nn.Linear(128, 128), nn.BatchNorm1d(128)))
    assert [name for name, tensor in model.state_dict().items() if is_paged(tensor)] == ["0.weight"]
    assert {tensor.device for tensor in model.state_dict().values()} == {engine.device}


def test_a_parameter_subclass_keeps_its_class(cpu_engine):
    class Tagged(nn.Parameter):
        def doubled(self):
            return self * 2

    holder = cpu_engine().offload(nn.ParameterList([Tagged(torch.ones(64, 64))]))
    assert is_paged(holder[0]) and isinstance(holder[0], Tagged)
    assert_same(holder[0].doubled(), torch.full((64, 64), 2.0))


def test_a_graph_from_before_offload_is_refused(cpu_engine):
    model = mlp(1)
    loss = regression_loss(model, 0)
    cpu_engine().offload(model)
    with pytest.raises(offload_core.OffloadError, match="Run the forward pass again"):
        loss.backward()


class ReadsChild(nn.Module):
    def __init__(self):
        super().__init__()
        self.child = nn.Linear(128, 128)

    def forward(self, x):
        return x @ self.child.weight[:, 10:50] + self.child.bias[10:50]


class Attends(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(128, 4)

    def forward(self, x):
        return self.attention(x, x.flip(0), x.flip(0))[0]


class Recurs(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(128, 32, num_layers=2)

    def forward(self, x):
        return self.lstm(x)[0]


def convolves():
    layers = [nn.Unflatten(1, (8, 4, 4)), nn.Conv2d(8, 64, 3), nn.BatchNorm2d(64), nn.Conv2d(64, 64, 1)]
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)


def parametrized():
    first, second = nn.Linear(128, 96), nn.Linear(96, 64)
    return nn.Sequential(
        nn.utils.parametrizations.weight_norm(first), nn.utils.parametrizations.spectral_norm(second)
    )


@pytest.mark.accelerators_take_turns
@pytest.mark.parametrize("build", [ReadsChild, Attends, Recurs, convolves, parametrized])
def test_modules_that_reach_for_weights(any_engine, build):
    assert_trains_alike(any_engine("512KiB"), build())


def test_parametrization_and_pruning_added_after_offload(cpu_engine):
    import torch.nn.utils.prune

    results = []
    for model in twins(cpu_engine(), mlp(2)):
        nn.utils.parametrizations.weight_norm(model[0][0])
        nn.utils.prune.l1_unstructured(model[1][0], "weight", amount=0.5)
        results.append(train(model, torch.optim.SGD(model.parameters(), lr=0.1)))
    assert_same(*results)


EDITS = {
    "row": lambda p: p[3].fill_(7),
    "setitem": lambda p: p.__setitem__((slice(2, 90), slice(None, None, 3)), 1.5),
    "mask": lambda p: p.__setitem__(p > 0, 0),
    "data": lambda p: p.data.mul_(2).add_(1),
    "transposed": lambda p: p.t().copy_(torch.randn(128, 128)),
    "own transpose": lambda p: p.copy_(p.t().clone()),
    "diagonal": lambda p: p.fill_diagonal_(3),
    "bits": lambda p: p.view(torch.int32).bitwise_and_(-256),
    "out": lambda p: torch.mm(p.clone(), p.t().clone(), out=p.data),
    "elementwise out": lambda p: torch.tanh(p, out=p.data),
    "assign plain": lambda p: setattr(p, "data", torch.randn(64, 200).to(p.device)),
    "assign own slice": lambda p: setattr(p, "data", p.data[:40]),
    "assign empty": lambda p: setattr(p, "data", torch.empty(0, device=p.device)),
    "set_": lambda p: p.set_(torch.randn(32, 200).to(p.device)),
    "t_": lambda p: p.t_(),
    "unsqueeze_": lambda p: p.unsqueeze_(0),
    "kaiming": nn.init.kaiming_uniform_,
    "normal": nn.init.normal_,
    "truncated": nn.init.trunc_normal_,
    "orthogonal": nn.init.orthogonal_,
    "eye": nn.init.eye_,
    "zeros": nn.init.zeros_,
}


@pytest.mark.parametrize("edit", EDITS)
def test_edits_survive_eviction(any_engine, edit):
    engine = any_engine()
    weights = [model.weight for model in twins(engine, nn.Linear(128, 128))]
    for weight in weights:
        torch.manual_seed(2)
        with torch.no_grad():
            EDITS[edit](weight)
    engine.release()
    assert is_paged(weights[1]) and weights[0].stride() == weights[1].stride()
    assert_same(weights[1], weights[0])


def test_an_edit_between_forward_and_backward_is_caught(cpu_engine):
    for edit in (lambda p: p.add_(1), lambda p: p[0].zero_(), lambda p: torch._foreach_mul_([p], 2)):
        model = cpu_engine().offload(mlp(2))
        loss = regression_loss(model, 0)
        with torch.no_grad():
            edit(model[1][0].weight)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_a_tensor_assigned_to_data_stays_shared_until_it_is_dropped(any_engine):
    engine = any_engine()
    model = engine.offload(mlp(2))
    flat = torch.zeros(sum(p.numel() for p in model.parameters()), device=engine.device)
    nn.utils.vector_to_parameters(flat, model.parameters())
    flat += 1
    with torch.no_grad():
        model[0][0].weight.mul_(3)
    assert flat[0].item() == 3 and model[1][0].weight.sum().item() == 128 * 128

    del flat
    written = engine.stats().bytes_written
    engine.release()
    assert engine.stats().bytes_written - written >= 2 * 128 * 128 * 4
    assert_same(model[0][0].weight, torch.full((128, 128), 3.0))


def test_a_plain_tensor_can_take_paged_data(any_engine):
    engine = any_engine()
    source = paged(engine, torch.arange(4096.0))
    target = nn.Parameter(torch.zeros(3, device=engine.device))
    target.data = source[100:200]
    source.add_(1)
    engine.release()
    assert_same(target, torch.arange(101.0, 201.0))


def test_numpy_shares_memory_both_ways(cpu_engine):
    engine = cpu_engine()
    tensor = paged(engine, torch.zeros(300, 300))
    array = tensor[10:].numpy()
    array[0] = 5
    tensor.add_(1)
    assert array[0, 0] == 6 and np.asarray(tensor)[0, 0] == 1
    array[1] = 8
    del array
    engine.release()
    assert tensor[9:13, 0].tolist() == [1, 6, 8, 1]


def test_an_array_is_still_shared_after_an_op_beyond_the_budget_has_written_it(cpu_engine, caplog):
    engine = cpu_engine("256KiB")
    source, result = paged(engine, torch.ones(300, 300)), paged(engine, torch.zeros(300, 300))
    array = result.numpy()
    result.index_add_(0, torch.arange(300), source)
    assert "temporary memory" in caplog.text and (array == 1).all()
    array[:] = 7
    del array
    engine.release()
    assert_same(result, torch.full((300, 300), 7.0))


def test_an_array_never_turns_into_another_tensor(cpu_engine):
    engine = cpu_engine()
    array = paged(engine, torch.ones(300, 300)).numpy()
    for _ in range(3):
        paged(engine, torch.zeros(300, 300)).data_ptr()
    engine.close()
    assert (array == 1).all()


def test_numpy_refuses_what_torch_refuses(cpu_engine):
    with pytest.raises(RuntimeError, match="requires grad"):
        cpu_engine().offload(nn.Linear(64, 64)).weight.numpy()


def test_addresses_tell_tensors_apart_and_stay_put(cpu_engine):
    engine = cpu_engine()
    first, second = paged(engine, torch.ones(64, 64)), paged(engine, torch.ones(64, 64))
    address = first.data_ptr()
    first.add_(1)
    engine.release()
    assert 0 != address == first.data_ptr() != second.data_ptr()
    assert first[1].data_ptr() == address + 64 * 4
    assert_same(torch.from_dlpack(first), torch.full((64, 64), 2.0))


def test_printing(any_engine):
    reference, model = twins(any_engine(), nn.Linear(128, 128))
    assert repr(model.weight) == repr(reference.weight) and str(model) == str(reference)
    assert f"{model.weight[0, 0]:.3f}" == f"{reference.weight[0, 0]:.3f}"
    assert "grad_fn=<TBackward0>" in repr(model.weight.t())


def test_deepcopy_is_paged_independent_and_trainable(any_engine):
    reference, model = twins(any_engine(), mlp())
    twin = copy.deepcopy(model)
    before = plain(model.state_dict())
    assert_same(
        train(twin, torch.optim.AdamW(twin.parameters())),
        train(reference, torch.optim.AdamW(reference.parameters())),
    )
    assert all(is_paged(p) and is_paged(p.grad) for p in twin.parameters())
    assert_same(model.state_dict(), before)


@pytest.mark.accelerators_take_turns
@pytest.mark.usefixtures("uncollected_processes")
def test_saved_files_load_without_this_library(any_engine, tmp_path):
    model = any_engine().offload(mlp())
    torch.save(model, tmp_path / "whole.pt")
    torch.save(model.state_dict(), tmp_path / "state.pt")
    safetensors.torch.save_file(model.state_dict(), tmp_path / "state.safetensors")
    expected = plain(model.state_dict())
    assert_same(torch.load(tmp_path / "state.pt", weights_only=True), expected)
    assert_same(safetensors.torch.load_file(tmp_path / "state.safetensors"), expected)
    assert_same(pickle.loads(pickle.dumps(model)).state_dict(), expected)
    script = (
        "import sys, torch; sys.modules['offload_core'] = None;"
        "print(torch.load(sys.argv[1], weights_only=False)(torch.ones(128)).sum().item())"
    )
    printed = subprocess.check_output([sys.executable, "-c", script, tmp_path / "whole.pt"])
    assert float(printed) == pytest.approx(
        model(torch.ones(128).to(model[0][0].weight.device)).sum().item(), 1e-4
    )


@pytest.mark.parametrize("assign", [False, True])
def test_load_state_dict_in_both_directions(any_engine, assign):
    engine = any_engine()
    source, model, other = mlp().to(engine.device), engine.offload(mlp()), mlp().to(engine.device)
    model.load_state_dict(source.state_dict(), assign=assign)
    engine.release()
    other.load_state_dict(model.state_dict(), assign=assign)
    assert_same(other.state_dict(), source.state_dict())
    regression_loss(other, 0).backward()
    assert is_paged(other[0][0].weight.grad) == is_paged(other[0][0].weight)


def test_saving_one_view_twice_keeps_them_shared(cpu_engine):
    tensor, file = paged(cpu_engine(), torch.zeros(64, 64)), io.BytesIO()
    torch.save([tensor, tensor[1]], file)
    whole, row = torch.load(io.BytesIO(file.getvalue()))
    row.fill_(1)
    assert whole.sum() == 64


@pytest.mark.accelerators_take_turns
def test_to(any_engine):
    engine = any_engine()
    results = []
    for model in twins(engine, mlp()):
        torch.manual_seed(2)
        weight = model[0][0].weight
        regression_loss(model, 0).backward()
        model.to(engine.device).to(engine.device).to(torch.bfloat16).float()
        assert model[0][0].weight is weight
        results.append([plain(weight.grad), train(model, torch.optim.AdamW(model.parameters()))])
    assert is_paged(weight) and is_paged(weight.grad)
    assert_same(*results)


def test_freezing_and_thawing(cpu_engine):
    model = cpu_engine().offload(mlp(1).requires_grad_(False))
    model[0][0].weight.requires_grad = True
    regression_loss(model, 0).backward()
    assert is_paged(model[0][0].weight.grad) and model[0][0].bias.grad is None


def test_inference_mode(any_engine):
    engine = any_engine()
    reference, model = twins(engine, nn.Sequential(mlp(), Attends()).eval())
    x = random_input(model, 2, 8, 128)
    with torch.inference_mode():
        assert_same(model(x), reference(x), 1e-6)
        view = model[0][0][0].weight.reshape(-1).to(torch.float32).contiguous()
    engine.release()
    assert_same(view, reference[0][0][0].weight.flatten())
    model(x).sum().backward()


def test_threads_share_a_model(cpu_engine):
    reference, model = twins(cpu_engine(), mlp(8))
    inputs, results = torch.randn(4, 20, 8, 128), {}

    def gradients(network, batches):
        return [plain(torch.autograd.grad(network(x).sum(), network[0][0].weight)) for x in batches]

    threads = [
        threading.Thread(target=lambda index=index: results.update({index: gradients(model, inputs[index])}))
        for index in range(4)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_same(results, {index: gradients(reference, inputs[index]) for index in range(4)})


def test_training_with_forked_workers(cpu_engine):
    data = torch.randn(32, 128)

    def loss_of(model, step):
        loader = torch.utils.data.DataLoader(
            data, batch_size=8, num_workers=2, multiprocessing_context="fork"
        )
        return sum(model(batch).square().mean() for batch in loader)

    assert_trains_alike(cpu_engine(), mlp(), loss_of)


def test_a_worker_that_touches_a_paged_tensor_is_told_why_not(cpu_engine):
    tensor = paged(cpu_engine(), torch.ones(64, 64))
    with pytest.raises(RuntimeError, match="forked process"):
        next(iter(torch.utils.data.DataLoader(tensor, num_workers=1, multiprocessing_context="fork")))
    assert tensor.sum() == 64 * 64


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compile(cpu_engine, backend):
    torch.compiler.reset()
    reference, model = twins(cpu_engine(min_paged_bytes="4KiB"), mlp(2))
    compiled = torch.compile(model, backend=backend)
    actual = train(
        model, torch.optim.AdamW(model.parameters()), lambda _, step: regression_loss(compiled, step)
    )
    assert_same(actual, train(reference, torch.optim.AdamW(reference.parameters())), 1e-5)


def test_what_cannot_work_says_why(cpu_engine):
    engine = cpu_engine()
    tensor = paged(engine, torch.ones(64, 64))
    with pytest.raises(offload_core.UnsupportedError, match="another process"):
        tensor.share_memory_()
    with pytest.raises(offload_core.UnsupportedError, match="cannot grow"):
        tensor.resize_(100, 100)
    with pytest.raises(offload_core.ConfigError, match=r"engine\.init"):
        engine.offload(nn.Linear(4, 4, device="meta"))
    with pytest.raises(offload_core.ConfigError, match="another engine"):
        cpu_engine().offload(engine.offload(mlp()))
    assert_same(tensor, torch.ones(64, 64))


class FillsChild(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp(6)
        self.body[0][0].weight.data.fill_(0.01)
        values = torch.empty(128, 128)
        self.table = nn.Parameter(values)
        values.normal_()
        self.large = nn.Embedding(1001, 131)
        nn.init.uniform_(self.large.weight[:900])


def test_init_gives_the_values_of_plain_construction(any_engine):
    reference = FillsChild()
    engine = any_engine()
    torch.manual_seed(0)
    with engine.init():
        model = FillsChild()
        assert all(is_paged(parameter) for parameter in model.parameters())
    assert engine.stats().bytes_written > 0 and not is_paged(nn.Linear(128, 128).weight)
    assert {parameter.device for parameter in model.parameters()} == {engine.device}
    assert_same(model.state_dict(), reference.state_dict())


def test_ties_are_stored_once_and_their_gradients_summed(any_engine):
    engine = any_engine()
    engine.offload(model := Tied())
    assert engine.stats().paged_bytes == 3 * 128 * 128 * 4 and model.head.weight is model.embedding.weight
    assert_trains_alike(engine, Tied())


def test_distinct_parameters_that_share_bytes_go_on_sharing(cpu_engine):
    shared = torch.zeros(128, 128)
    holder = cpu_engine().offload(nn.ParameterList([shared, shared[64:].t()]))
    holder[1].data.fill_(1)
    assert is_paged(holder[0]) and holder[0].sum() == 64 * 128


def test_lazy_modules_are_paged_once_they_have_weights(cpu_engine):
    engine = cpu_engine()
    model = engine.offload(nn.Sequential(nn.LazyLinear(128), nn.Linear(128, 128)))
    model(torch.ones(64))
    assert all(is_paged(parameter) for parameter in engine.offload(model).parameters())


def test_python_numbers_in_and_out(cpu_engine):
    tensor = paged(cpu_engine(), torch.arange(4.0)).apply_(lambda number: 2 * number)
    assert torch.tensor([tensor[1], tensor[3]]).tolist() == [2, 6]


@pytest.mark.filterwarnings("ignore")
def test_what_would_keep_an_address_gets_a_copy_or_an_error(cpu_engine):
    engine = cpu_engine()
    reference, model = twins(engine, mlp(2))
    packed = [torch.ao.quantization.quantize_dynamic(network) for network in (model, reference)]
    engine.release()
    assert_same(*(network(torch.ones(2, 128)) for network in packed))
    if hasattr(torch.jit, "trace"):  # torch 2.16 has none
        with pytest.raises(offload_core.UnsupportedError, match="Trace a plain copy"):
            torch.jit.trace(model, torch.ones(128))
