// A seeded simulator of a bad disk, for tests. aio_kernels/_faults.py explains the settings.
#pragma once

#include <chrono>
#include <map>
#include <optional>
#include <random>

#include "operation.h"

namespace aio {

struct FaultPlan {
    uint64_t seed = 0;
    double short_rate = 0;
    double late_rate = 0;
    double reorder_rate = 0;
    double interrupt_rate = 0;
    double fail_rate = 0;
    int error = EIO;
    uint64_t max_delay_us = 0;
    uint64_t spare_first = 0;
    bool reads = true;
    bool writes = true;
};

// Stands between the dispatcher and the engines. With no plan it lets everything through.
class FaultInjector {
  public:
    void set_plan(const std::optional<FaultPlan>& plan);

    // Returns whether to start this system call now, perhaps shortened. If not, the operation has either
    // joined `finished` with an error, or will come out of take_due().
    bool admit(Operation& operation, Operations& finished);
    void reorder(Operations& finished);
    Operations take_due();
    // Negative when nothing is delayed.
    int64_t microseconds_until_due() const;

  private:
    using Clock = std::chrono::steady_clock;

    bool happens(double rate) { return std::bernoulli_distribution(rate)(random_); }
    bool should_fail(const Operation& operation);

    std::optional<FaultPlan> plan_;
    std::mt19937_64 random_;
    uint64_t calls_seen_ = 0;
    std::multimap<Clock::time_point, Operation*> delayed_;
};

}  // namespace aio
