"""The paths that transformers takes for FP8 and MXFP4 on a GPU, on sim, with stand-ins for the Triton kernels."""

from types import SimpleNamespace as Fields

import pytest
import torch
from transformers.integrations import finegrained_fp8, hub_kernels, mxfp4
from transformers.quantizers import quantizer_finegrained_fp8, quantizer_mxfp4

from tests.core.support import assert_same, is_paged
from tests.formats.checkpoints import TOKENS, load_plain, passes


def by_address(tensor):
    assert tensor.data_ptr()
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


@pytest.fixture
def engine(cpu_engine, monkeypatch):
    for quantizer in quantizer_finegrained_fp8.FineGrainedFP8HfQuantizer, quantizer_mxfp4.Mxfp4HfQuantizer:
        monkeypatch.setattr(quantizer, "validate_environment", lambda *_, **__: None)
    return cpu_engine(accelerator="sim", device_memory="256KiB", min_paged_bytes=4096)


def test_fp8_stays_packed_and_in_its_file(engine, saved, monkeypatch):
    def product(inputs, weight, scales, block, dtype, activation_scale):
        return inputs @ finegrained_fp8._dequantize_fp8_weight(by_address(weight), scales, block, dtype).T

    monkeypatch.setattr(finegrained_fp8, "_FINEGRAINED_FP8", Fields(matmul=product))
    model = engine.from_pretrained(saved("fp8"))
    assert_same(passes(model), passes(load_plain(saved("fp8"), engine.device)))
    weight = model.model.layers[0].mlp.up_proj.weight
    assert is_paged(weight) and weight.itemsize == 1 and engine.stats().bytes_written == 0


@pytest.mark.parametrize("swizzles", [False, True])
def test_mxfp4_is_written_only_if_it_is_rearranged(engine, saved, monkeypatch, swizzles):
    def convert_layout(tensor, layout):
        data = tensor.storage.data
        if layout == "swizzled":
            data = (data.int() << 4 | data.int() >> 4).to(torch.uint8)
        return Fields(storage=Fields(data=data))

    def forward(mlp, states):
        return states + by_address(mlp.experts.down_proj.storage.data).float().mean().item(), None

    layouts = Fields(
        StridedLayout="strided",
        make_default_matmul_mxfp4_w_layout=lambda **_: ("swizzled" if swizzles else "strided", {}),
    )
    kernels = Fields(
        tensor=Fields(
            FP4=None,
            convert_layout=convert_layout,
            wrap_torch_tensor=lambda data, **_: Fields(storage=Fields(data=data)),
        ),
        tensor_details=Fields(layout=layouts),
        matmul_ogs=Fields(PrecisionConfig=Fields, FlexCtx=Fields, InFlexData=Fields),
    )
    monkeypatch.setattr(hub_kernels, "get_kernel", lambda *_, **__: kernels)
    monkeypatch.setattr(mxfp4, "triton_kernels_hub", None, raising=False)
    monkeypatch.setattr(mxfp4.Mxfp4GptOssMLP, "forward", forward)
    model, tokens = engine.from_pretrained(saved("mxfp4")), TOKENS.to(engine.device)
    assert engine.stats().bytes_downloaded < (engine.stats().paged_bytes if swizzles else 32 << 10)  # biases
    assert is_paged(model.model.layers[0].mlp.experts.gate_up_proj.storage.data)
    assert_same(model(tokens).logits, load_plain(saved("mxfp4"), engine.device)(tokens).logits)
