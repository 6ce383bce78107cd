// One piece of a transfer, sized for a single system call.
#pragma once

#include <sys/uio.h>

#include "transfer.h"

namespace aio {

// How a part of a tensor maps onto what the kernel is asked to move.
struct Piece {
    Range range;
    uint64_t lead_bytes;  // Read before the range, to start on a block.
    uint64_t io_bytes;    // The lead, the range, and for a read the rest of the last block.
    bool buffered;
    bool bounced;
    // A bounced read that lands in its own range, and is then moved down by the lead. Only its last block
    // needs the ring. That touches half the memory that a copy would.
    bool shifted = false;

    uint64_t nbytes() const { return range.end - range.begin; }
    // The first so many of `io_bytes` are in the tensor, and the rest in the ring.
    uint64_t in_place_bytes() const { return !bounced ? io_bytes : shifted ? nbytes() : 0; }
    uint64_t ring_bytes() const { return io_bytes - in_place_bytes(); }
};

// Chooses the first piece of `range`. This is where the alignment contract is kept.
Piece plan_piece(const Transfer& transfer, Range range, uint64_t block_bytes);

struct Operation {
    enum class Step {
        kFillRing,
        kMove,
        kDeliver
    };  // Delivering copies out of the ring, and takes checksums.

    std::shared_ptr<Transfer> transfer;
    Piece piece{};
    Priority priority = Priority::kDemand;
    char* ring_run = nullptr;
    Step step = Step::kMove;
    uint64_t moved_bytes = 0;
    unsigned fruitless_attempts = 0;
    bool direct_refused = false;
    int error = 0;  // An errno, once it has ended.

    // The next system call, set by aim(), and its outcome: bytes moved, or minus an errno.
    int fd = -1;
    uint64_t file_offset = 0;
    iovec spans[2]{};
    unsigned span_count = 0;
    int64_t result = 0;

    bool is_write() const { return transfer->write; }
    bool has_moved_all() const { return moved_bytes >= piece.lead_bytes + piece.nbytes(); }

    char* place() const { return transfer->memory + piece.range.begin; }

    void aim(uint64_t at_most_bytes = UINT32_MAX);
    // Does the current step on the calling thread.
    void run();
};

using Operations = std::vector<Operation*>;

}  // namespace aio
