"""`offload finetune`: checks its inputs, trains, and saves."""

import contextlib
import itertools
import logging
import math
import shlex
import time
from collections.abc import Iterator
from pathlib import Path

import torch

from offload_core import AdamW, CheckpointError, Engine, StorageError
from offload_core._cli import destination, lora, merge, models, quantization
from offload_core._cli.data.dataset import Dataset, batched
from offload_core._cli.data.splits import Split
from offload_core._cli.data.tokens import Encoder, Example
from offload_core._cli.display import Reporter
from offload_core._cli.finetune.curves import Curves
from offload_core._cli.finetune.group import Group, assemble
from offload_core._cli.finetune.resuming import Checkpoints, Position, check_settings, settings_of
from offload_core._cli.finetune.stopping import StopRequest
from offload_core._cli.finetune.training import Trainer, check_finite
from offload_core._cli.footprint import Footprint
from offload_core._cli.jobs import Finetune, Merge
from offload_core._cli.saving import check_saveable, save_result
from offload_core._process import peak_resident_bytes, resident
from offload_core._sizes import format_size

logger = logging.getLogger(__name__)

_SAMPLE_SEQUENCES = 4
_CURVES = {"loss": "train/loss", "gradient_norm": "train/grad_norm", "learning_rate": "train/learning_rate"}
_NO_DATA = "with no --data, it is Python's language reference"
_LEARNING_RATE, _LORA_LEARNING_RATE = 5e-5, 2e-4


def run(job: Finetune) -> int:
    """Returns the exit status."""
    with assemble() as group:
        output = group.leader(lambda: destination.choose_output(job))
        curves = group.each(lambda: Curves(job.logging_dir if group.is_leader else None))
        with (
            Engine(**job.engine_options(), partition_weights=not job.whole_weights) as engine,
            contextlib.closing(curves),
        ):
            status = _Run(job, group, curves, engine, output).carry_out()
    if job.merge and group.is_leader and not status:
        shared = {**job.storage_options(), "dtype": job.dtype, "as_json": job.as_json}
        merge.run(Merge(adapter=str(output), output=output / destination.MERGED, **shared))
    return status


class _Run:
    def __init__(self, job: Finetune, group: Group, curves: Curves, engine: Engine, output: Path) -> None:
        self.job, self.group, self.curves, self.engine, self.output = job, group, curves, engine, output
        self.reporter = Reporter(as_json=job.as_json, is_silent=not group.is_leader)
        self.examples_per_step = job.batch_size * job.accumulate * group.size
        self.weights_only: Path | None = None  # where a stopped run went that had no room for a checkpoint
        group.each(self._read_inputs)
        group.agree(
            self.settings, "The ranks have different options, data or tokenizers. Give each the same."
        )
        if job.resume:
            group.leader(lambda: check_settings(output, self.settings))
            group.leader(lambda: destination.refuse_mixture(output, job.trains_adapter))
        self._load_model()
        self._check_room()

    def _read_inputs(self) -> None:
        job = self.job
        self.config = models.config_to_train(job)
        if job.merge:
            quantization.refuse_merging(job.model, self.config)
        self.tokenizer = models.load_tokenizer(lora.tokenizer_source(job.model, job.adapter), self.config)
        encoder = Encoder(self.tokenizer)
        source = _source(job, job.data, job.dataset_train_split)
        held_out = _source(job, job.eval_data, job.dataset_test_split)
        self.reporter.announce(f"Checking the data: {source or _NO_DATA}.")
        self.data = Dataset(source, job.data_format, encoder, job.sequence_length)
        self.held_out = Dataset(held_out, job.data_format, encoder, job.sequence_length) if held_out else None
        self.sample = list(itertools.islice(self.data.shuffled(job.seed), _SAMPLE_SEQUENCES))
        self.settings = settings_of(
            job, self.group.size, data=self.data.checksum, tokenizer=encoder.checksum()
        )
        self.steps = job.steps or 0
        if job.epochs:
            self.reporter.announce("Counting the sequences of an epoch.")
            per_epoch = sum(1 for _ in batched(self.data.in_order(), self.examples_per_step))
            self.steps = max(math.ceil(round(job.epochs * per_epoch, 6)), 1)  # 1.1 * 10 is a little above 11

    def _load_model(self) -> None:
        job, group, engine = self.job, self.group, self.engine
        self.reporter.announce("Loading the model.")
        is_replaced = group.leader(lambda: destination.replaces_its_model(job.model, self.output))
        loaded = models.load_model(
            engine, job.model, self.config, job.dtype, job.quantize, is_trained=True, is_replaced=is_replaced
        )
        if job.merge or not job.trains_adapter:
            group.leader(lambda: check_saveable(job.model, loaded))
        loaded_bytes = quantization.stored_bytes(loaded)  # while packed weights still show as such
        torch.manual_seed(job.seed)
        self.model = engine.offload(group.each(lambda: models.prepare(loaded, job, job.adapter)))
        self.has_embeddings = job.adapter is not None and lora.has_embeddings(self.model, job.adapter)
        self.footprint = Footprint.of(self.model.parameters())
        if job.trains_adapter:
            self.footprint = self.footprint._replace(frozen=loaded_bytes)
        trained = [weight for weight in self.model.parameters() if weight.requires_grad]
        rate = _LORA_LEARNING_RATE if job.trains_adapter else _LEARNING_RATE
        optimizer = AdamW(trained, lr=rate, weight_decay=job.weight_decay)
        self.trainer = Trainer(self.model, optimizer, engine.device, job, group, self.steps)
        self.checkpoints = Checkpoints(engine, self.model, optimizer, group, self.output, self.settings)

    def _check_room(self) -> None:
        job, footprint = self.job, self.footprint
        with contextlib.suppress(StorageError):  # the result is saved by way of the swap file, or else of RAM
            self.engine._pager.reserve_for_mappings(footprint.trained // self.group.size)
        merged_bytes = footprint.frozen * job.merge
        if job.merge and job.quantize:  # the adapter goes into the weights as they were saved
            unpacked = models.build_without_weights(self.config, job.dtype)
            merged_bytes = Footprint.of(unpacked.parameters()).weights
        self.group.leader(
            lambda: destination.check_room(job, self.steps, self.output, footprint, merged_bytes)
        )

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
        job, footprint, held_out = self.job, self.footprint, self.held_out
        ranks = f", in {self.group.size} ranks" if self.group.size > 1 else ""
        adapter = f", {format_size(footprint.trained)} of them in the adapter" if job.trains_adapter else ""
        self.reporter.tell(
            "start",
            f"Fine-tuning {job.model} on {self.engine.device}{ranks}: "
            f"{format_size(footprint.weights)} of weights{adapter}.",
            model=job.model,
            device=str(self.engine.device),
            ranks=self.group.size,
            steps=self.steps,
            weight_bytes=footprint.weights,
            trained_bytes=footprint.trained,
        )
        if job.resume:
            self.reporter.announce("Loading the checkpoint.")
            position = self.checkpoints.load(self.steps)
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
        job, held_out, total = self.job, self.held_out, self.steps
        steps = self.data.steps(job.seed, self.examples_per_step, ends_epochs=job.steps is None)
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
        options = {"is_adapter": self.job.trains_adapter, "with_embeddings": self.has_embeddings}
        self.group.leader(lambda: save_result(self.model, self.tokenizer, folder, **options))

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
        self.curves.add(number, {tag: getattr(step, name) for name, tag in _CURVES.items()})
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
        if (held_out := self.held_out) is not None:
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


def _source(job: Finetune, files: list[Path] | None, split: str | None) -> Path | Split | None:
    if files:
        return files[0]
    return (
        Split(job.dataset_name, job.dataset_config, split) if job.dataset_name and split is not None else None
    )


class _StoppedError(Exception):
    """A signal came during an evaluation, which may be too long to wait for."""


def _until_stopped(examples: Iterator[Example], stop: StopRequest) -> Iterator[Example]:
    for example in examples:
        if stop.agreed_status():
            raise _StoppedError
        yield example
