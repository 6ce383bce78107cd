"""The one table that decides what each key of a DeepSpeed config does here."""

import dataclasses
import enum
from typing import Annotated, Any, Literal

from pydantic import Field

from offload_core.deepspeed._values import (
    Argument,
    Beta,
    Count,
    Folder,
    Number,
    Positive,
    Size,
    Switch,
    Whole,
    Word,
)

ZERO = "zero_optimization"
OFFLOAD_PARAM = f"{ZERO}.offload_param"
OFFLOAD_OPTIMIZER = f"{ZERO}.offload_optimizer"

DTYPE_NAMES = {
    **dict.fromkeys(("fp32", "float32", "float"), "float32"),
    **dict.fromkeys(("bf16", "bfloat16"), "bfloat16"),
    **dict.fromkeys(("fp16", "float16", "half"), "float16"),
}

_Device = Annotated[Literal["none", "cpu", "nvme"], Word]
_Dtype = Annotated[Literal["fp32", "float32", "float", "bf16", "bfloat16", "fp16", "float16", "half"], Word]
_Name = Annotated[str, Word]


class Treatment(enum.Enum):
    HONOURED = "Honoured"
    NO_EFFECT = "No effect here"
    REFUSED = "Refused"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Row:
    section: str
    names: tuple[str, ...]
    treatment: Treatment
    note: str
    kind: Any = Any
    #: For a refused key, the value that asks for nothing, and is let through.
    default: Any = None
    #: Whether "auto" may mean the default, when there are no TrainingArguments to ask.
    auto_is_default: bool = False

    @property
    def keys(self) -> list[str]:
        return [f"{self.section}.{name}".lstrip(".") for name in self.names]


def _honoured(key: str, kind: Any, default: Any, note: str, *, auto_is_default: bool = False) -> Row:
    section, _, name = key.rpartition(".")
    return Row(
        section=section,
        names=(name,),
        treatment=Treatment.HONOURED,
        note=note,
        kind=kind,
        default=default,
        auto_is_default=auto_is_default,
    )


def _tuning(key: str, kind: Any, default: Any, note: str) -> Row:
    """An honoured key that changes no number."""
    return _honoured(key, kind, default, note, auto_is_default=True)


def _no_effect(section: str, names: str, note: str) -> Row:
    return Row(section=section, names=tuple(names.split()), treatment=Treatment.NO_EFFECT, note=note)


def _refused(section: str, names: str, note: str, *, unless: Any = False) -> Row:
    return Row(
        section=section, names=tuple(names.split()), treatment=Treatment.REFUSED, note=note, default=unless
    )


_BATCH = "Any two of the three batch keys give the third."
_HOST = "Part of the host budget."
_DEVICE = "Part of the device budget."
_SCHEDULE = "As in DeepSpeed."
_FP32_STATE = "Masters and moments are always fp32."

# fmt: off
TABLE = (
    _honoured("train_batch_size", Count, None, _BATCH),
    _honoured("train_micro_batch_size_per_gpu", Count, None, _BATCH),
    _honoured("gradient_accumulation_steps", Count, None, _BATCH),
    _honoured("gradient_clipping", Number, 1.0, "The largest global norm; 0 is off."),
    _honoured("dataloader_drop_last", Switch, False, "For the loader made from `training_data`."),
    _honoured("bf16.enabled", Switch, False, "Casts the parameters, and keeps fp32 masters."),
    _honoured("fp16.enabled", Switch, False, "Casts the parameters, keeps fp32 masters and scales the loss."),
    _honoured("fp16.auto_cast", Switch, False, "Casts floating-point inputs to fp16."),
    _honoured("fp16.loss_scale", Number, 0, "0 is dynamic."),
    _honoured("fp16.initial_scale_power", Annotated[Whole, Field(le=127)], 16, "The first scale is 2 to this power."),
    _honoured("fp16.loss_scale_window", Count, 1000, "Clean steps before the scale doubles."),
    _honoured("fp16.hysteresis", Whole, 2, "Overflows before the scale halves."),
    _honoured("fp16.consecutive_hysteresis", Switch, False, "Counts only overflows in a row."),
    _honoured("fp16.min_loss_scale", Positive, 1, "The scale stops here, and raises where it would halve again."),
    _honoured("data_types.buffer_dtype", _Dtype, None, "Casts all buffers, not only batch norm's."),
    _honoured("data_types.param_dtype", _Dtype, None, "Must agree with `bf16` and `fp16`."),
    _honoured("data_types.grad_accum_dtype", _Dtype, None, "`fp32` adds up half-precision gradients in fp32."),
    _honoured("optimizer.type", _Name, None, "`Adam`, `AdamW`, or a class in `torch.optim` other than `Muon`."),
    _honoured("optimizer.decay_biases_and_norms", Switch, True,
              "Not DeepSpeed's. If false, they get no weight decay, as in the `Trainer`'s own optimizer."),
    _honoured("optimizer.params.lr", Number, None, "0.001 for Adam."),
    _honoured("optimizer.params.betas", tuple[Beta, Beta], None, "0.9 and 0.999 for Adam.", auto_is_default=True),
    _honoured("optimizer.params.eps", Number, None, "1e-8 for Adam.", auto_is_default=True),
    _honoured("optimizer.params.weight_decay", Number, None, "0 for Adam."),
    _honoured("optimizer.params.adam_w_mode", Switch, None, "If false, `Adam` adds the decay to the gradient."),
    _honoured("optimizer.params.torch_adam", Switch, None, "If true, AdamW's default decay is torch's 0.01."),
    _honoured("optimizer.params.*", Argument, None, "Passed to the optimizer."),
    _honoured("scheduler.type", _Name, None,
              "`WarmupLR`, `WarmupDecayLR`, `WarmupCosineLR`, `OneCycle`, `LRRangeTest`, or a class in "
              "`torch.optim.lr_scheduler`."),
    _honoured("scheduler.params.warmup_min_lr", Number | list[Number], None, _SCHEDULE, auto_is_default=True),
    _honoured("scheduler.params.warmup_max_lr", Number | list[Number], None, _SCHEDULE),
    _honoured("scheduler.params.warmup_num_steps", Whole, None, "Anything below 2 means 2."),
    _honoured("scheduler.params.total_num_steps", Whole, None, _SCHEDULE),
    _honoured("scheduler.params.warmup_type", Annotated[Literal["log", "linear"], Word], None, "`log` or `linear`."),
    _honoured("scheduler.params.cycle_momentum", Switch, None, _SCHEDULE),
    _honoured("scheduler.params.lr_range_test_staircase", Switch, None, _SCHEDULE),
    _honoured("scheduler.params.*", Argument, None, "Passed to the scheduler."),
    _honoured(f"{ZERO}.stage", Annotated[Whole, Field(le=3)], 0,
              "3 partitions the weights too. Gradients and optimizer state are partitioned at every stage."),
    _honoured(f"{ZERO}.compute_grad_norm", Switch, True, "If false, the norm is taken only for clipping and fp16."),
    _tuning(f"{ZERO}.sub_group_size", Size, 10**9, _HOST),
    _tuning(f"{ZERO}.max_live_parameters", Size, 10**9, _DEVICE),
    _tuning(f"{ZERO}.prefetch_bucket_size", Size, 5 * 10**7, _DEVICE),
    _tuning(f"{ZERO}.param_persistence_threshold", Size, 10**5, "Parameters with fewer elements are not paged."),
    _honoured(f"{OFFLOAD_PARAM}.device", _Device, "none", "`none`, `cpu` or `nvme`."),
    _tuning(f"{OFFLOAD_PARAM}.nvme_path", Folder, None, "The swap folder, for `nvme`."),
    _tuning(f"{OFFLOAD_PARAM}.buffer_count", Size, 5, _HOST),
    _tuning(f"{OFFLOAD_PARAM}.buffer_size", Size, 10**8, _HOST),
    _tuning(f"{OFFLOAD_PARAM}.max_in_cpu", Size, 10**9, _HOST),
    _honoured(f"{OFFLOAD_OPTIMIZER}.device", _Device, "none", "`none`, `cpu` or `nvme`."),
    _tuning(f"{OFFLOAD_OPTIMIZER}.nvme_path", Folder, None, "Likewise. Two different folders are striped."),
    _tuning(f"{OFFLOAD_OPTIMIZER}.buffer_count", Size, 4, _HOST),
    _tuning("aio.block_size", Annotated[Count, Field(le=2**30)], None, "Bytes in a disk request."),
    _tuning("aio.queue_depth", Count, None, "Disk requests at a time."),
    _tuning("aio.intra_op_parallelism", Annotated[Count, Field(le=256)], None, "Multiplies the depth."),

    _no_effect("", "steps_per_print wall_clock_breakdown memory_breakdown dump_state log_level timers flops_profiler "
               "comms_logger tensorboard wandb comet csv_monitor", "Nothing is printed, timed or monitored."),
    _no_effect("", "communication_data_type seq_parallel_communication_data_type prescale_gradients "
               "gradient_predivide_factor disable_allgather allgather_size sparse_gradients",
               "The engine decides how ranks exchange data."),
    _no_effect("", "zero_allow_untested_optimizer zero_force_ds_cpu_optimizer", "Any torch optimizer is allowed."),
    _no_effect("", "activation_checkpointing pipeline use_data_before_expert_parallelism vocabulary_size",
               "These tune parts of DeepSpeed that a script must call, and that are not here."),
    _no_effect("", "compile graph_harvesting disable_python_gc checkpoint nebula datastates",
               "There is one way to run, and one to save."),
    _no_effect("bf16", "immediate_grad_update check_grad_overflow check_overflow loss_scale initial_scale_power "
               "loss_scale_window hysteresis min_loss_scale auto_cast",
               "bf16 has no loss scale. A step whose gradient norm is not finite is skipped."),
    _no_effect("optimizer", "legacy_fusion", "Adam is always fused."),
    _no_effect(ZERO, "contiguous_gradients overlap_comm reduce_scatter reduce_bucket_size allgather_partitions "
               "allgather_bucket_size use_multi_rank_bucket_allreduce round_robin_gradients parameter_alignment "
               "use_all_reduce_for_fetch_params allgather_sequential zero_hpz_partition_size mics_shard_size "
               "mics_hierarchical_params_gather retain_gpu_grad_partition_until_step legacy_stage1 reflow",
               "The engine decides how data moves."),
    _no_effect(ZERO, "max_reuse_distance model_persistence_threshold module_granularity_threshold leaf_module "
               "ignore_unused_parameters memory_efficient_linear override_module_apply log_trace_cache_warnings "
               "enable_sanity_checks save_muon_momentum_buffer_in_memory",
               "Paging follows ops, not modules, and learns their order."),
    _no_effect(ZERO, "gather_16bit_weights_on_model_save gather_fp16_weights_on_model_save load_from_fp32_weights "
               "elastic_checkpoint pipeline_loading_checkpoint", "Whole weights can always be saved."),
    _no_effect(ZERO, "cpu_offload_use_pin_memory", "The host cache is always pinned."),
    _no_effect(OFFLOAD_PARAM, "pin_memory", "The host cache is always pinned."),
    _no_effect(OFFLOAD_OPTIMIZER, "pin_memory pipeline pipeline_read pipeline_write fast_init ratio super_offload "
               "cpuadam_cores_perc", "Updates always run on the device, and overlap the link and the disk."),
    _no_effect("aio", "single_submit overlap_events use_gds", "Requests are batched, and go through the host."),

    _refused("", "amp torch_autocast", "Use `bf16` or `fp16`, or call the model under `torch.autocast`."),
    _refused("", "managed_gradient_accumulation", "Use `set_gradient_accumulation_boundary`.", unless=True),
    _refused("", "gradient_allreduce_op", "Gradients are averaged. Multiply the loss to sum them.", unless="mean"),
    _refused("", "compression_training quantize_training weight_quantization sparse_attention progressive_layer_drop "
             "eigenvalue curriculum_learning data_efficiency", "These change the model or its data."),
    _refused("", "hybrid_engine autotuning elasticity", "These replace the engine or the launcher."),
    _refused("", "tensor_parallel expert_parallel", "Only data parallelism is built. An `autotp_size` of 1 is fine."),
    _refused("", "sequence_parallel_size data_parallel_size", "There is no device mesh.", unless=1),
    _refused("bf16", "bf16_master_weights_and_grads bf16_optimizer_states", _FP32_STATE),
    _refused("fp16", "fp16_master_weights_and_grads", _FP32_STATE),
    _refused("data_types", "keep_in_fp32_modules", "Cast the model yourself, and leave `bf16` and `fp16` off."),
    _refused("optimizer.params", "fp32_optimizer_states", _FP32_STATE, unless=True),
    _refused("optimizer.params", "bias_correction", "Adam always corrects its bias.", unless=True),
    _refused("optimizer.params", "max_grad_norm", "Use `gradient_clipping`.", unless=0),
    _refused(ZERO, "zero_quantized_weights zero_quantized_nontrainable_weights zero_quantized_gradients "
             "zeropp_loco_param zenflow", "These approximate the weights or the update, and are not built."),
)
# fmt: on

_STAGE3_NAMES = (
    "allgather_sequential",
    "gather_16bit_weights_on_model_save",
    "gather_fp16_weights_on_model_save",
    "max_live_parameters",
    "max_reuse_distance",
    "model_persistence_threshold",
    "module_granularity_threshold",
    "param_persistence_threshold",
    "prefetch_bucket_size",
    "use_all_reduce_for_fetch_params",
)
OTHER_NAMES = {
    "bfloat16": "bf16",
    "aio.thread_count": "aio.intra_op_parallelism",
    **{f"{ZERO}.stage3_{name}": f"{ZERO}.{name}" for name in _STAGE3_NAMES},
}
#: Old booleans, and what each means when true.
OLD_SWITCHES: dict[str, tuple[str, Any]] = {
    ZERO: (f"{ZERO}.stage", 1),
    f"{ZERO}.cpu_offload": (f"{OFFLOAD_OPTIMIZER}.device", "cpu"),
    f"{ZERO}.cpu_offload_param": (f"{OFFLOAD_PARAM}.device", "cpu"),
    f"{ZERO}.cpu_offload_params": (f"{OFFLOAD_PARAM}.device", "cpu"),
}

ROWS = {key: row for row in TABLE for key in row.keys}
SECTIONS = {row.section for row in TABLE} - {""}
