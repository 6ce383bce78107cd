// One read or write that a caller asked for.
#pragma once

#include <atomic>
#include <list>
#include <memory>
#include <vector>

#include "file.h"

namespace aio {

enum class Priority { kDemand, kBackground };

// Bytes from `begin` up to `end`. In a transfer they count from the start of its memory.
struct Range {
    uint64_t begin;
    uint64_t end;
};

struct Transfer {
    Transfer(bool write, std::shared_ptr<File> file, uint64_t offset, char* memory, uint64_t nbytes,
             Priority priority)
        : write(write), offset(offset), memory(memory), nbytes(nbytes), file(file), priority(priority) {}

    const bool write;
    const uint64_t offset;
    char* const memory;
    const uint64_t nbytes;

    // To ask for them, make room for one for each block before submitting. The offset must be aligned, so
    // that every piece starts on a block and fills its own.
    std::vector<uint32_t> checksums;

    // Once it is true, nothing touches the memory or the file, and the next two fields are final.
    std::atomic<bool> done{false};
    int error = 0;             // An errno. ENODATA: the file ended early.
    bool lost_direct = false;  // It ended on buffered I/O, which the caller should be told.

    // The rest belongs to the queue, under its mutex.
    std::shared_ptr<File> file;
    Priority priority;
    std::vector<Range> remaining;  // Not empty exactly while the transfer has a place in a line.
    std::list<std::shared_ptr<Transfer>>::iterator place;
    unsigned operations_in_flight = 0;
    bool started = false;
    bool awaited = false;
    bool must_bounce = false;  // The kernel could not pin this memory.
};

}  // namespace aio
