// A seeded simulator of a bad disk, for tests. tests/aio/faults.py explains the settings.
#pragma once

#include <algorithm>
#include <chrono>
#include <map>
#include <random>

#include "operation.h"

namespace aio {

// The default one leaves every call alone.
struct FaultPlan {
    bool reads = false;
    bool writes = false;
    uint64_t seed = 0;
    double short_rate = 0;
    double late_rate = 0;
    double reorder_rate = 0;
    double interrupt_rate = 0;
    double fail_rate = 0;
    int error = EIO;
    uint64_t max_delay_us = 0;
    int64_t spare_first = 0;
};

// Stands between the dispatcher and the engines.
class FaultInjector {
  public:
    void set_plan(const FaultPlan& plan) {
        plan_ = plan;
        random_.seed(plan.seed);
    }

    // Returns whether to start this system call now, perhaps shortened. If not, the operation has either
    // joined `finished` with an error, or will come out of take_due().
    bool admit(Operation& operation, Operations& finished) {
        if (!(operation.is_write() ? plan_.writes : plan_.reads) || plan_.spare_first-- > 0) return true;

        const bool fail = can_fail(operation.piece) && happens(plan_.fail_rate);
        if (fail || happens(plan_.interrupt_rate)) {
            operation.result = -(fail ? plan_.error : happens(0.5) ? EINTR : EAGAIN);
            finished.push_back(&operation);
            return false;
        }
        const uint64_t unit = operation.piece.buffered ? 1 : kAlignment;
        const uint64_t units = (operation.piece.io_bytes - operation.moved_bytes) / unit;
        if (units > 1 && happens(plan_.short_rate)) operation.aim((1 + random_() % (units - 1)) * unit);

        if (!happens(plan_.late_rate)) return true;
        // The call itself waits, not just its report, so that a missing wait() really finds the old bytes.
        const std::chrono::microseconds delay(random_() % (plan_.max_delay_us + 1));
        delayed_.emplace(Clock::now() + delay, &operation);
        return false;
    }

    void reorder(Operations& finished) {
        if (happens(plan_.reorder_rate)) std::shuffle(finished.begin(), finished.end(), random_);
    }

    // Null when none is due.
    Operation* take_due() {
        return microseconds_until_due() == 0 ? delayed_.extract(delayed_.begin()).mapped() : nullptr;
    }

    // Negative when nothing is delayed.
    int64_t microseconds_until_due() const {
        if (delayed_.empty()) return -1;
        const auto left = delayed_.begin()->first - Clock::now();
        return std::max<int64_t>(std::chrono::ceil<std::chrono::microseconds>(left).count(), 0);
    }

  private:
    using Clock = std::chrono::steady_clock;

    bool happens(double rate) { return rate > 0 && std::bernoulli_distribution(rate)(random_); }

    // These two errors stand for refusals, so they strike only the calls that a kernel would refuse.
    bool can_fail(const Piece& piece) const {
        if (plan_.error == EFAULT) return !piece.buffered && piece.in_place_bytes() > 0;
        return plan_.error != EINVAL || !piece.buffered;
    }

    FaultPlan plan_;
    std::mt19937_64 random_;
    std::multimap<Clock::time_point, Operation*> delayed_;
};

}  // namespace aio
