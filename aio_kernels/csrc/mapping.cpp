#include "mapping.h"

#include <sys/mman.h>
#include <sys/syscall.h>

#include <algorithm>

namespace aio {

namespace {
constexpr uint64_t kHugePageBytes = 2 * kMiB;
constexpr int kLockOnFault = 1;  // MLOCK_ONFAULT, which older C libraries lack.
}  // namespace

Mapping::Mapping(uint64_t nbytes, uint64_t align_bytes, bool inherit)
    : size_(nbytes), mapped_bytes_(round_up(std::max<uint64_t>(nbytes, 1), page_bytes())), inherit_(inherit) {
    const bool huge = mapped_bytes_ >= kHugePageBytes;
    const uint64_t align = std::max({align_bytes, page_bytes(), huge ? kHugePageBytes : 0});
    const uint64_t slack = align - page_bytes();
    void* start =
        mmap(nullptr, mapped_bytes_ + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED) throw_errno("mmap");

    const uint64_t head =
        round_up(reinterpret_cast<uint64_t>(start), align) - reinterpret_cast<uint64_t>(start);
    data_ = static_cast<char*>(start) + head;
    if (head > 0) munmap(start, head);
    if (slack > head) munmap(data_ + mapped_bytes_, slack - head);

    // Huge pages make direct I/O cheaper to pin and to describe to the device. Small mappings gain too:
    // the kernel joins neighbours, and backs them with a huge page where they fill one.
    madvise(data_, mapped_bytes_, MADV_HUGEPAGE);
    if (!inherit && madvise(data_, mapped_bytes_, MADV_DONTFORK) != 0) {
        const int error = errno;
        munmap(data_, mapped_bytes_);
        throw_errno("madvise", error);
    }
}

Mapping::~Mapping() {
    // Where it is absent, the addresses may belong to something else by now.
    if (present()) munmap(data_, mapped_bytes_);
}

int Mapping::lock() { return syscall(SYS_mlock2, data_, mapped_bytes_, kLockOnFault) == 0 ? 0 : errno; }

bool Mapping::locked() const {
    // On anonymous memory this call does nothing, except to refuse a locked range.
    return present() && msync(data_, mapped_bytes_, MS_ASYNC | MS_INVALIDATE) != 0 && errno == EBUSY;
}

}  // namespace aio
