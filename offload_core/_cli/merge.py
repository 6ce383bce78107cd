"""`offload merge`: adds an adapter to the weights of its model, and saves that."""

import warnings
from typing import Any

import torch

from offload_core import Engine
from offload_core._cli import destination, lora, models, quantization
from offload_core._cli.display import Reporter
from offload_core._cli.jobs import Merge
from offload_core._cli.saving import check_saveable, save_result
from offload_core._errors import ConfigError, LoadError

_TILE_ELEMENTS = 1 << 20
_UNMERGEABLE = ("num_virtual_tokens", "layer_replication", "alora_invocation_tokens")


def run(job: Merge) -> None:
    reporter, output = Reporter(as_json=job.as_json), job.output
    if not lora.has_adapter(job.adapter):
        raise LoadError(f"{job.adapter} has no {lora.ADAPTER_CONFIG}. Give the folder of an adapter.")
    lora.require_peft()
    with Engine(**job.storage_options(), distributed=False) as engine, lora.model_under(job.adapter) as base:
        destination.check_merged(base, output)
        config = models.load_config(base)
        quantization.refuse_merging(base, config)
        tokenizer = models.load_tokenizer(lora.tokenizer_source(base, job.adapter), config)
        reporter.announce("Merging the adapter into its model.")
        model = models.load_model(engine, base, config, job.dtype)
        check_saveable(base, model)
        destination.require_room(output, sum(weight.nbytes for weight in model.parameters()))
        merged = _merged(engine.offload(lora.load_adapter(model, job.adapter)))
        save_result(merged, tokenizer, output, is_adapter=False)
    reporter.tell("merged", f"Saved the merged model to {output}", output=str(output))


@torch.no_grad()
def _merged(adapted: Any) -> Any:
    from peft.tuners import lora as layers

    for setting in _UNMERGEABLE:
        if getattr(adapted.active_peft_config, setting, None):
            raise ConfigError(f"An adapter with {setting} cannot be merged. Use it with its model, as it is.")
    _untie(adapted.get_base_model())
    for layer in adapted.modules():
        if type(layer) in (layers.Linear, layers.Embedding) and not layer.lora_variant:
            (name,) = layer.active_adapters
            if not layer.lora_bias[name]:
                _merge_in_tiles(layer, name)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(Already following|All) adapters|Model with `tie_word_embeddings")
        return adapted.merge_and_unload()


def _untie(model: Any) -> None:
    """An adapter on either of a tied embedding and head would be merged into both."""
    table, head = model.get_input_embeddings(), model.get_output_embeddings()
    is_adapted = hasattr(table, "base_layer") or hasattr(head, "base_layer")
    if is_adapted and head is not None and table.weight is head.weight:
        getattr(head, "base_layer", head).weight = torch.nn.Parameter(
            table.weight.clone(), requires_grad=False
        )
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False


def _merge_in_tiles(layer: Any, name: str) -> None:
    """peft would make the whole difference in plain memory, in fp32."""
    if name in layer.lora_A:
        left, right, is_transposed = (
            layer.lora_B[name].weight,
            layer.lora_A[name].weight,
            layer.fan_in_fan_out,
        )
    else:
        left, right, is_transposed = layer.lora_embedding_B[name], layer.lora_embedding_A[name], True
    if is_transposed:
        left, right = right.T, left.T
    weight, rows = layer.get_base_layer().weight, max(_TILE_ELEMENTS // right.shape[1], 1)
    for tile, part in zip(weight.split(rows), left.split(rows), strict=True):
        tile.add_((part.float() @ right.float()).mul_(layer.scaling[name]))
    layer.merged_adapters.append(name)
