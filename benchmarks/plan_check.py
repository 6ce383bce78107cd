"""Compares `offload plan` with real runs of `offload finetune`, by the kernel's counters.

    python -m benchmarks.plan_check --folder /mnt/nvme

It prints a Markdown table, and exits with 1 if a size other than the reads is off by more than 20 %. A case with
`--ranks` runs under torchrun.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

# No torch here: a child's peak memory starts from its parent's.
COMMAND = [sys.executable, "-m", "offload_core"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node"]
MIB = 1 << 20
TOLERANCE = 0.2
# Less than this is the file system's own bookkeeping.
NEGLIGIBLE_BYTES = 2 * MIB
# Steps that make the state and learn the order, and steps to measure. One more saves a checkpoint.
FEW_STEPS = 2, 2
MANY_STEPS = 4, 12  # where much of the state is cached, one step writes a fifth more or less than another
CASES = (
    "distilbert/distilgpt2 --host-memory 128MiB",
    "distilbert/distilgpt2 --host-memory 512MiB --accumulate 2",
    "distilbert/distilgpt2 --host-memory 2GiB",
    "distilbert/distilgpt2 --host-memory 256MiB --batch-size 2 --sequence-length 256",
    "distilbert/distilgpt2 --host-memory 64MiB --dtype bfloat16 --sequence-length 32",
    "openai-community/gpt2 --host-memory 256MiB",
    "openai-community/gpt2 --host-memory 192MiB --dtype bfloat16 --lora-rank 16",
    "openai-community/gpt2 --host-memory 128MiB --lora-rank 8",
    "distilbert/distilgpt2 --host-memory 256MiB --lora-rank 64 --sequence-length 16",
    "openai-community/gpt2 --host-memory 256MiB --batch-size 4 --activation-checkpointing",
    "distilbert/distilgpt2 --host-memory 768MiB --sequence-length 32",
    "distilbert/distilgpt2 --host-memory 1GiB --sequence-length 32",
    "distilbert/distilgpt2 --host-memory 1152MiB --sequence-length 32",
    "openai-community/gpt2 --host-memory 640MiB --sequence-length 16 --accumulate 4",
    "HuggingFaceTB/SmolLM2-135M-Instruct --host-memory 320MiB --sequence-length 32",
    "HuggingFaceTB/SmolLM2-135M-Instruct --host-memory 1536MiB --sequence-length 32",
    "distilbert/distilgpt2 --ranks 2 --host-memory 512MiB --sequence-length 32",
    "distilbert/distilgpt2 --ranks 2 --host-memory 2GiB --sequence-length 32",
    "distilbert/distilgpt2 --ranks 2 --host-memory 128MiB --sequence-length 32 --whole-weights",
    "distilbert/distilgpt2 --ranks 2 --host-memory 512MiB --sequence-length 32 --whole-weights --accumulate 2",
    "distilbert/distilgpt2 --ranks 2 --host-memory 128MiB --sequence-length 32 --lora-rank 8 --accumulate 2",
    "distilbert/distilgpt2 --ranks 2 --host-memory 384MiB --sequence-length 64 --accumulate 2",
    "distilbert/distilgpt2 --ranks 3 --host-memory 768MiB --sequence-length 32",
    "openai-community/gpt2 --host-memory 1GiB --sequence-length 64 --accumulate 3",
    "HuggingFaceTB/SmolLM2-135M-Instruct --host-memory 200MiB --batch-size 2 --lora-rank 32",
    "HuggingFaceTB/SmolLM2-135M-Instruct --host-memory 400MiB --dtype bfloat16 --activation-checkpointing",
    "openai-community/gpt2 --host-memory 384MiB --dtype bfloat16 --sequence-length 64",
    "HuggingFaceTB/SmolLM2-135M-Instruct --host-memory 160MiB --sequence-length 96 --accumulate 2",
    "distilbert/distilgpt2 --host-memory 320MiB --batch-size 3 --activation-checkpointing",
)
SIZES = {
    "ram_bytes": "Peak RAM",
    "swap_bytes": "Swap file",
    "output_bytes": "Result",
    "checkpoint_bytes": "Checkpoint",
    "bytes_written_per_step": "Written a step",
    "bytes_read_per_step": "Read a step",
}


def measure(options, folder, warm, steps):
    """With several ranks, each figure is that of the rank that needs most."""
    swap, output, last = folder / "swap", folder / "output", warm + steps + 1
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--ranks", type=int, default=1)
    known, options = parser.parse_known_args(options)
    launcher = COMMAND if known.ranks == 1 else [*TORCHRUN, str(known.ranks), *COMMAND[1:]]
    command = [*launcher, "finetune", *options, "--json", "--nvme-path", swap, "--output", output]
    command += ["--steps", str(last), "--save-every", str(last)]
    counters, seconds, swap_bytes = {}, {}, 0
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        launched = Path("/proc", str(process.pid))
        for event in map(json.loads, process.stdout):
            if event["event"] == "step" and event["step"] < last:
                ranks = [launched] if known.ranks == 1 else children(launched)
                counters[event["step"]] = {rank: io_counters(rank) for rank in ranks}
                seconds[event["step"]] = event["seconds"]
                swap_bytes = max(swap_bytes, *(allocated_bytes(rank, swap) for rank in ranks))
            elif event["event"] == "done":  # saving may grow the file, which is gone before we could look
                swap_bytes = max(swap_bytes, event["swap_bytes"])
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"This failed: {shlex.join(map(str, command))}")

    def per_step(name):
        before, after = counters[warm], counters[last - 1]
        return max(after[rank][name] - before[rank][name] for rank in after) / steps

    return {
        "ram_bytes": usage.ru_maxrss * 1024,  # of the largest process, not their sum
        "swap_bytes": swap_bytes,
        "output_bytes": sum(file.stat().st_size for file in output.glob("*.safetensors")),
        "checkpoint_bytes": sum(file.stat().st_size for file in (output / "checkpoint").iterdir()),
        "bytes_written_per_step": per_step("write_bytes:"),
        "bytes_read_per_step": per_step("read_bytes:"),
        "step_seconds": sum(seconds[step] for step in range(warm + 1, last)) / steps,
    }


def children(proc):
    return [proc.with_name(pid) for pid in (proc / "task" / proc.name / "children").read_text().split()]


def io_counters(proc):
    return {name: int(count) for name, count in map(str.split, (proc / "io").read_text().splitlines())}


def allocated_bytes(proc, folder):
    """The swap file has no name, so it is found among the process's open files."""
    total = 0
    for link in (proc / "fd").iterdir():
        try:
            if link.readlink().is_relative_to(folder):
                total = max(total, link.stat().st_blocks * 512)
        except FileNotFoundError:
            continue
    return total


def plan(options, folder):
    command = [*COMMAND, "plan", *options, "--json", "--nvme-path", folder]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", default=CASES, help="a model and its options, in quotes")
    parser.add_argument("--folder", type=Path, default=Path(), help="where to swap and save")
    parser.add_argument("--times", action="store_true", help="show step times too; they are not judged")
    arguments = parser.parse_args()
    titles = ["Planned / measured, MiB", *SIZES.values(), *(["Seconds a step"] if arguments.times else [])]
    print("| " + " | ".join(titles) + " |\n" + "|---" * len(titles) + "|")
    misses = 0
    for case in arguments.cases:
        with tempfile.TemporaryDirectory(dir=arguments.folder) as name:
            options, folder = shlex.split(case), Path(name).resolve()
            planned = plan(options, folder)
            varies = planned["bytes_written_per_step"] and 2 * planned["cache_bytes"] > planned["swap_bytes"]
            measured = measure(options, folder, *(MANY_STEPS if varies else FEW_STEPS))
        cells = [f"`{case}`"]
        for size in SIZES:
            is_off = abs(planned[size] - measured[size]) > max(TOLERANCE * measured[size], NEGLIGIBLE_BYTES)
            is_off &= size != "bytes_read_per_step"  # reads only feed the estimate of time
            cells.append(
                f"{planned[size] / MIB:.0f} / {measured[size] / MIB:.0f}{' (off)' if is_off else ''}"
            )
            misses += is_off
        if arguments.times:
            cells.append(f"{planned['step_seconds']:.2f} / {measured['step_seconds']:.2f}")
        print("| " + " | ".join(cells) + " |", flush=True)
    return 1 if misses else 0


if __name__ == "__main__":
    sys.exit(main())
