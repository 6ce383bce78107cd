#include "system.h"

#include <poll.h>

#include <atomic>

namespace aio {

void Doorbell::wait(int64_t timeout_us) const {
    pollfd bell{fd(), POLLIN, 0};
    const timespec timeout{timeout_us / 1'000'000, timeout_us % 1'000'000 * 1000};
    if (ppoll(&bell, 1, timeout_us < 0 ? nullptr : &timeout, nullptr) > 0) {
        eventfd_t rings;
        eventfd_read(fd(), &rings);
    }
}

namespace {
std::atomic<uint64_t> generation{0};
[[maybe_unused]] const int generation_counted = pthread_atfork(nullptr, nullptr, [] { ++generation; });
}  // namespace

uint64_t process_generation() { return generation.load(std::memory_order_relaxed); }

}  // namespace aio
