"""`offload finetune`: an ordinary training loop, on the public API."""

import glob
import itertools
import math
import os
import shlex
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from offload_core import AdamW, CheckpointError, ConfigError, Engine, LoadError, OffloadError, StorageError
from offload_core._cli.progress import show_progress
from offload_core._cli.resuming import Checkpoints, Position, StopRequest, has_checkpoint
from offload_core._cli.text import check_text, sequences
from offload_core._loading import require_transformers
from offload_core._process import peak_resident_bytes, resident
from offload_core._sizes import format_size

_SAMPLE_SEQUENCES = 4
_MAX_GRADIENT_NORM = 1.0
_LEARNING_RATE = 5e-5
_COPIES_IN_CHECKPOINT = 3
_COPIES_IN_TRAINING_STATE = 4  # weights, gradients and two moments


@dataclass(frozen=True, kw_only=True)
class Job:
    model: str
    data: Path | None
    steps: int
    nvme_path: Sequence[Path] | None
    host_bytes: int | None
    output: Path | None
    learning_rate: float | None
    sequence_length: int
    save_every: int | None
    resume: bool


def run(job: Job) -> int:
    """Returns the exit status."""
    text_checksum = check_text(job.data)
    output = _choose_output(job)
    _check_output(output, 0)
    with Engine(nvme_path=job.nvme_path, host_memory=job.host_bytes) as engine:
        model, tokenizer = _load(engine, job.model)
        _check_sequence_length(model, job.sequence_length)
        optimizer = AdamW(model.parameters(), lr=_LEARNING_RATE)
        weight_bytes = sum(parameter.nbytes for parameter in model.parameters())
        _check_output(output, weight_bytes * (1 + _COPIES_IN_CHECKPOINT * _checkpoints_to_fit(job)))
        sample = list(itertools.islice(_batches(job, tokenizer, engine.device, 0), _SAMPLE_SEQUENCES))
        print(
            f"Fine-tuning {job.model} on {engine.device}: {format_size(weight_bytes)} of weights.", flush=True
        )

        checkpoints = Checkpoints(engine, model, optimizer, output, text_checksum, job.sequence_length)
        if job.resume:
            position = checkpoints.load(job.steps)
            print(f"Resuming after step {position.step}.", flush=True)
        else:
            position = Position(step=0, loss_before=_loss_on(model, sample))
            torch.manual_seed(0)
        if job.learning_rate is not None:
            optimizer.param_groups[0]["lr"] = job.learning_rate
        batches = _batches(job, tokenizer, engine.device, position.step)
        with StopRequest() as stop:
            if _train(job, checkpoints, position, batches, stop):
                print(
                    f"Stopped after step {position.step}, and saved a checkpoint. "
                    f"To go on, repeat the command with --resume --output {shlex.quote(str(output))}"
                )
                return stop.exit_status
            loss_after = _loss_on(model, sample)
            _save(model, tokenizer, output)
        stats = engine.stats()
    print(
        f"Loss on a sample of the training text: {position.loss_before:.3f} before, {loss_after:.3f} after."
    )
    print(
        f"Peak memory: {format_size(peak_resident_bytes())} for the whole process. Training state: "
        f"{format_size(_COPIES_IN_TRAINING_STATE * weight_bytes)}."
    )
    print(f"Disk: {format_size(stats.bytes_read)} read, {format_size(stats.bytes_written)} written.")
    print(f"Saved to {output}")
    return 0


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


def _batches(job: Job, tokenizer: Any, device: torch.device, skipped: int) -> Iterator[torch.Tensor]:
    def encode(text: str) -> list[int]:
        tokens: list[int] = tokenizer.encode(
            text, add_special_tokens=False, split_special_tokens=True, verbose=False
        )
        return tokens

    remaining = itertools.islice(sequences(job.data, encode, job.sequence_length), skipped, None)
    return (torch.tensor([tokens]).to(device) for tokens in remaining)


@torch.no_grad()
def _loss_on(model: Any, sample: Sequence[torch.Tensor]) -> float:
    model.eval()
    return sum(
        float(model(input_ids=tokens, labels=tokens, use_cache=False).loss) for tokens in sample
    ) / len(sample)


def _train(
    job: Job, checkpoints: Checkpoints, position: Position, batches: Iterator[torch.Tensor], stop: StopRequest
) -> bool:
    """Says whether it was asked to stop, and has saved a checkpoint for that."""
    checkpoints.model.train()
    with show_progress(job.steps, position.step) as report:
        while position.step < job.steps:
            position.step += 1
            figures = _step(
                checkpoints.engine, checkpoints.model, checkpoints.optimizer, next(batches), position.step
            )
            # Saving comes before printing, which fails if Ctrl-C has also ended the other side of a pipe.
            is_due = job.save_every and (position.step % job.save_every == 0 or position.step == job.steps)
            if is_due and not stop.is_made:
                try:
                    checkpoints.save(position)
                except CheckpointError as error:
                    print(f"offload: warning: {error} Training goes on.", file=sys.stderr)
            if is_stopping := stop.is_made:
                checkpoints.save(position)
            report(position.step, figures)
            if is_stopping:
                return True
    return False


def _step(engine: Engine, model: Any, optimizer: AdamW, tokens: torch.Tensor, step: int) -> str:
    began, before = time.perf_counter(), engine.stats()
    loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
    _check_finite("loss", loss, step)
    loss.backward()
    # Or the next checkpoint would replace a good one with weights that are NaN.
    _check_finite("gradient", torch.nn.utils.clip_grad_norm_(model.parameters(), _MAX_GRADIENT_NORM), step)
    optimizer.step()
    optimizer.zero_grad()
    seconds, after = time.perf_counter() - began, engine.stats()
    moved = after.bytes_read + after.bytes_written - before.bytes_read - before.bytes_written
    return (
        f"loss {loss.item():.3f}  {tokens.numel() / seconds:.0f} tokens/s  "
        f"RAM {format_size(sum(resident()))}  disk {format_size(moved / seconds)}/s"
    )


def _check_finite(what: str, value: torch.Tensor, step: int) -> None:
    if not math.isfinite(value.item()):
        raise OffloadError(f"The {what} became {value.item()} at step {step}. Try a lower --learning-rate.")


def _choose_output(job: Job) -> Path:
    if job.output is None:
        stem = f"{Path(job.model).expanduser().resolve().name}-finetuned"
        names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
        if not job.resume:
            return next(Path(name) for name in names if not os.path.lexists(name))
        found = [path for path in sorted(Path().glob(f"{glob.escape(stem)}*")) if has_checkpoint(path)]
        if len(found) != 1:
            seen = f"{', '.join(map(str, found))} each have one" if found else f"{stem} has none"
            raise ConfigError(
                f"--resume needs a checkpoint, and {seen}. Name the run's folder with --output."
            )
        return found[0]
    output = job.output.expanduser()
    if job.resume and not has_checkpoint(output):
        raise ConfigError(f"{output} has no checkpoint to resume. Check --output, or leave out --resume.")
    if not job.resume and has_checkpoint(output):
        raise ConfigError(
            f"{output} holds the checkpoint of an earlier run. Add --resume, or give --output another folder."
        )
    return output


def _checkpoints_to_fit(job: Job) -> int:
    """An old checkpoint stays until the new one is whole."""
    if job.save_every is None:
        return 0
    return 1 if job.resume or job.save_every >= job.steps else 2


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
