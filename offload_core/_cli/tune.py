"""`offload tune`: tries I/O settings on a disk, and keeps the defaults unless others are clearly faster."""

import json
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

from offload_core._cli.disk_speed import open_handle, probing
from offload_core._cli.display import Reporter, complain, say, say_json
from offload_core._cli.jobs import Tune
from offload_core._cli.paths import nearest_existing
from offload_core._sizes import KIB, MIB, format_size


class Settings(NamedTuple):
    block_size: int
    queue_depth: int
    intra_op_parallelism: int = 1


class Result(NamedTuple):
    settings: Settings
    bytes_per_second: float
    default_bytes_per_second: float


_CANDIDATES = (
    *(Settings(block, depth) for block in (256 * KIB, MIB, 4 * MIB) for depth in (8, 32)),
    Settings(128 * KIB, 256),
    Settings(256 * KIB, 128),
    Settings(8 * MIB, 8),
    Settings(256 * KIB, 8, 32),
    Settings(MIB, 4, 16),
)
_FINALISTS, _FINAL_ROUNDS = 2, 6
TRIALS = len(_CANDIDATES) + (_FINALISTS + 1) * _FINAL_ROUNDS
_WORTHWHILE_GAIN = 1.1


def run(job: Tune) -> None:
    folder, seconds = nearest_existing(job.folder), job.seconds
    with (handle := open_handle({})).queue as queue:
        engine = queue.engine
        default = Settings(
            handle.get_block_size(), handle.get_queue_depth(), handle.get_intra_op_parallelism()
        )
    deadline, trials = time.monotonic() + seconds, []
    with (
        probing(folder, seconds / 10) as probe,
        Reporter(as_json=False, is_silent=job.as_json).counting("trial", TRIALS) as report,
    ):

        def measure(settings: Settings) -> float:
            # Half of its share of the time, since what is in flight must still finish.
            rate = probe.bytes_per_second(settings._asdict(), seconds / TRIALS / 2)
            trials.append({"io": settings._asdict(), "bytes_per_second": rate})
            report(len(trials), f"{_as_option(settings)}  {format_size(rate)}/s")
            return rate

        best = search(default, measure, lambda: deadline - time.monotonic() < 0)
    if folder != job.folder:  # perhaps a typo, or a drive that is not mounted
        complain(
            "warning", f"{job.folder} does not exist, so these are the figures of the disk under {folder}."
        )
    if job.as_json:
        figures = {name: rate for name, rate in best._asdict().items() if name != "settings"}
        extras = {"engine": engine, "bytes_written": probe.bytes_written, "trials": trials}
        say_json({"io": best.settings._asdict(), **figures, **extras})
        return
    speed = f"{format_size(best.bytes_per_second)}/s, read and written together, with {engine}"
    if best.settings == default:
        say(f"Nothing was clearly faster than the defaults: {speed}.")
    else:
        say(f"Found {speed}. The defaults give {format_size(best.default_bytes_per_second)}/s.")
    say(f"In Python:   Engine(io={json.dumps(best.settings._asdict())})")
    say(f"As an option: --io {_as_option(best.settings)}")


def search(default: Settings, measure: Callable[[Settings], float], is_late: Callable[[], bool]) -> Result:
    """One trial each picks the finalists. The luckiest would win that, so they meet the default afresh, in turns."""
    heats = {settings: measure(settings) for settings in _CANDIDATES if not is_late()}
    finalists = sorted(heats, key=lambda settings: -heats[settings])[:_FINALISTS]
    rates: dict[Settings, list[float]] = {settings: [] for settings in (default, *finalists)}
    rates[default].append(measure(default))
    for round_number in range(_FINAL_ROUNDS):
        for settings, seen in rates.items():
            if len(seen) <= round_number and not is_late():
                seen.append(measure(settings))
    medians = {settings: statistics.median(seen) for settings, seen in rates.items() if seen}
    best = max(medians, key=lambda settings: medians[settings])
    wins = sum(own > theirs for own, theirs in zip(rates[best], rates[default], strict=False))
    if medians[best] < _WORTHWHILE_GAIN * medians[default] or wins < _FINAL_ROUNDS - 1:
        best = default
    return Result(best, medians[best], medians[default])


def _as_option(settings: Settings) -> str:
    return ",".join(f"{name}={value}" for name, value in settings._asdict().items())
