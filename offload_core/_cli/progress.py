"""Shows training as a progress bar on a terminal, and as plain lines in a log."""

import contextlib
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn


@contextlib.contextmanager
def show_progress(steps: int, done: int) -> Iterator[Callable[[int, str], None]]:
    """Yields a function to call with the number and the figures of each finished step."""
    console = Console()
    if not console.is_interactive:
        yield lambda step, figures: print(f"step {step}/{steps}  {figures}", flush=True)
        return
    columns = (
        MofNCompleteColumn(),
        BarColumn(bar_width=None),
        TextColumn("{task.description}"),
        TimeRemainingColumn(),
    )
    with Progress(*columns, console=console, expand=True, refresh_per_second=2) as bar:
        task = bar.add_task("starting", total=steps, completed=done)
        yield lambda step, figures: bar.update(task, completed=step, description=figures)
