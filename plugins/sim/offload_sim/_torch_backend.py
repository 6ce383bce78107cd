"""Registers "sim" as torch's spare device type. All of this plugin's use of private torch names is here."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils import backend_registration

from offload_sim import _device_module, _native

DEVICE_TYPE = "sim"
_BEFORE_TORCHS_LOADERS = 9

# The common part of the CPU's autocast policy, so that the two devices can be compared.
_LOWER_PRECISION_OPS = (
    *("addbmm", "addmm", "baddbmm", "bmm", "linalg_vecdot", "linear", "matmul", "mm", "prelu"),
    *("conv1d", "conv2d", "conv3d", "conv1d.padding", "conv2d.padding", "conv3d.padding"),
    *("conv_transpose1d", "conv_transpose2d.input", "conv_transpose3d.input"),
    "scaled_dot_product_attention",
)
_FP32_OPS = (
    *("binary_cross_entropy", "binary_cross_entropy_with_logits", "cross_entropy_loss", "huber_loss"),
    *("kl_div", "l1_loss", "mse_loss", "nll_loss", "nll_loss2d", "smooth_l1_loss", "polar", "prod"),
)


def conflict() -> str | None:
    holder = torch._C._get_privateuse1_backend_name()
    if holder in ("privateuseone", DEVICE_TYPE):
        return None
    return f"torch has one spare device type, and {holder!r} has taken it"


@functools.cache
def register() -> torch.library.Library:
    """Runs once. The cache also keeps the library, whose kernels would go with it."""
    backend_registration.rename_privateuse1_backend(DEVICE_TYPE)
    torch._register_device_module(DEVICE_TYPE, _device_module)
    backend_registration.generate_methods_for_privateuse1_backend()
    # torch's own loader refuses a device that does not call itself available.
    torch.serialization.register_package(_BEFORE_TORCHS_LOADERS, lambda storage: None, _restore_storage)

    # Where callers expect more of a GPU than the CPU's kernels give. The rest is filled in natively.
    library = torch.library.Library("aten", "IMPL")
    library.impl("histc", _histc, "PrivateUse1")
    for key in ("AutogradPrivateUse1", "PrivateUse1"):
        library.impl("_has_compatible_shallow_copy_type", _can_swap_data, key)
        # Off the CPU, recurrent layers call fused cells.
        library.impl("_thnn_fused_lstm_cell", _lstm_cell, key)
        library.impl("_thnn_fused_gru_cell", _gru_cell, key)
        if not torch._C._dispatch_has_computed_kernel_for_dispatch_key("aten::_grouped_mm", "CPU"):
            library.impl("_grouped_mm", _grouped_mm, key)
    _native.register_backend(_LOWER_PRECISION_OPS, _FP32_OPS)
    return library


@functools.cache
def register_process_group(create: Callable[..., object]) -> None:
    dist.Backend.register_backend(DEVICE_TYPE, create, extended_api=True, devices=[DEVICE_TYPE])
    # As for cuda. A new group inherits the default group's `device_id`, and fails without a backend for that.
    dist.Backend.backend_capability["gloo"].append(DEVICE_TYPE)
    group_class: Any = dist.ProcessGroup
    register_backend = group_class._register_backend
    sequence_number = group_class._get_sequence_number_for_group

    # torch does these two things for NCCL by name, and for no plugin.
    def register_as_default(group: Any, device: torch.device, backend_type: Any, *backend: Any) -> None:
        register_backend(group, device, backend_type, *backend)
        if device.type == DEVICE_TYPE or group.name() == "undefined":
            group._set_default_backend(backend_type)

    def sequence_number_of_any(group: Any) -> Any:
        device = torch.device(DEVICE_TYPE)
        if device in group._device_types:
            return group._get_backend(device)._get_sequence_number_for_group()
        return sequence_number(group)

    group_class._register_backend = register_as_default
    group_class._get_sequence_number_for_group = sequence_number_of_any


def fuse_attention() -> torch.library.Library:
    """Make attention one kernel, as on a GPU, for as long as the result is kept."""
    library = torch.library.Library("aten", "IMPL")
    for key in ("AutogradPrivateUse1", "PrivateUse1"):
        library.impl("scaled_dot_product_attention", _flash_attention, key)
    return library


def _flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill_(~attn_mask, -torch.inf)
    return torch._scaled_dot_product_flash_attention_for_cpu(
        query, key, value, dropout_p, is_causal, attn_mask=attn_mask, scale=scale
    )[0]


def _restore_storage(storage: Any, location: str) -> Any:
    return storage.to(device=torch.device(location)) if location.split(":")[0] == DEVICE_TYPE else None


def _can_swap_data(tensor: Tensor, other: Tensor) -> bool:
    """Allow `p.data = x` between host and device, without which `Module.to` unties shared weights."""
    return all(
        each.layout == torch.strided and not (each.is_meta or each.is_quantized or each.is_nested)
        for each in (tensor, other)
    )


def _histc(values: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    """Take integers too: transformers counts the tokens of each expert so."""
    on_host = values.cpu() if values.is_floating_point() else values.cpu().double()
    return torch.histc(on_host, bins, min, max).to(values)


def _grouped_mm(
    rows: Tensor,
    experts: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """For torch 2.8, which has it only on GPUs: each run of rows times its own expert's matrix."""
    if (rows.dim(), experts.dim()) != (2, 3) or offs is None or bias is not None:
        raise NotImplementedError("under this torch, sim's _grouped_mm takes only 2-D by 3-D, without bias")
    *groups, unrouted = rows.tensor_split(offs.tolist())
    products = [group @ experts[index] for index, group in enumerate(groups)]
    return torch.cat([*products, unrouted.new_zeros(len(unrouted), experts.shape[2])]).to(
        out_dtype or rows.dtype
    )


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def _lstm_cell(
    input_gates: Tensor,
    hidden_gates: Tensor,
    cell: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    gates = _biased(input_gates, input_bias) + _biased(hidden_gates, hidden_bias)
    admit, forget, candidate, emit = gates.chunk(4, dim=1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell, gates.new_empty(0)


def _gru_cell(
    input_gates: Tensor,
    hidden_gates: Tensor,
    hidden: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    input_reset, input_update, input_new = _biased(input_gates, input_bias).chunk(3, dim=1)
    hidden_reset, hidden_update, hidden_new = _biased(hidden_gates, hidden_bias).chunk(3, dim=1)
    candidate = (input_new + (input_reset + hidden_reset).sigmoid() * hidden_new).tanh()
    return (hidden - candidate) * (input_update + hidden_update).sigmoid() + candidate, hidden.new_empty(0)
