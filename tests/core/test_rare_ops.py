"""Ops and arguments that few programs use, against plain PyTorch."""

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional

from tests.core.support import assert_same, paged

SHAPE = (192, 128)


def random(new, *shape, dtype=torch.float32):
    return new(torch.randn(*(shape or SHAPE), dtype=dtype))


def ids(*numbers, like):
    return torch.tensor(numbers).to(like.device)


def plain_set_to_paged(new):
    weight = random(new)
    other = torch.empty(0, device=weight.device).set_(weight[2:])
    other.mul_(2)
    weight.add_(1)
    return weight, other


def set_to_a_part(new):
    weight, source = random(new), random(new)
    weight.set_(source[1:], 5, (4, 3), (7, 2))
    weight.mul_(2)
    return weight, source


def plain_set_to_a_part(new):
    source = random(new)
    other = torch.empty(0, device=source.device).set_(source[1:], 5, (4, 3))
    other.mul_(2)
    return other, source


def set_to_a_function(new):
    weight, source = random(new), random(new)
    weight.set_(doubled := source * 2)
    source.zero_()
    weight[3].add_(1)
    return weight, doubled


def is_set_to(new):
    w = random(new)
    others = w, w.detach(), w[1:], w.t(), w.clone(), torch.ones(SHAPE, device=w.device)
    return [[w.is_set_to(other), other.is_set_to(w)] for other in others]


def is_set_to_what_shares_it(new):
    w = random(new)
    other = torch.empty(0, device=w.device).set_(w)
    return w.is_set_to(other), other.is_set_to(w)


def resized_as(new):
    w = random(new)
    other = torch.arange(4.0).to(w.device).resize_as_(w)
    return other.shape, other.flatten()[:4], w.resize_as_(w[:5].t())


def into_an_empty_view(new):
    w, out = random(new), random(new)
    return torch.sum(w, 0, out=out[3, :0]), torch.add(w[:2], 1, out=out[5, :0]), out


def into_lists(new):
    w, outs = random(new), [random(new, 96, 128) for _ in range(2)]
    return torch.split_with_sizes_copy(w, [96, 96], out=outs) is None, outs


def overlapping(new):
    w = random(new)
    w[:96].add_(w[96:])
    w[0].copy_(w[1])
    return w


def shifted_onto_itself(new):
    w = random(new)
    w[:, :64].add_(w[:, 64:])
    doubled = w * 2
    return w, doubled.mul_(doubled), torch.add(w[0], 1, out=w[1])


def many_views(new):
    w = random(new, 16, 16)
    return [w.as_strided((n, 16), (16, 1)).cumsum(0) for n in (*range(1, 17), 1)]


def conjugates(new):
    w = random(new, dtype=torch.complex64)
    rows = ids(3, 1, like=w)
    results = [w.conj()[rows], w.conj().imag[rows], w.conj() * 2, w.conj().sum(), w.mH @ w, w.conj().clone()]
    w.conj().mul_(1j)
    w.conj().imag.add_(1)
    return results, w


def lookups(new):
    w, _ = random(new), random(new)  # the cache cannot keep both
    rows = ids(5, -1, 5, like=w)
    return [
        w[new(torch.tensor([5, -1, 5]))],
        functional.embedding(new(torch.tensor([[7, 0]])), w),
        w[torch.arange(150).flip(0).to(w.device)],
        w.t()[rows],
        w[:, rows],
        w[rows, rows],
        w.flatten()[rows],
        w.index_select(1, rows.abs()),
    ]


def rows_of_zeros(new):
    w = random(new).zero_()
    w[100] = 1
    return w[ids(0, 100, 191, like=w)]


def each(new):
    tensors = [random(new), torch.randn(5).to(random(new).device), random(new, 7)]
    powsum = getattr(torch, "_foreach_powsum", torch._foreach_norm)  # older versions of torch lack it
    return torch._foreach_max(tensors), powsum(tensors, 3)


def made_in_its_image(new):
    w = random(new)
    return [
        torch.zeros_like(w[:0]),
        torch.full_like(w, 3, device="meta").shape,
        torch.zeros_like(w, layout=torch.sparse_coo).to_dense() if w.is_cpu else 0,
        torch.randint_like(w, new(torch.tensor(9))) if w.is_cpu else 0,
    ]


def views_of_plain(new):
    w = random(new)
    other = torch.randn(SHAPE).to(w.device)
    with torch.inference_mode():  # these then arrive whole
        return other.flatten().view_as(w), other[0].expand_as(w), other.t().reshape_as(w)


def as_a_tangent(new):
    w = random(new)
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(forward_ad.make_dual(torch.ones(SHAPE).to(w.device), w).sin()))


def storage_of_assigned_data(new):
    w = random(new).cpu()
    w.data = values = torch.randn(SHAPE)
    w.numpy()[0] = 2
    return w, values


USES = [
    as_a_tangent,
    storage_of_assigned_data,
    plain_set_to_paged,
    set_to_a_part,
    plain_set_to_a_part,
    set_to_a_function,
    is_set_to,
    is_set_to_what_shares_it,
    resized_as,
    into_an_empty_view,
    into_lists,
    overlapping,
    shifted_onto_itself,
    many_views,
    conjugates,
    lookups,
    rows_of_zeros,
    each,
    made_in_its_image,
    views_of_plain,
]


@pytest.mark.filterwarnings("ignore:`torch.jit.script`")  # in torch's forward-mode rules
@pytest.mark.parametrize(("use", "budget"), [*((use, "64KiB") for use in USES), (lookups, "128KiB")])
def test_it_gives_plain_pytorchs_result(any_engine, use, budget):
    engine, results = any_engine(budget), []
    for new in (lambda tensor: paged(engine, tensor), lambda tensor: tensor.to(engine.device)):
        torch.manual_seed(0)
        results.append(use(new))
    assert_same(*results, 1e-4 if use is conjugates else 0)


def test_mistakes_raise(any_engine):
    w = paged(any_engine("64KiB"), torch.randn(SHAPE))
    for row in (192, -193):
        with pytest.raises(IndexError, match="out of range"):
            w[ids(row, like=w)]
    with pytest.raises(RuntimeError, match="Could not set"):
        w.set_(w.double())
    with pytest.raises(RuntimeError, match="must be contiguous"):
        w.set_(w.t(), 0, (2,))
    with pytest.raises(RuntimeError, match="same number of tensors"):
        torch._foreach_add_([w, w], [w])


@pytest.mark.parametrize("budget", ["64KiB", "1MiB"])
def test_all_ops_see_memory_that_the_program_shares(any_engine, budget):
    engine, expected = any_engine(budget), torch.randn(SHAPE)
    weight = paged(engine, expected)
    storage = weight.untyped_storage()
    shared = torch.empty(0, device=storage.device).set_(storage).view(SHAPE)
    weight[1:].mul_(2), expected[1:].mul_(2)
    shared[5] = expected[5] = 7
    assert_same([shared, weight, weight[ids(5, 9, like=weight)]], [expected, expected, expected[[5, 9]]])
    weight.zero_()
    assert not shared.any() and not weight.any()
    del shared, storage
    assert not weight.any()


def test_clipping_scales_a_gradient_in_the_programs_own_buffer(any_engine):
    engine = any_engine()
    layer = engine.offload(nn.Linear(*SHAPE, bias=False))
    buffer = torch.randn(layer.weight.shape).to(engine.device)
    twin = nn.Parameter(torch.empty_like(buffer))
    layer.weight.grad, twin.grad = buffer, buffer.clone()
    assert_same(*(nn.utils.clip_grad_norm_(weight, 0.5) for weight in (layer.weight, twin)))
    assert_same(buffer, twin.grad)
