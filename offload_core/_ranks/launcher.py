"""What a launcher such as torchrun tells a process. `offload run` asks before torch may be imported."""

import os


def is_one_of_several() -> bool:
    """Whether a launcher such as torchrun has started other ranks beside this process."""
    return os.environ.get("WORLD_SIZE", "").strip() not in ("", "0", "1")


def local_ranks() -> int:
    """How many processes the launcher says that it has started on this machine."""
    count = os.environ.get("LOCAL_WORLD_SIZE", "").strip()
    return max(int(count), 1) if count.isdecimal() else 1


def local_rank() -> int | None:
    number = os.environ.get("LOCAL_RANK", "").strip()
    return int(number) if number.isdecimal() else None


def is_main_process() -> bool:
    """The one that prints what all ranks would."""
    return os.environ.get("RANK", "0") == "0"
