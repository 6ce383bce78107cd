"""The recorded order of uses, as a graph of what followed what. No I/O.

A use is told apart by its op, its bytes and the phase it ran in, so training, evaluation and
generation are separate paths through one graph, and any known use says where execution is.
The first batch after an optimizer step has edges of its own: it updates weights, and starts
the gradients that later batches add to.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Literal, NamedTuple

from offload_core._paging.block import Access, Forecast, Span

_DECAY = 0.9
# A branch that is taken less often than this is not worth its disk traffic.
_LIKELY_SHARE = 0.35
_MAX_SUCCESSORS = 8
_MAX_DETOUR_USES = 64
_MAX_USES = 1 << 17
_NEVER_READ_GAP = 1 << 40
_PLACE = operator.attrgetter("block.key", "start", "stop", "on_device")


class Pass(NamedTuple):
    kind: Literal["forward", "backward", "step"]
    of: Hashable = None  # which model or optimizer
    is_inference: bool = False


class Reach(NamedTuple):
    """A span, with its block named by key so that it outlives the block."""

    key: int
    start: int
    stop: int
    access: Access
    on_device: bool


class Use:
    def __init__(self, spans: Sequence[Span], is_boundary: bool) -> None:
        self.reaches = [Reach(s.block.key, s.start, s.stop, s.access, s.on_device) for s in spans]
        self.nbytes = sum(span.frame_bytes for span in spans if span.access is not Access.OVERWRITE)
        self.is_boundary = is_boundary  # a pass begins or ends here
        self.is_first_batch_after: bool | None = None  # if this changes it
        self.overwritten_keys = {span.block.key for span in spans if span.access is Access.OVERWRITE}
        self.tick = 0
        # By block key. A page that the span ends inside of has its own (True): the next tile needs it at once.
        self.forecasts: defaultdict[tuple[int, bool], Forecast] = defaultdict(Forecast)
        # By `Trace.is_first_batch`: what has followed it and how often of late, and the likeliest of those.
        self.successors: defaultdict[bool, dict[Use, float]] = defaultdict(dict)
        self.likely: dict[bool, Use | None] = {}

    def likely_successor(self, is_first_batch: bool) -> Use | None:
        return self.likely.get(is_first_batch if is_first_batch in self.likely else not is_first_batch)


class Trace:
    def __init__(self) -> None:
        self.tick = 0
        self.is_first_batch = True  # until a backward pass ends, and again after an optimizer step
        self._uses: dict[Hashable, Use] = {}
        self._previous: Use | None = None

    def record(self, label: Hashable, spans: Sequence[Span] = (), *, is_boundary: bool = False) -> Use:
        """Note a use, and learn how long it was since its bytes were last needed."""
        identity = (label, *map(_PLACE, spans))
        use = self._uses.get(identity)
        if use is None:
            if len(self._uses) >= _MAX_USES:
                self._prune()
            use = self._uses[identity] = Use(spans, is_boundary)
        self.tick = use.tick = now = self.tick + 1
        if self._previous is not None:
            self._note_successor(self._previous, use)
        self._previous = use
        for span in spans:
            block = span.block
            # On a device, an update makes a weight anew, so keeping the old one until then saves nothing.
            is_replaced = span.on_device and span.access is Access.OVERWRITE
            is_whole = span.on_device and len(span.pages) == len(block.pages)
            shared, cut = use.forecasts[block.key, False], use.forecasts[block.key, True]
            if is_whole and (last := block.forecast) is not None:
                last.gap = _NEVER_READ_GAP if is_replaced else now - last.tick
            else:
                if block.forecast is not None:
                    for page in block.pages:
                        page.forecast = block.forecast
                for page in span.pages:
                    if (last := page.forecast) is not None:
                        last.gap = _NEVER_READ_GAP if is_replaced else now - last.tick
                    page.forecast = shared if page.stop <= span.stop else cut
                    page.next_use_tick = now + page.forecast.gap
            shared.tick = cut.tick = now
            block.forecast = shared if is_whole else None
        return use

    def _prune(self) -> None:
        """Forget the older half. Only uses that never recur, like slices that depend on data, fill the table."""
        stale = set(sorted(self._uses.values(), key=lambda use: use.tick)[: len(self._uses) // 2])
        self._uses = {identity: use for identity, use in self._uses.items() if use not in stale}
        for use in self._uses.values():
            for is_first_batch, weights in use.successors.items():
                for other in stale.intersection(weights):
                    del weights[other]
                if use.likely[is_first_batch] in stale:
                    use.likely[is_first_batch] = None

    def _note_successor(self, use: Use, successor: Use) -> None:
        weights = use.successors[self.is_first_batch]
        for other in weights:
            weights[other] *= _DECAY
        weights[successor] = weights.get(successor, 0.0) + 1.0
        if len(weights) == 1:
            use.likely[self.is_first_batch] = successor
            return
        if len(weights) > _MAX_SUCCESSORS:
            del weights[min(weights, key=weights.__getitem__)]
        threshold = _LIKELY_SHARE * sum(weights.values())
        likely = sorted((other for other in weights if weights[other] >= threshold), key=weights.__getitem__)
        # A layer that is sometimes skipped leads on to the other branch, so it covers both.
        if len(likely) == 2 and self._leads_to(likely[0], likely[1], avoiding=use):
            likely.reverse()
        use.likely[self.is_first_batch] = likely[-1] if likely else None

    def _leads_to(self, start: Use, goal: Use, *, avoiding: Use) -> bool:
        use = start.likely_successor(self.is_first_batch)
        for _ in range(_MAX_DETOUR_USES):
            if use is None or use is goal or use is avoiding or use.is_boundary:
                break
            use = use.likely_successor(self.is_first_batch)
        return use is goal
