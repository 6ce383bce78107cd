"""`offload generate`: transformers' own `generate`, on a paged model."""

import logging
import time
from array import array
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import transformers

from offload_core import Engine
from offload_core._cli import lora, models
from offload_core._cli.data.tokens import Encoder
from offload_core._cli.display import Reporter, printable
from offload_core._cli.generate.answers import writing_answers
from offload_core._cli.generate.batches import Decoder
from offload_core._cli.generate.prompts import Prompt, read_prompts
from offload_core._cli.jobs import Generate
from offload_core._cli.stdout import results
from offload_core._errors import ConfigError

logger = logging.getLogger(__name__)

# Below this, sampling would take the likeliest token too, unless the division overflowed.
_GREEDY_TEMPERATURE = 1e-20


def run(job: Generate) -> None:
    prompts = read_prompts(job)
    is_single = len(job.prompt or ()) == 1 and job.output is None
    streams = is_single and not job.as_json
    with (
        writing_answers(job.output, job.prompts or ()) as write,
        Engine(**job.engine_options(), distributed=False) as engine,
        lora.model_under(job.model) as base,
    ):
        if has_adapter := lora.has_adapter(job.model):
            lora.require_peft()
        config = models.load_config(base)
        encoder, context = Encoder(models.load_tokenizer(base, config)), models.context_length(config)
        encoded = [_encode(job, encoder, prompt, context) for prompt in prompts]
        model = models.load_model(engine, base, config, job.dtype, job.quantize)
        if has_adapter:
            model = engine.offload(lora.load_adapter(model, job.model))
        streamer = _Streamer(encoder.tokenizer, skip_prompt=True, skip_special_tokens=True)
        decoder = Decoder(
            model=model.eval(),
            device=engine.device,
            context=context,
            max_new_tokens=job.max_new_tokens,
            ends=_end_tokens(model, encoder.tokenizer),
            options={"streamer": streamer if streams else None, **_sampling(job)},
        )
        torch.seed() if job.seed is None else torch.manual_seed(job.seed)
        answers = _answers(engine, decoder, encoder, encoded, job.batch_size)
        reporter = Reporter(as_json=job.as_json, is_silent=job.output is None)
        with reporter.counting("prompt", len(prompts)) as count:
            for index, (prompt, answer) in enumerate(zip(prompts, answers, strict=True)):
                added = len(answer["tokens"])
                if answer["finish_reason"] == "length" and added < job.max_new_tokens:
                    logger.warning(
                        "%sThe model's context is full, so it could add only %d tokens.", prompt.place, added
                    )
                if not streams:
                    write(answer if is_single else {"index": index, **prompt.echo(), **answer})
                if (index + 1) % job.batch_size == 0 or index + 1 == len(prompts):
                    count(index + 1, f"{answer['seconds']:.1f} s", seconds=answer["seconds"])


def _encode(job: Generate, encoder: Encoder, prompt: Prompt, context: int | None) -> Sequence[int]:
    try:
        tokens = prompt.encode(job, encoder)
    except ConfigError as error:
        raise ConfigError(f"{prompt.place}{error}") from error
    if not tokens:
        raise ConfigError(f"{prompt.place}The tokenizer makes no tokens of the prompt. Give it some text.")
    if context is not None and len(tokens) >= context:
        raise ConfigError(
            f"{prompt.place}The prompt has {len(tokens)} tokens, and this model takes {context} in all. Shorten it."
        )
    return array("i", tokens)  # a list would take nine times the memory


def _answers(
    engine: Engine, decoder: Decoder, encoder: Encoder, prompts: Sequence[Sequence[int]], batch_size: int
) -> Iterator[dict[str, Any]]:
    began = time.perf_counter()
    for start in range(0, len(prompts), batch_size):
        batch = [list(prompt) for prompt in prompts[start : start + batch_size]]
        answers = decoder.answer(batch)
        so_far = {"seconds": time.perf_counter() - began, "bytes_read": engine.stats().bytes_read}
        for prompt, tokens in zip(batch, answers, strict=True):
            yield {
                "text": encoder.tokenizer.decode(tokens, skip_special_tokens=True),
                "tokens": tokens,
                "prompt_tokens": len(prompt),
                "finish_reason": "stop" if tokens[-1] in decoder.ends else "length",
                **so_far,
            }


def _end_tokens(model: Any, tokenizer: Any) -> list[int]:
    """The model's own, and the one that `offload finetune` teaches it to end with."""
    own = model.generation_config.eos_token_id
    ends = [*(own if isinstance(own, list) else [own]), tokenizer.eos_token_id]
    return [token for token in dict.fromkeys(ends) if token is not None]


def _sampling(job: Generate) -> dict[str, Any]:
    """All of these are given, because the model's generation config may have its own."""
    if job.temperature < _GREEDY_TEMPERATURE:
        return {"do_sample": False, "temperature": None, "top_p": None, "top_k": None}
    return {"do_sample": True, "temperature": job.temperature, "top_p": job.top_p, "top_k": 0}


class _Streamer(transformers.TextStreamer):
    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        out = results()
        print(printable(text) if out.isatty() else text, end="\n" if stream_end else "", file=out, flush=True)
