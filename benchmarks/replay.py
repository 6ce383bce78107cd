"""Replays the commands of a trace from sim on a virtual clock, with a machine's rates."""

import dataclasses
import math
from collections import Counter, defaultdict, deque
from typing import NamedTuple

KERNELS = ("kernel", "product", "fp32 product", "attention")
COPIES = ("upload", "download")
_OWN_LANES = (*COPIES, "collective")
HOST_WAITS = ("synchronize event", "synchronize stream", "synchronize device")
_OPPOSITE = {"upload": "download", "download": "upload"}


class Span(NamedTuple):
    """The lanes are compute, upload, download, collective; stall, of the compute stream; host wait; and phase."""

    lane: str
    name: str
    start: float
    stop: float
    nbytes: int = 0


@dataclasses.dataclass
class Replay:
    seconds: float
    launch_seconds: float  # the launching thread's own work, without its waits
    host_waits: Counter  # by what asked for them
    calls: int
    spans: list[Span]

    def busy_seconds(self, lane, start=0.0, stop=math.inf, name=None):
        return sum(
            max(min(span.stop, stop) - max(span.start, start), 0.0)
            for span in self.spans
            if span.lane == lane and name in (None, span.name)
        )

    def nbytes(self, lane):
        return sum(span.nbytes for span in self.spans if span.lane == lane)


def replay(commands, machine):
    """The device is idle at first, and the clock stops when it is idle again."""
    device = _Device(machine)
    now = launch_seconds = 0.0
    for command in commands:
        spent = command.calls * machine.call_seconds + _host_seconds(command, machine)
        now += spent
        launch_seconds += spent
        if command.kind in HOST_WAITS:
            now = device.wait_on_host(command, now)
        elif command.kind in (*KERNELS, *_OWN_LANES, "record", "wait", "mark"):
            now = device.enqueue(command, now)
    now = device.finish(now)
    waits = Counter(command.name for command in commands if command.kind in HOST_WAITS)
    return Replay(now, launch_seconds, waits, sum(command.calls for command in commands), device.spans)


def _host_seconds(command, machine):
    match command.kind:
        case "kernel":
            return machine.launch_seconds
        case "product" | "fp32 product" | "attention":
            return machine.product_launch_seconds
        case "upload" | "download":
            return machine.stream_copy_seconds if command.name == "Stream.copy" else machine.launch_seconds
        case "collective":
            return machine.launch_seconds + machine.round_trip_seconds * math.log2(machine.gpus)
        case "host op":
            return machine.op_seconds + command.nbytes / machine.host_memory_rate
        case "pin":
            return command.nbytes / machine.pinning_rate
        case "allocate" | "view":
            return machine.op_seconds
        case "record":
            return machine.record_seconds
        case "current stream":
            return machine.current_stream_seconds
        case "mark":
            return 0.0
        case kind if kind in ("wait", "query", *HOST_WAITS):
            return machine.wait_seconds
    raise ValueError(f"no cost is known for {command}")


def _seconds_alone(command, machine):
    if command.kind == "collective":
        return machine.start_seconds + _ring_seconds(command, machine)
    if command.kind in COPIES:
        rate = machine.unpinned_rate if command.name == "unpinned" else machine.one_way_rate
        if machine.drive_rates and command.name == "Stream.copy":
            rate = machine.drive_rates[command.kind == "download"]
        return machine.start_seconds + command.nbytes / rate
    rates = {"fp32 product": machine.fp32_product_rate, "attention": machine.attention_rate}
    arithmetic = command.flops / rates.get(command.kind, machine.product_rate)
    return machine.start_seconds + max(arithmetic, command.nbytes / machine.device_memory_rate)


def _ring_seconds(command, machine):
    rate = machine.nvlink_rate
    if machine.gpus > machine.gpus_per_host:
        rate = min(rate, machine.network_rate)
    hops = (machine.gpus - 1) * (2 if command.name == "all_reduce" else 1)
    return hops * (machine.hop_seconds + command.nbytes / machine.gpus / rate)


@dataclasses.dataclass
class _Stream:
    queue: deque = dataclasses.field(default_factory=deque)  # of commands, each with when it was issued
    launches: int = 0  # the kernels and copies in the queue
    lane: str = "compute"  # of the work that it runs, or last ran
    started: float = 0.0
    left: float | None = None  # of the running work, in seconds if it ran alone


class _Device:
    """It runs only while the host is blocked, and so never passes a time at which more could be issued."""

    def __init__(self, machine):
        self.spans = []
        self._machine = machine
        self._now = 0.0
        self._streams = defaultdict(_Stream, {0: _Stream()})
        self._pending = {}  # the stream of each event that is not done
        self._marks = []

    def enqueue(self, command, now):
        """Returns when the host goes on."""
        stream = self._streams[command.stream]
        if command.kind == "record":
            self._pending[command.event] = stream
        elif command.kind not in ("wait", "mark"):
            now = self._block("full queue", now, lambda: stream.launches < self._machine.queue_length)
            stream.launches += 1
        stream.queue.append((command, now))
        return now

    def wait_on_host(self, command, now):
        if command.kind == "synchronize event":
            return self._block(command.name, now, lambda: command.event not in self._pending)
        if command.kind == "synchronize stream":
            return self._block(command.name, now, lambda: not self._streams[command.stream].queue)
        return self._block(command.name, now, self._is_idle)

    def finish(self, now):
        now = self._block("end", now, self._is_idle)
        self._stall(now)
        for (name, start), (_, stop) in zip(self._marks, [*self._marks[1:], (None, now)], strict=False):
            self.spans.append(Span("phase", name, start, stop))
        return now

    def _is_idle(self):
        return not any(stream.queue for stream in self._streams.values())

    def _block(self, name, now, until):
        while not until():
            if not any([self._begin(stream) for stream in self._streams.values()]):  # noqa: C419
                self._advance()
        if self._now > now:
            self.spans.append(Span("host wait", name, now, self._now))
        return max(now, self._now)

    def _begin(self, stream):
        """Take up the stream's next command, and say whether that was possible."""
        if stream.left is not None or not stream.queue:
            return False
        command, issued = stream.queue[0]
        if issued > self._now or (command.kind == "wait" and command.event in self._pending):
            return False
        if command.kind in ("record", "wait", "mark"):
            stream.queue.popleft()
            if command.kind == "record":
                del self._pending[command.event]
            elif command.kind == "mark":
                self._marks.append((command.name, self._now))
        else:
            stream.lane = command.kind if command.kind in _OWN_LANES else "compute"
            stream.started, stream.left = self._now, _seconds_alone(command, self._machine)
        return True

    def _advance(self):
        """Go to the next moment at which some work ends or is issued."""
        streams = self._streams.values()
        running = [stream for stream in streams if stream.left is not None]
        lanes = [stream.lane for stream in running]
        duplex = (
            0.5 if self._machine.drive_rates else self._machine.both_ways_rate / self._machine.one_way_rate
        )
        speeds = [(duplex if _OPPOSITE.get(lane) in lanes else 1.0) / lanes.count(lane) for lane in lanes]
        ends = [self._now + stream.left / speed for stream, speed in zip(running, speeds, strict=True)]
        issues = [stream.queue[0][1] for stream in streams if stream.queue and stream.queue[0][1] > self._now]
        then = min(ends + issues)
        self._stall(then)
        for stream, speed, end in zip(running, speeds, ends, strict=True):
            stream.left -= (then - self._now) * speed
            if end <= then:
                command, _ = stream.queue.popleft()
                stream.left, stream.launches = None, stream.launches - 1
                self.spans.append(Span(stream.lane, command.name, stream.started, then, command.nbytes))
        self._now = then

    def _stall(self, until):
        """If the compute stream does nothing until then, follow its waits to what holds it up."""
        stream = self._streams[0]
        if stream.left is not None or until <= self._now:
            return
        while stream.left is None and stream.queue and stream.queue[0][1] <= self._now:
            stream = self._pending[stream.queue[0][0].event]
        cause, start = "host" if stream.left is None else stream.lane, self._now
        if self.spans and self.spans[-1][:2] == ("stall", cause) and self.spans[-1].stop == start:
            start = self.spans.pop().start
        self.spans.append(Span("stall", cause, start, until))
