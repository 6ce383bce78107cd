"""`offload finetune`: an ordinary training loop, on the public API."""

import itertools
import math
import os
import shutil
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from offload_core import AdamW, ConfigError, Engine, LoadError, OffloadError, StorageError
from offload_core._cli.progress import show_progress
from offload_core._cli.text import check_text, sequences
from offload_core._loading import require_transformers
from offload_core._process import peak_resident_bytes, resident
from offload_core._sizes import format_size

_SAMPLE_SEQUENCES = 4
_MAX_GRADIENT_NORM = 1.0
_COPIES_IN_TRAINING_STATE = 4  # weights, gradients and two moments


@dataclass(frozen=True, kw_only=True)
class Job:
    model: str
    data: Path | None
    steps: int
    nvme_path: Sequence[Path] | None
    host_bytes: int | None
    output: Path | None
    learning_rate: float
    sequence_length: int


def run(job: Job) -> None:
    check_text(job.data)
    output = job.output.expanduser() if job.output else _new_folder_for(job.model)
    _check_output(output, 0)
    with Engine(nvme_path=job.nvme_path, host_memory=job.host_bytes) as engine:
        model, tokenizer = _load(engine, job.model)
        _check_sequence_length(model, job.sequence_length)
        optimizer = AdamW(model.parameters(), lr=job.learning_rate)
        weight_bytes = sum(parameter.nbytes for parameter in model.parameters())
        _check_output(output, weight_bytes)
        batches = _batches(job, tokenizer, engine.device)
        sample = list(itertools.islice(batches, _SAMPLE_SEQUENCES))
        print(
            f"Fine-tuning {job.model} on {engine.device}: {format_size(weight_bytes)} of weights.", flush=True
        )

        loss_before = _loss_on(model, sample)
        _train(engine, model, optimizer, itertools.chain(sample, batches), job.steps)
        loss_after = _loss_on(model, sample)
        _save(model, tokenizer, output)
        stats = engine.stats()
    print(f"Loss on a sample of the training text: {loss_before:.3f} before, {loss_after:.3f} after.")
    print(
        f"Peak memory: {format_size(peak_resident_bytes())} for the whole process. Training state: "
        f"{format_size(_COPIES_IN_TRAINING_STATE * weight_bytes)}."
    )
    print(f"Disk: {format_size(stats.bytes_read)} read, {format_size(stats.bytes_written)} written.")
    print(f"Saved to {output}")


def _load(engine: Engine, name: str) -> tuple[Any, Any]:
    require_transformers()
    import transformers

    transformers.logging.disable_progress_bar()
    model = engine.from_pretrained(name, dtype=torch.float32)
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(os.path.expanduser(name))
    except (OSError, ValueError, TypeError) as error:
        raise LoadError(f"Cannot load the tokenizer of {name}. Save one beside the model.") from error
    # Given a folder without one, transformers can build a tokenizer that knows no words.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise LoadError(f"{name} has no tokenizer. Save one beside the model.")
    return model, tokenizer


def _check_sequence_length(model: Any, length: int) -> None:
    limit = getattr(model.config, "max_position_embeddings", None)
    if limit is not None and 0 < limit < length:
        raise ConfigError(
            f"This model takes at most {limit} tokens. Pass --sequence-length {limit}, or less."
        )


def _batches(job: Job, tokenizer: Any, device: torch.device) -> Iterator[torch.Tensor]:
    def encode(text: str) -> list[int]:
        tokens: list[int] = tokenizer.encode(
            text, add_special_tokens=False, split_special_tokens=True, verbose=False
        )
        return tokens

    return (torch.tensor([tokens]).to(device) for tokens in sequences(job.data, encode, job.sequence_length))


@torch.no_grad()
def _loss_on(model: Any, sample: Sequence[torch.Tensor]) -> float:
    model.eval()
    return sum(
        float(model(input_ids=tokens, labels=tokens, use_cache=False).loss) for tokens in sample
    ) / len(sample)


def _train(engine: Engine, model: Any, optimizer: AdamW, batches: Iterator[torch.Tensor], steps: int) -> None:
    torch.manual_seed(0)
    model.train()
    with show_progress(steps) as report:
        for step, tokens in zip(range(1, steps + 1), batches, strict=False):
            began, before = time.perf_counter(), engine.stats()
            loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
            if not math.isfinite(loss.item()):
                raise OffloadError(
                    f"The loss became {loss.item()} at step {step}. Try a lower --learning-rate."
                )
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), _MAX_GRADIENT_NORM)
            optimizer.step()
            optimizer.zero_grad()
            seconds, after = time.perf_counter() - began, engine.stats()
            moved = after.bytes_read + after.bytes_written - before.bytes_read - before.bytes_written
            report(
                step,
                f"loss {loss.item():.3f}  {tokens.numel() / seconds:.0f} tokens/s  "
                f"RAM {format_size(sum(resident()))}  disk {format_size(moved / seconds)}/s",
            )


def _new_folder_for(model: str) -> Path:
    stem = f"{Path(model).expanduser().resolve().name}-finetuned"
    names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    return next(Path(name) for name in names if not os.path.lexists(name))


def _check_output(output: Path, nbytes: int) -> None:
    """Find out now, and leave nothing behind, whether the result can be saved."""
    try:
        existing = next(path for path in (output, *output.absolute().parents) if os.path.lexists(path))
        tempfile.TemporaryFile(dir=existing).close()
        free_bytes = shutil.disk_usage(existing).free
    except OSError as error:
        raise ConfigError(
            f"Cannot save to {output}: {error.strerror}. Give --output a writable folder."
        ) from error
    if free_bytes < nbytes:
        raise StorageError(
            f"Saving to {output} needs {format_size(nbytes)}, but only {format_size(free_bytes)} is free. "
            "Free some space, or give --output a folder on another disk."
        )


def _save(model: Any, tokenizer: Any, output: Path) -> None:
    from safetensors import SafetensorError

    try:
        model.save_pretrained(output)
        tokenizer.save_pretrained(output)
    except (OSError, SafetensorError) as error:
        raise StorageError(f"Cannot save to {output}: {error}") from error
