"""Runs prompts of different lengths through `generate` together, so that each gets what it would alone."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

# Settings of a generation config that would count padding as text, or take a restart for the beginning or the end.
_POSITIONAL_SETTINGS = (
    "bad_words_ids begin_suppress_tokens encoder_no_repeat_ngram_size encoder_repetition_penalty "
    "exponential_decay_length_penalty forced_bos_token_id forced_eos_token_id guidance_scale min_length "
    "min_new_tokens no_repeat_ngram_size sequence_bias"
)


@dataclass(frozen=True, kw_only=True)
class Decoder:
    model: Any
    device: torch.device
    context: int | None
    max_new_tokens: int
    ends: list[int]
    options: dict[str, Any]  # for `generate`

    def answer(self, prompts: Sequence[list[int]]) -> list[list[int]]:
        """The new tokens of each, up to and with its end token."""
        answers: list[list[int]] = [[] for _ in prompts]
        groups: dict[int | None, list[int]] = {}
        for index, prompt in enumerate(prompts):
            groups.setdefault(None if self._may_pad(len(prompt)) else len(prompt), []).append(index)
        for active in groups.values():
            # A row cannot go on past the context, so when the longest is full, the others start again without it.
            while active:
                rows = [prompts[index] + answers[index] for index in active]
                count = min(self._room(prompts[index], answers[index]) for index in active)
                unfinished = []
                for index, tokens in zip(active, self._generate(rows, count), strict=True):
                    answers[index] += tokens
                    is_cut = len(tokens) == count and tokens[-1] not in self.ends
                    if is_cut and self._room(prompts[index], answers[index]):
                        unfinished.append(index)
                active = unfinished
        return answers

    def _room(self, prompt: list[int], answer: list[int]) -> int:
        limit = self.max_new_tokens
        return (limit if self.context is None else min(limit, self.context - len(prompt))) - len(answer)

    def _may_pad(self, length: int) -> bool:
        model = self.model
        if hasattr(model, "active_peft_config"):
            if model.active_peft_config.is_prompt_learning:  # its tokens would come before the padding
                return False
            model = model.get_base_model()
        # Beyond this length, such an embedding changes for the whole batch.
        rope = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
        short = (
            rope.get("original_max_position_embeddings", 0) if rope.get("rope_type") == "longrope" else None
        )
        return (
            (short is None or length + self.max_new_tokens <= short)
            and inspect.signature(model.forward).parameters.keys() >= {"attention_mask", "position_ids"}
            and not any(getattr(model.generation_config, name, None) for name in _POSITIONAL_SETTINGS.split())
        )

    def _generate(self, rows: list[list[int]], count: int) -> list[list[int]]:
        width = max(map(len, rows))
        # A repetition penalty sees through the mask, so the padding is a token that the row has anyway.
        inputs = torch.tensor([row[:1] * (width - len(row)) + row for row in rows])
        mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows])
        output = self.model.generate(
            input_ids=inputs.to(self.device),
            attention_mask=mask.to(self.device),
            max_new_tokens=count,
            eos_token_id=self.ends or None,
            pad_token_id=self.ends[0] if self.ends else None,
            num_beams=1,
            num_return_sequences=1,
            return_dict_in_generate=False,
            **self.options,
        )
        return [self._up_to_end(tokens) for tokens in output[:, width:].tolist()]

    def _up_to_end(self, tokens: list[int]) -> list[int]:
        return tokens[: next((n for n, token in enumerate(tokens, 1) if token in self.ends), len(tokens))]
