#include "pipeline.h"

#include <fcntl.h>

#include <stdexcept>

#include "bounce_ring.h"

namespace aio {

namespace {

// A smaller copy or checksum is over before a worker could have woken up.
constexpr uint64_t kOnWorkerBytes = 256 * kKiB;
// Only half of the ring is at the device at once, so that the other half is being copied meanwhile. With all
// of it there, a device that completes in batches takes turns with the copying instead.
constexpr uint64_t kBouncedAtDeviceBytes = BounceRing::kBytes / 2;
constexpr unsigned kMaxFruitlessAttempts = 1000;

// Accounts for the last system call. Without another call, the piece has moved or has its error set.
bool needs_another_call(Operation& operation) {
    if (operation.result > 0) {
        operation.moved_bytes += operation.result;
        operation.fruitless_attempts = 0;
        if (operation.has_moved_all()) return false;
        // O_DIRECT cannot resume inside a block. The buffered call finds the rest, or the true error.
        if (operation.moved_bytes % kAlignment != 0) operation.piece.buffered = true;
        return true;
    }
    const int no_progress = operation.is_write() ? EIO : ENODATA;
    const int error = operation.result == 0 ? no_progress : static_cast<int>(-operation.result);
    if (error == EINVAL && !operation.piece.buffered) {
        operation.piece.buffered = operation.direct_refused = true;
        return true;
    }
    if ((error == EINTR || error == EAGAIN) && ++operation.fruitless_attempts <= kMaxFruitlessAttempts)
        return true;
    operation.error = error;
    return false;
}

}  // namespace

Pipeline::Pipeline(const std::string& engine, unsigned depth, unsigned threads, const Doorbell& doorbell)
    : workers_(make_thread_engine(threads, doorbell)) {
    if (engine == "io_uring") {
        kernel_ = make_io_uring_engine(depth, doorbell);
    } else if (engine == "linux_aio") {
        kernel_ = make_linux_aio_engine(depth, doorbell);
    } else if (engine != "threads") {
        throw std::invalid_argument("unknown engine " + engine);
    }
    if (kernel_) probe(doorbell);
}

// A sandbox can allow an engine's set-up and still refuse its transfers.
void Pipeline::probe(const Doorbell& doorbell) {
    const Descriptor zeros(open("/dev/zero", O_RDONLY | O_CLOEXEC));
    if (zeros.get() < 0) throw_errno("open /dev/zero");

    struct Trial {
        uint64_t word = ~uint64_t{0};
        Operation operation;
    };
    auto trial = std::make_unique<Trial>();
    Operation& operation = trial->operation;
    operation.transfer =
        std::make_shared<Transfer>(/*write=*/false, nullptr, 0, nullptr, 0, Priority::kDemand);
    operation.fd = zeros.get();
    operation.spans[operation.span_count++] = {&trial->word, sizeof trial->word};

    Operations finished;
    kernel_->submit({&operation}, finished);
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(2);
    while (finished.empty() && std::chrono::steady_clock::now() < deadline) {
        doorbell.wait(100'000);
        kernel_->collect(finished);
    }
    if (finished.empty()) {
        static_cast<void>(trial.release());  // The kernel may yet write to it.
        throw_errno("probe transfer", ETIMEDOUT);
    }
    if (operation.result < 0) throw_errno("probe transfer", static_cast<int>(-operation.result));
    if (trial->word != 0) throw_errno("probe transfer", EIO);
}

void Pipeline::start(Operation& operation) {
    if (operation.piece.bounced && operation.is_write()) {
        touch_memory(operation, Operation::Step::kFillRing);
    } else if (operation.piece.bounced) {
        wait_for_turn(operation);
    } else {
        move(operation);
    }
}

void Pipeline::wait_for_turn(Operation& operation) {
    (operation.priority == Priority::kDemand ? waiting_demand_ : waiting_background_).push_back(&operation);
}

void Pipeline::give_turns() {
    for (std::deque<Operation*>* waiting : {&waiting_demand_, &waiting_background_}) {
        for (; !waiting->empty() && bounced_at_device_bytes_ < kBouncedAtDeviceBytes; waiting->pop_front()) {
            bounced_at_device_bytes_ += waiting->front()->piece.io_bytes;
            move(*waiting->front());
        }
    }
}

void Pipeline::advance(Operations& ended) {
    while (Operation* operation = faults_.take_due()) route(*operation);
    if (kernel_) kernel_->collect(finished_);
    workers_->collect(finished_);
    do {
        batch_.swap(finished_);
        faults_.reorder(batch_);
        for (Operation* operation : batch_) {
            if (!continue_after_step(*operation)) ended.push_back(operation);
        }
        batch_.clear();
        give_turns();
        // Small copies finish at once. Let them catch up, so that one system call submits them all.
        if (!finished_.empty()) continue;
        if (!for_kernel_.empty()) kernel_->submit(for_kernel_, finished_);
        if (!for_workers_.empty()) workers_->submit(for_workers_, finished_);
        for_workers_.clear();
        for_kernel_.clear();
    } while (!finished_.empty());
}

void Pipeline::touch_memory(Operation& operation, Operation::Step step) {
    operation.step = step;
    if (operation.piece.nbytes() >= kOnWorkerBytes) {
        for_workers_.push_back(&operation);
    } else {
        operation.run();
        finished_.push_back(&operation);
    }
}

void Pipeline::move(Operation& operation) {
    operation.step = Operation::Step::kMove;
    operation.aim();
    if (faults_.admit(operation, finished_)) route(operation);
}

void Pipeline::route(Operation& operation) {
    // What the kernel's engine turned away is retried with a blocking call, which cannot spin.
    const bool blocking = !kernel_ || operation.piece.buffered || operation.fruitless_attempts > 0;
    (blocking ? for_workers_ : for_kernel_).push_back(&operation);
}

bool Pipeline::continue_after_step(Operation& operation) {
    if (operation.step == Operation::Step::kDeliver) return false;
    if (operation.step == Operation::Step::kFillRing) {
        wait_for_turn(operation);
    } else if (needs_another_call(operation)) {
        move(operation);
    } else {
        if (operation.piece.bounced) bounced_at_device_bytes_ -= operation.piece.io_bytes;
        const bool is_in_ring = operation.piece.bounced && !operation.is_write();
        if (operation.error != 0 || (!is_in_ring && operation.transfer->checksums.empty())) return false;
        touch_memory(operation, Operation::Step::kDeliver);
    }
    return true;
}

}  // namespace aio
