#include "faults.h"

#include <algorithm>

namespace aio {

namespace {

void shorten(Operation& operation, uint64_t nbytes) {
    iovec& first = operation.spans[0];
    if (nbytes > first.iov_len) {
        operation.spans[1].iov_len = nbytes - first.iov_len;
    } else {
        first.iov_len = nbytes;
        operation.span_count = 1;
    }
}

}  // namespace

void FaultInjector::set_plan(const std::optional<FaultPlan>& plan) {
    plan_ = plan;
    calls_seen_ = 0;
    if (plan) random_.seed(plan->seed);
}

bool FaultInjector::should_fail(const Operation& operation) {
    // These two errors stand for refusals, so they strike only the calls that a kernel would refuse.
    if (plan_->error == EINVAL && operation.piece.buffered) return false;
    if (plan_->error == EFAULT && (operation.piece.buffered || operation.piece.in_place_bytes() == 0))
        return false;
    return happens(plan_->fail_rate);
}

bool FaultInjector::admit(Operation& operation, Operations& finished) {
    if (!plan_ || !(operation.is_write() ? plan_->writes : plan_->reads)) return true;
    if (++calls_seen_ <= plan_->spare_first) return true;

    const bool fail = should_fail(operation);
    if (fail || happens(plan_->interrupt_rate)) {
        operation.result = -(fail ? plan_->error : happens(0.5) ? EINTR : EAGAIN);
        finished.push_back(&operation);
        return false;
    }
    const uint64_t unit = operation.piece.buffered ? 1 : kAlignment;
    const uint64_t units = (operation.piece.io_bytes - operation.moved_bytes) / unit;
    if (units > 1 && happens(plan_->short_rate)) shorten(operation, (1 + random_() % (units - 1)) * unit);

    if (!happens(plan_->late_rate)) return true;
    // The call itself waits, not just its report, so that a missing wait() really finds the old bytes.
    delayed_.emplace(Clock::now() + std::chrono::microseconds(random_() % (plan_->max_delay_us + 1)),
                     &operation);
    return false;
}

void FaultInjector::reorder(Operations& finished) {
    if (plan_ && finished.size() > 1 && happens(plan_->reorder_rate)) {
        std::shuffle(finished.begin(), finished.end(), random_);
    }
}

Operations FaultInjector::take_due() {
    Operations due;
    while (microseconds_until_due() == 0) {
        due.push_back(delayed_.begin()->second);
        delayed_.erase(delayed_.begin());
    }
    return due;
}

int64_t FaultInjector::microseconds_until_due() const {
    if (delayed_.empty()) return -1;
    const auto left = std::chrono::ceil<std::chrono::microseconds>(delayed_.begin()->first - Clock::now());
    return std::max<int64_t>(left.count(), 0);
}

}  // namespace aio
