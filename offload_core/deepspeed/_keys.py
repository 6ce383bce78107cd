"""The one table that decides what each key of a DeepSpeed config does here."""

from typing import Annotated, Any, Literal, NamedTuple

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

_Device = Annotated[Literal["none", "cpu", "nvme"], Word]
_Dtype = Annotated[Literal["fp32", "float32", "float", "bf16", "bfloat16", "fp16", "float16", "half"], Word]
_Name = Annotated[str, Word]


class Setting(NamedTuple):
    kind: Any
    default: Any
    note: str
    #: Whether "auto" may mean the default, when there are no TrainingArguments to ask.
    auto_is_default: bool = False


class Group(NamedTuple):
    section: str
    names: str
    note: str
    #: For refused keys, the value that asks for nothing, and is let through.
    unless: Any = False


def _tuning(kind: Any, default: Any, note: str) -> Setting:
    """A setting that changes no number."""
    return Setting(kind, default, note, auto_is_default=True)


def _by_key(*groups: Group) -> dict[str, Group]:
    return {f"{group.section}.{name}".lstrip("."): group for group in groups for name in group.names.split()}


_BATCH = "Any two of the three batch keys give the third."
_HOST = "Part of the host budget."
_DEVICE = "Part of the device budget."
_SCHEDULE = "As in DeepSpeed."
_FP32_STATE = "Masters and moments are always fp32."

# fmt: off
HONOURED = {
    "train_batch_size": Setting(Count, None, _BATCH),
    "train_micro_batch_size_per_gpu": Setting(Count, None, _BATCH),
    "gradient_accumulation_steps": Setting(Count, None, _BATCH),
    "gradient_clipping": Setting(Number, 1.0, "The largest global norm; 0 is off."),
    "dataloader_drop_last": Setting(Switch, False, "For the loader made from `training_data`."),
    "bf16.enabled": Setting(Switch, False, "Casts the parameters, and keeps fp32 masters."),
    "fp16.enabled": Setting(Switch, False, "Casts the parameters, keeps fp32 masters and scales the loss."),
    "fp16.auto_cast": Setting(Switch, False, "Casts floating-point inputs to fp16."),
    "fp16.loss_scale": Setting(Number, 0, "0 is dynamic."),
    "fp16.initial_scale_power": Setting(Annotated[Whole, Field(le=127)], 16, "The first scale is 2 to this power."),
    "fp16.loss_scale_window": Setting(Count, 1000, "Clean steps before the scale doubles."),
    "fp16.hysteresis": Setting(Whole, 2, "Overflows before the scale halves."),
    "fp16.consecutive_hysteresis": Setting(Switch, False, "Counts only overflows in a row."),
    "fp16.min_loss_scale": Setting(Positive, 1, "The scale stops here, and raises where it would halve again."),
    "data_types.buffer_dtype": Setting(_Dtype, None, "Casts all buffers, not only batch norm's."),
    "data_types.param_dtype": Setting(_Dtype, None, "Must agree with `bf16` and `fp16`."),
    "data_types.grad_accum_dtype": Setting(_Dtype, None, "`fp32` adds up half-precision gradients in fp32."),
    "optimizer.type": Setting(_Name, None, "`Adam`, `AdamW`, or a class in `torch.optim` other than `Muon`."),
    "optimizer.decay_biases_and_norms": Setting(Switch, True,
        "Not DeepSpeed's. If false, they get no weight decay, as in the `Trainer`'s own optimizer."),
    "optimizer.params.lr": Setting(Number, None, "0.001 for Adam."),
    "optimizer.params.betas": Setting(tuple[Beta, Beta], None, "0.9 and 0.999 for Adam.", auto_is_default=True),
    "optimizer.params.eps": Setting(Number, None, "1e-8 for Adam.", auto_is_default=True),
    "optimizer.params.weight_decay": Setting(Number, None, "0 for Adam."),
    "optimizer.params.adam_w_mode": Setting(Switch, None, "If false, `Adam` adds the decay to the gradient."),
    "optimizer.params.torch_adam": Setting(Switch, None, "If true, AdamW's default decay is torch's 0.01."),
    "optimizer.params.*": Setting(Argument, None, "Passed to the optimizer."),
    "scheduler.type": Setting(_Name, None,
        "`WarmupLR`, `WarmupDecayLR`, `WarmupCosineLR`, `OneCycle`, `LRRangeTest`, or a class in "
        "`torch.optim.lr_scheduler`."),
    "scheduler.params.warmup_min_lr": Setting(Number | list[Number], None, _SCHEDULE, auto_is_default=True),
    "scheduler.params.warmup_max_lr": Setting(Number | list[Number], None, _SCHEDULE),
    "scheduler.params.warmup_num_steps": Setting(Whole, None, "Anything below 2 means 2."),
    "scheduler.params.total_num_steps": Setting(Whole, None, _SCHEDULE),
    "scheduler.params.warmup_type": Setting(Annotated[Literal["log", "linear"], Word], None, "`log` or `linear`."),
    "scheduler.params.cycle_momentum": Setting(Switch, None, _SCHEDULE),
    "scheduler.params.lr_range_test_staircase": Setting(Switch, None, _SCHEDULE),
    "scheduler.params.*": Setting(Argument, None, "Passed to the scheduler."),
    f"{ZERO}.stage": Setting(Annotated[Whole, Field(le=3)], 0,
        "3 partitions the weights too. Gradients and optimizer state are partitioned at every stage."),
    f"{ZERO}.compute_grad_norm": Setting(Switch, True, "If false, the norm is taken only for clipping and fp16."),
    f"{ZERO}.sub_group_size": _tuning(Size, 10**9, _HOST),
    f"{ZERO}.max_live_parameters": _tuning(Size, 10**9, _DEVICE),
    f"{ZERO}.prefetch_bucket_size": _tuning(Size, 5 * 10**7, _DEVICE),
    f"{ZERO}.param_persistence_threshold": _tuning(Size, 10**5, "Parameters with fewer elements are not paged."),
    f"{OFFLOAD_PARAM}.device": Setting(_Device, "none", "`none`, `cpu` or `nvme`."),
    f"{OFFLOAD_PARAM}.nvme_path": _tuning(Folder, None, "The swap folder, for `nvme`."),
    f"{OFFLOAD_PARAM}.buffer_count": _tuning(Size, 5, _HOST),
    f"{OFFLOAD_PARAM}.buffer_size": _tuning(Size, 10**8, _HOST),
    f"{OFFLOAD_PARAM}.max_in_cpu": _tuning(Size, 10**9, _HOST),
    f"{OFFLOAD_OPTIMIZER}.device": Setting(_Device, "none", "`none`, `cpu` or `nvme`."),
    f"{OFFLOAD_OPTIMIZER}.nvme_path": _tuning(Folder, None, "Likewise. Two different folders are striped."),
    f"{OFFLOAD_OPTIMIZER}.buffer_count": _tuning(Size, 4, _HOST),
    "aio.block_size": _tuning(Annotated[Count, Field(le=2**30)], None, "Bytes in a disk request."),
    "aio.queue_depth": _tuning(Count, None, "Disk requests at a time."),
    "aio.intra_op_parallelism": _tuning(Annotated[Count, Field(le=256)], None, "Multiplies the depth."),
}
NO_EFFECT = _by_key(
    Group("", "steps_per_print wall_clock_breakdown memory_breakdown dump_state log_level timers flops_profiler "
          "comms_logger tensorboard wandb comet csv_monitor", "Nothing is printed, timed or monitored."),
    Group("", "communication_data_type seq_parallel_communication_data_type prescale_gradients "
          "gradient_predivide_factor disable_allgather allgather_size sparse_gradients",
          "The engine decides how ranks exchange data."),
    Group("", "zero_allow_untested_optimizer zero_force_ds_cpu_optimizer", "Any torch optimizer is allowed."),
    Group("", "activation_checkpointing pipeline use_data_before_expert_parallelism vocabulary_size",
          "These tune parts of DeepSpeed that a script must call, and that are not here."),
    Group("", "compile graph_harvesting disable_python_gc checkpoint nebula datastates",
          "There is one way to run, and one to save."),
    Group("bf16", "immediate_grad_update check_grad_overflow check_overflow loss_scale initial_scale_power "
          "loss_scale_window hysteresis min_loss_scale auto_cast",
          "bf16 has no loss scale. A step whose gradient norm is not finite is skipped."),
    Group("optimizer", "legacy_fusion", "Adam is always fused."),
    Group(ZERO, "contiguous_gradients overlap_comm reduce_scatter reduce_bucket_size allgather_partitions "
          "allgather_bucket_size use_multi_rank_bucket_allreduce round_robin_gradients parameter_alignment "
          "use_all_reduce_for_fetch_params allgather_sequential zero_hpz_partition_size mics_shard_size "
          "mics_hierarchical_params_gather retain_gpu_grad_partition_until_step legacy_stage1 reflow",
          "The engine decides how data moves."),
    Group(ZERO, "max_reuse_distance model_persistence_threshold module_granularity_threshold leaf_module "
          "ignore_unused_parameters memory_efficient_linear override_module_apply log_trace_cache_warnings "
          "enable_sanity_checks save_muon_momentum_buffer_in_memory",
          "Paging follows ops, not modules, and learns their order."),
    Group(ZERO, "gather_16bit_weights_on_model_save gather_fp16_weights_on_model_save load_from_fp32_weights "
          "elastic_checkpoint pipeline_loading_checkpoint", "Whole weights can always be saved."),
    Group(ZERO, "cpu_offload_use_pin_memory", "The host cache is always pinned."),
    Group(OFFLOAD_PARAM, "pin_memory", "The host cache is always pinned."),
    Group(OFFLOAD_OPTIMIZER, "pin_memory pipeline pipeline_read pipeline_write fast_init ratio super_offload "
          "cpuadam_cores_perc", "Updates always run on the device, and overlap the link and the disk."),
    Group("aio", "single_submit overlap_events use_gds", "Requests are batched, and go through the host."),
)
REFUSED = _by_key(
    Group("", "amp torch_autocast", "Use `bf16` or `fp16`, or call the model under `torch.autocast`."),
    Group("", "managed_gradient_accumulation", "Use `set_gradient_accumulation_boundary`.", unless=True),
    Group("", "gradient_allreduce_op", "Gradients are averaged. Multiply the loss to sum them.", unless="mean"),
    Group("", "compression_training quantize_training weight_quantization sparse_attention progressive_layer_drop "
          "eigenvalue curriculum_learning data_efficiency", "These change the model or its data."),
    Group("", "hybrid_engine autotuning elasticity", "These replace the engine or the launcher."),
    Group("", "tensor_parallel expert_parallel", "Only data parallelism is built. An `autotp_size` of 1 is fine."),
    Group("", "sequence_parallel_size data_parallel_size", "There is no device mesh.", unless=1),
    Group("bf16", "bf16_master_weights_and_grads bf16_optimizer_states", _FP32_STATE),
    Group("fp16", "fp16_master_weights_and_grads", _FP32_STATE),
    Group("data_types", "keep_in_fp32_modules", "Cast the model yourself, and leave `bf16` and `fp16` off."),
    Group("optimizer.params", "fp32_optimizer_states", _FP32_STATE, unless=True),
    Group("optimizer.params", "bias_correction", "Adam always corrects its bias.", unless=True),
    Group("optimizer.params", "max_grad_norm", "Use `gradient_clipping`.", unless=0),
    Group(ZERO, "zero_quantized_weights zero_quantized_nontrainable_weights zero_quantized_gradients "
          "zeropp_loco_param zenflow", "These approximate the weights or the update, and are not built."),
)
# fmt: on

_STAGE3_NAMES = (
    "allgather_sequential gather_16bit_weights_on_model_save gather_fp16_weights_on_model_save "
    "max_live_parameters max_reuse_distance model_persistence_threshold module_granularity_threshold "
    "param_persistence_threshold prefetch_bucket_size use_all_reduce_for_fetch_params"
)
OLD_NAMES = {
    "bfloat16": "bf16",
    "aio.thread_count": "aio.intra_op_parallelism",
    **{f"{ZERO}.stage3_{name}": f"{ZERO}.{name}" for name in _STAGE3_NAMES.split()},
}
#: Old booleans, and what each means when true.
OLD_SWITCHES: dict[str, tuple[str, Any]] = {
    ZERO: (f"{ZERO}.stage", 1),
    f"{ZERO}.cpu_offload": (f"{OFFLOAD_OPTIMIZER}.device", "cpu"),
    f"{ZERO}.cpu_offload_param": (f"{OFFLOAD_PARAM}.device", "cpu"),
    f"{ZERO}.cpu_offload_params": (f"{OFFLOAD_PARAM}.device", "cpu"),
}

KEYS = {*HONOURED, *NO_EFFECT, *REFUSED}
SECTIONS = {key.rpartition(".")[0] for key in KEYS} - {""}
