"""Write tensors to disk and read them back with asynchronous direct I/O, and no engine."""

import argparse

import torch

from aio_kernels import File, IoQueue, locked_empty

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", nargs="?", default=".", help="on the disk to use; nothing is left in it")
options = parser.parse_args()

# Aligned memory moves with no copy. Any other tensor works too.
count, nbytes = 4, 1 << 20
tensors = [locked_empty(nbytes).view(torch.float32).normal_() for _ in range(count)]
copies = [torch.empty_like(tensor) for tensor in tensors]

with IoQueue() as queue, File.temporary(options.folder) as file:
    file.allocate(0, count * nbytes)
    writes = [queue.write(file, index * nbytes, tensor) for index, tensor in enumerate(tensors)]
    # The disk is at work now, and this thread is free. Requests are not ordered, so wait before reading.
    for request in writes:
        request.wait()
    reads = [queue.read(file, index * nbytes, copy) for index, copy in enumerate(copies)]
    for request in reads:
        request.wait()
    print(f"engine: {queue.engine}, direct I/O: {file.direct}")

print(f"{sum(map(torch.equal, tensors, copies))} of {count} tensors came back the same")
