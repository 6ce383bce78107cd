"""The arguments and help of `offload doctor`. Its work is imported late, since that loads torch."""

from offload_core._cli import options
from offload_core._cli.app import app


@app.command(epilog="Example: offload doctor --nvme-path /mnt/nvme")
def doctor(nvme_path: options.NvmePath = None, as_json: options.Json = False) -> int:
    """Check this machine's devices, disks and memory, and say how to fix each problem."""
    from offload_core._cli.checks import run

    return run(nvme_path or None, as_json)
