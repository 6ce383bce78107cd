"""`offload finetune`: checks its inputs, trains, and saves."""

import contextlib
import dataclasses
import itertools
import logging
import math
import shlex
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from offload_core import AdamW, CheckpointError, Engine, StorageError
from offload_core._cli import destination, lora, merging, models, quantization
from offload_core._cli.data.dataset import Dataset, batched
from offload_core._cli.data.tokens import Encoder, Example
from offload_core._cli.display import Reporter
from offload_core._cli.finetuning.curves import Curves
from offload_core._cli.finetuning.group import Group, assemble
from offload_core._cli.finetuning.resuming import Checkpoints, Position, check_settings, settings_of
from offload_core._cli.finetuning.stopping import StopRequest
from offload_core._cli.finetuning.training import Trainer, check_finite
from offload_core._cli.footprint import Footprint
from offload_core._cli.jobs import Finetuning, Merging
from offload_core._cli.machine import open_engine
from offload_core._cli.saving import check_saveable, save_result
from offload_core._process import peak_resident_bytes, resident
from offload_core._sizes import format_size

logger = logging.getLogger(__name__)

_SAMPLE_SEQUENCES = 4
_LEARNING_RATE, _LORA_LEARNING_RATE = 5e-5, 2e-4


class _Inputs(NamedTuple):
    config: Any
    tokenizer: Any
    data: Dataset
    held_out: Dataset | None
    settings: dict[str, Any]
    steps: int


def run(job: Finetuning) -> int:
    """Returns the exit status."""
    with assemble() as group:
        reporter = Reporter(as_json=job.as_json, is_silent=not group.is_leader)
        output = group.leader(lambda: destination.choose_output(job))
        curves = group.each(lambda: Curves(job.logging_dir if group.is_leader else None))
        with (
            open_engine(job.resources, partition_weights=job.partition_weights) as engine,
            contextlib.closing(curves),
        ):
            job, config = group.each(lambda: _read_config(job))
            inputs = group.each(lambda: _read_inputs(job, config, group, reporter))
            group.agree(
                inputs.settings, "The ranks have different options, data or tokenizers. Give each the same."
            )
            if job.resume:
                group.leader(lambda: check_settings(output, inputs.settings))
                group.leader(lambda: destination.refuse_mixture(output, job.trains_adapter))
            status = _Run(job, group, reporter, curves, engine, inputs, output).carry_out()
    if job.merge and group.is_leader and not status:
        merged = output / destination.MERGED
        merging.run(
            Merging(
                adapter=str(output),
                resources=job.resources,
                dtype=job.recipe.dtype,
                output=merged,
                as_json=job.as_json,
            )
        )
    return status


def _read_config(job: Finetuning) -> tuple[Finetuning, Any]:
    config = models.load_config(job.model)
    recipe = models.settle_recipe(job.model, config, job.recipe, trains_adapter=job.trains_adapter)
    if job.merge:
        quantization.refuse_merging(job.model, config)
    return dataclasses.replace(job, recipe=recipe), config


def _read_inputs(job: Finetuning, config: Any, group: Group, reporter: Reporter) -> _Inputs:
    encoder = Encoder(models.load_tokenizer(lora.tokenizer_source(job.model, job.adapter), config))
    reading = job.data_format, encoder, job.recipe.sequence_length
    source = job.data or "with no --data, it is Python's language reference"
    reporter.announce(f"Checking the data: {source}.")
    data = Dataset(job.data, *reading)
    held_out = None if job.eval_data is None else Dataset(job.eval_data, *reading)
    settings = settings_of(job, ranks=group.size, data=data.checksum, tokenizer=encoder.checksum())
    if (steps := job.steps) is None:
        assert job.epochs
        reporter.announce("Counting the sequences of an epoch.")
        steps_per_epoch = sum(1 for _ in batched(data.in_order(), _examples_per_step(job, group)))
        steps = max(math.ceil(round(job.epochs * steps_per_epoch, 6)), 1)  # 1.1 * 10 is a little above 11
    return _Inputs(config, encoder.tokenizer, data, held_out, settings, steps)


def _examples_per_step(job: Finetuning, group: Group) -> int:
    return job.recipe.batch_size * job.recipe.accumulate * group.size


class _Run:
    def __init__(
        self,
        job: Finetuning,
        group: Group,
        reporter: Reporter,
        curves: Curves,
        engine: Engine,
        inputs: _Inputs,
        output: Path,
    ) -> None:
        self.job, self.group, self.engine, self.inputs, self.output = job, group, engine, inputs, output
        self.reporter, self.curves, self.is_adapter = reporter, curves, job.trains_adapter
        reporter.announce("Loading the model.")
        is_replaced = group.leader(lambda: destination.replaces_its_model(job.model, output))
        loaded = models.load_model(
            engine,
            job.model,
            inputs.config,
            job.recipe.dtype,
            job.recipe.quantize,
            is_trained=True,
            is_replaced=is_replaced,
        )
        if job.merge or not self.is_adapter:
            group.leader(lambda: check_saveable(job.model, loaded))
        loaded_bytes = quantization.stored_bytes(loaded)  # while packed weights still show as such
        torch.manual_seed(job.seed)
        self.model = engine.offload(group.each(lambda: models.prepare(loaded, job.recipe, job.adapter)))
        self.has_embeddings = job.adapter is not None and lora.has_embeddings(self.model, job.adapter)
        trained = [weight for weight in self.model.parameters() if weight.requires_grad]
        rate = _LORA_LEARNING_RATE if self.is_adapter else _LEARNING_RATE
        optimizer = AdamW(trained, lr=rate, weight_decay=job.optimization.weight_decay)
        self.footprint = Footprint.of(self.model.parameters())
        if self.is_adapter:
            self.footprint = self.footprint._replace(frozen=loaded_bytes)
        with contextlib.suppress(StorageError):  # the result is saved by way of the swap file, or else of RAM
            engine._pager.reserve_for_mappings(self.footprint.trained // group.size)
        merged_bytes = self.footprint.frozen * job.merge
        if job.merge and job.recipe.quantize:  # the adapter goes into the weights as they were saved
            unpacked = models.build_without_weights(inputs.config, job.recipe.dtype)
            merged_bytes = Footprint.of(unpacked.parameters()).weights
        group.leader(lambda: destination.check_room(job, inputs.steps, output, self.footprint, merged_bytes))
        self.trainer = Trainer(
            self.model, optimizer, engine.device, job.recipe, group, job.optimization, inputs.steps
        )
        self.checkpoints = Checkpoints(engine, self.model, optimizer, group, output, inputs.settings)
        self.sample = list(itertools.islice(inputs.data.shuffled(job.seed), _SAMPLE_SEQUENCES))
        self.weights_only: Path | None = None  # where a stopped run went that had no room for a checkpoint

    def carry_out(self) -> int:
        position = self._begin()
        with StopRequest(self.group) as stop:
            if status := self._train(position, stop):
                self._tell_of_stop(position.step)
                self.group.gather(None)  # torchrun ends the leader as soon as another rank exits
                return status
            loss_after = self.trainer.evaluate(self.sample)
            # No later step has seen what the last one did to the weights.
            self.group.each(lambda: check_finite(position.step, loss=loss_after))
            self.reporter.announce("Saving the result.")
            self._save_result(self.output)
        self._sum_up(position, loss_after)
        return 0

    def _begin(self) -> Position:
        job, footprint, held_out = self.job, self.footprint, self.inputs.held_out
        ranks = f", in {self.group.size} ranks" if self.group.size > 1 else ""
        adapter = f", {format_size(footprint.trained)} of them in the adapter" if self.is_adapter else ""
        self.reporter.tell(
            "start",
            f"Fine-tuning {job.model} on {self.engine.device}{ranks}: "
            f"{format_size(footprint.weights)} of weights{adapter}.",
            model=job.model,
            device=str(self.engine.device),
            ranks=self.group.size,
            steps=self.inputs.steps,
            weight_bytes=footprint.weights,
            trained_bytes=footprint.trained,
        )
        if job.resume:
            self.reporter.announce("Loading the checkpoint.")
            position = self.checkpoints.load(self.inputs.steps)
            self.group.leader(lambda: self.curves.start(position.step))
            self.reporter.tell("resume", f"Resuming after step {position.step}.", step=position.step)
            if self.checkpoints.ranks_changed:  # or all would go on from rank 0's generator
                torch.manual_seed(job.seed + position.step * self.group.size + self.group.rank)
        else:
            self.group.leader(lambda: self.curves.start(None))
            position = Position(step=0, loss_before=self.trainer.evaluate(self.sample), eval_loss_before={})
            if held_out is not None:
                position.eval_loss_before[held_out.checksum] = self._evaluate(0, held_out.in_order())
            torch.manual_seed(job.seed + self.group.rank)
        if job.learning_rate is not None:
            self.trainer.optimizer.param_groups[0]["lr"] = job.learning_rate
        return position

    def _train(self, position: Position, stop: StopRequest) -> int:
        """Returns an exit status if it was asked to stop, and has saved the run for that."""
        job, held_out, total = self.job, self.inputs.held_out, self.inputs.steps
        steps = self.inputs.data.steps(
            job.seed, _examples_per_step(job, self.group), ends_epochs=job.steps is None
        )
        with self.reporter.counting("step", total, position.step) as report:
            for examples in itertools.islice(steps, position.step, total):
                position.step += 1
                is_last = position.step == total
                text, figures = self._step(examples, position.step)
                # Saving comes before printing, which fails if Ctrl-C has also ended the other side of a pipe.
                if job.save_every and (is_last or position.step % job.save_every == 0):
                    try:
                        self.checkpoints.save(position)
                    except CheckpointError as error:
                        logger.warning("%s Training goes on.", error)
                if status := stop.agreed_status():
                    self._save_to_stop(position)
                report(position.step, text, **figures)
                is_due = job.eval_every and position.step % job.eval_every == 0 and not is_last
                if is_due and held_out and not status:
                    try:
                        self._evaluate(position.step, _until_stopped(held_out.in_order(), stop))
                    except _StoppedError:
                        status = stop.agreed_status()
                        self._save_to_stop(position)
                if status:
                    return status
        return 0

    def _save_result(self, folder: Path) -> None:
        self.group.leader(
            lambda: save_result(
                self.model,
                self.inputs.tokenizer,
                folder,
                is_adapter=self.is_adapter,
                with_embeddings=self.has_embeddings,
            )
        )

    def _save_to_stop(self, position: Position) -> None:
        try:
            self.checkpoints.save(position)
        except CheckpointError as error:
            # Apart, since a run that was cut short must neither replace a model nor pass for a result.
            self.weights_only = self.output / f"step-{position.step}"
            logger.warning("%s Saving the weights alone.", error)
            self._save_result(self.weights_only)

    def _tell_of_stop(self, step: int) -> None:
        saved = (
            "a checkpoint. To go on, repeat the command with --resume --output "
            f"{shlex.quote(str(self.output))}"
            if self.weights_only is None
            else f"its weights, without the optimizer's state, to {self.weights_only}"
        )
        self.reporter.tell(
            "stopped",
            f"Stopped after step {step}, and saved {saved}",
            step=step,
            output=str(self.weights_only or self.output),
            resumable=self.weights_only is None,
        )

    def _step(self, examples: list[Example], number: int) -> tuple[str, dict[str, float]]:
        began, before = time.perf_counter(), self.engine.stats()
        step = self.trainer.step(examples, number)
        seconds, after, ram_bytes = time.perf_counter() - began, self.engine.stats(), sum(resident())
        self.curves.add(
            number,
            {
                "train/loss": step.loss,
                "train/grad_norm": step.gradient_norm,
                "train/learning_rate": step.learning_rate,
            },
        )
        traffic = {name: after[name] - before[name] for name in ("bytes_read", "bytes_written")}
        text = (
            f"loss {step.loss:.3f}  {step.tokens / seconds:.0f} tokens/s  "
            f"RAM {format_size(ram_bytes)}  disk {format_size(sum(traffic.values()) / seconds)}/s"
        )
        return text, {**step._asdict(), "seconds": seconds, "ram_bytes": ram_bytes, **traffic}

    def _evaluate(self, step: int, examples: Iterator[Example]) -> float:
        self.reporter.announce("Evaluating on the held-out data.")
        loss = self.trainer.evaluate(examples)
        self.curves.add(step, {"eval/loss": loss})
        self.reporter.tell("evaluation", f"Held-out loss after step {step}: {loss:.3f}", step=step, loss=loss)
        return loss

    def _sum_up(self, position: Position, loss_after: float) -> None:
        lines = [
            f"Loss on a sample of the training text: {position.loss_before:.3f} before, {loss_after:.3f} after."
        ]
        eval_before = eval_after = None
        if (held_out := self.inputs.held_out) is not None:
            eval_before = position.eval_loss_before.get(held_out.checksum)
            eval_after = self._evaluate(position.step, held_out.in_order())
            if eval_before is not None:
                lines.append(f"Loss on the held-out data: {eval_before:.3f} before, {eval_after:.3f} after.")
        stats, peak_bytes = self.engine.stats(), peak_resident_bytes()
        whose = "the whole process" if self.group.size == 1 else "rank 0"
        lines += [
            f"Peak memory: {format_size(peak_bytes)} for {whose}. "
            f"Training state: {format_size(self.footprint.training_state)}.",
            f"Disk: {format_size(stats.bytes_read)} read, {format_size(stats.bytes_written)} written.",
            f"Saved to {self.output}",
        ]
        self.reporter.tell(
            "done",
            "\n".join(lines),
            step=position.step,
            output=str(self.output),
            loss_before=position.loss_before,
            loss_after=loss_after,
            eval_loss_before=eval_before,
            eval_loss_after=eval_after,
            peak_ram_bytes=peak_bytes,
            swap_bytes=stats.swap_bytes,
            bytes_read=stats.bytes_read,
            bytes_written=stats.bytes_written,
        )


class _StoppedError(Exception):
    """A signal came during an evaluation, which may be too long to wait for."""


def _until_stopped(examples: Iterator[Example], stop: StopRequest) -> Iterator[Example]:
    for example in examples:
        if stop.agreed_status():
            raise _StoppedError
        yield example
