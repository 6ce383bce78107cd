#include "operation.h"

#include <fcntl.h>

#include <algorithm>
#include <cstring>

#include "bounce_ring.h"
#include "checksum.h"

namespace aio {

namespace {

// Below this, one bounced read beats a bounced head, a direct middle and a bounced tail.
constexpr uint64_t kWorthSplittingBytes = 128 * kKiB;

// Keeps buffered I/O out of the page cache. Writing back now also shows the errors that write() defers.
// Returns 0 or an errno.
int evict(int fd, uint64_t offset, uint64_t nbytes, bool written) {
    const uint64_t begin = round_down(offset, page_bytes());
    const uint64_t length = round_up(offset + nbytes, page_bytes()) - begin;
    constexpr unsigned kWriteAndWait =
        SYNC_FILE_RANGE_WAIT_BEFORE | SYNC_FILE_RANGE_WRITE | SYNC_FILE_RANGE_WAIT_AFTER;
    if (written && sync_file_range(fd, begin, length, kWriteAndWait) != 0) {
        const bool unsupported =
            errno == ENOSYS || errno == ESPIPE || errno == EINVAL || errno == EPERM || errno == EOPNOTSUPP;
        if (!unsupported) return errno;
    }
    posix_fadvise(fd, begin, length, POSIX_FADV_DONTNEED);
    return 0;
}

int64_t move_bytes(const Operation& operation) {
    const ssize_t moved = (operation.is_write() ? pwritev : preadv)(
        operation.fd, operation.spans, operation.span_count, operation.file_offset);
    if (moved < 0) return -errno;
    if (moved > 0 && operation.piece.buffered) {
        if (int error = evict(operation.fd, operation.file_offset, moved, operation.is_write()))
            return -error;
    }
    return moved;
}

void deliver(const Operation& operation) {
    const Piece& piece = operation.piece;
    char* const place = operation.place();
    if (piece.shifted) {
        const uint64_t kept = piece.nbytes() - piece.lead_bytes;
        std::memmove(place, place + piece.lead_bytes, kept);
        std::memcpy(place + kept, operation.ring_run, piece.lead_bytes);
    } else if (piece.bounced && !operation.is_write()) {
        std::memcpy(place, operation.ring_run + piece.lead_bytes, piece.nbytes());
    }
    std::vector<uint32_t>& sums = operation.transfer->checksums;
    if (!sums.empty()) checksum_blocks(place, piece.nbytes(), &sums[piece.range.begin / kAlignment]);
}

}  // namespace

Piece plan_piece(const Transfer& transfer, Range range, uint64_t block_bytes) {
    const uint64_t left = range.end - range.begin;
    const uint64_t offset = transfer.offset + range.begin;
    const uint64_t lead = offset % kAlignment;
    const uint64_t address = reinterpret_cast<uint64_t>(transfer.memory) + range.begin;
    const uint64_t bounce_bytes = std::min(block_bytes, BounceRing::kLargestRunBytes);
    const bool in_place = !transfer.must_bounce;
    const bool in_phase = in_place && address % kAlignment == lead;
    const bool whole_block = lead == 0 && left >= kAlignment;

    const auto exactly = [&](uint64_t limit, bool buffered, bool bounced) {
        const uint64_t nbytes = std::min(left, limit);
        return Piece{{range.begin, range.begin + nbytes}, 0, nbytes, buffered, bounced};
    };

    if (!transfer.file->direct())
        return exactly((in_place ? block_bytes : bounce_bytes) - lead, true, !in_place);

    if (whole_block && in_phase)
        return exactly(std::min(round_down(left, kAlignment), block_bytes), false, false);

    if (transfer.write) {
        if (whole_block) return exactly(std::min(round_down(left, kAlignment), bounce_bytes), false, true);
        // Part of a block goes through the page cache. The kernel then merges writes that share the block,
        // from any process, and keeps the file's length exact. Our own read-modify-write could do neither.
        return exactly(kAlignment - lead, true, !in_place);
    }

    if (in_place && address % kAlignment == 0 && std::min(left, bounce_bytes) >= kWorthSplittingBytes) {
        Piece piece = exactly(std::min(round_down(left, kAlignment), bounce_bytes - kAlignment), false, true);
        piece.lead_bytes = lead;
        piece.io_bytes += kAlignment;
        piece.shifted = true;
        return piece;
    }

    const bool only_head = in_phase && left >= kWorthSplittingBytes;
    Piece piece = exactly((only_head ? kAlignment : bounce_bytes) - lead, false, true);
    piece.lead_bytes = lead;
    piece.io_bytes = round_up(lead + piece.nbytes(), kAlignment);
    return piece;
}

void Operation::aim(uint64_t at_most_bytes) {
    fd = piece.buffered ? transfer->file->buffered_fd() : transfer->file->main_fd();
    file_offset = transfer->offset + piece.range.begin - piece.lead_bytes + moved_bytes;
    const uint64_t end = std::min(piece.io_bytes, moved_bytes + at_most_bytes);
    const uint64_t ring_begin = std::clamp(piece.in_place_bytes(), moved_bytes, end);
    span_count = 0;
    if (moved_bytes < ring_begin) spans[span_count++] = {place() + moved_bytes, ring_begin - moved_bytes};
    if (ring_begin < end)
        spans[span_count++] = {ring_run + (ring_begin - piece.in_place_bytes()), end - ring_begin};
}

void Operation::run() {
    if (step == Step::kFillRing) {
        std::memcpy(ring_run, place(), piece.nbytes());
    } else if (step == Step::kMove) {
        result = move_bytes(*this);
    } else {
        deliver(*this);
    }
}

}  // namespace aio
