#include "queue.h"

#include <set>
#include <stdexcept>

namespace aio {

namespace {
// A demand read waits behind whatever the device already holds, so background work gets only this much.
// With less, its bounced reads would have nothing at the device while they are copied.
constexpr uint64_t kBackgroundBytes = BounceRing::kBytes;
// Submissions come in bursts. After one, the next ones gather for this long and then share a system call,
// which costs the caller less than waking the dispatcher for each.
constexpr int64_t kGatheringMicroseconds = 100;
}  // namespace

// Holds every queue still across fork(). Before Linux 6.5, a direct read that is in flight during a fork
// can land in the pages that the child keeps, and the parent then sees stale bytes.
class ForkGuard {
  public:
    static void add(Queue* queue) {
        std::lock_guard lock(instance().mutex_);
        instance().queues_.insert(queue);
    }
    static void remove(Queue* queue) {
        std::lock_guard lock(instance().mutex_);
        instance().queues_.erase(queue);
    }

  private:
    ForkGuard() { pthread_atfork(before, after_in_parent, after_in_child); }

    static ForkGuard& instance() {
        static auto* guard = new ForkGuard;  // Never destroyed: queues may outlive static destructors.
        return *guard;
    }

    static void before() {
        instance().mutex_.lock();
        for (Queue* queue : instance().queues_) {
            std::unique_lock lock(queue->mutex_);
            queue->forking_ = true;
            // Bounded, so that a dead disk does not hang the fork as well.
            queue->settled_.wait_for(lock, std::chrono::seconds(10),
                                     [queue] { return queue->nothing_in_flight(); });
        }
    }

    static void after_in_parent() {
        for (Queue* queue : instance().queues_) {
            std::lock_guard lock(queue->mutex_);
            queue->forking_ = false;
            queue->wake_dispatcher();
        }
        instance().mutex_.unlock();
    }

    static void after_in_child() {
        instance().queues_.clear();
        instance().mutex_.unlock();
    }

    std::mutex mutex_;
    std::set<Queue*> queues_;
};

Queue::Queue(const QueueSettings& settings) : settings_(settings), operations_(settings.depth) {
    for (Operation& operation : operations_) free_operations_.push_back(&operation);
}

std::shared_ptr<Queue> Queue::create(const QueueSettings& settings) {
    if (settings.block_bytes == 0 || settings.block_bytes % kAlignment != 0 || settings.depth == 0) {
        throw std::invalid_argument("a queue needs a depth, and a block size that is a multiple of 4096");
    }
    std::shared_ptr<Queue> queue(new Queue(settings), [](Queue* dying) {
        if (dying->inherited()) return;
        dying->close();
        delete dying;
    });
    std::promise<void> ready;
    std::future<void> outcome = ready.get_future();
    queue->dispatcher_ = start_thread(
        "aio-dispatcher",
        [self = queue.get(), ready = std::move(ready)]() mutable { self->dispatch(std::move(ready)); });
    outcome.get();
    ForkGuard::add(queue.get());
    return queue;
}

void Queue::refuse_if_inherited() const {
    if (inherited()) {
        throw std::runtime_error(
            "this I/O queue and its requests belong to the process that this one was forked from; "
            "make a new IoQueue or aio_handle in the child");
    }
}

std::unique_lock<std::mutex> Queue::acquire() {
    refuse_if_inherited();
    return std::unique_lock(mutex_);
}

void Queue::submit(const std::shared_ptr<Transfer>& transfer) {
    const auto lock = acquire();
    if (closing_) throw std::invalid_argument("this I/O queue is closed; make a new one");
    if (transfer->nbytes == 0) {
        transfer->file.reset();
        transfer->done = true;
        return;
    }
    join_line(transfer, {0, transfer->nbytes}, /*at_front=*/false);
    submitted_ = true;
    if (!gathering_) wake_dispatcher();
}

bool Queue::cancel(Transfer& transfer) {
    if (transfer.done) return transfer.error == ECANCELED && !transfer.started;
    std::shared_ptr<File> file;  // Closing can be slow, so it happens after the mutex is let go.
    const auto lock = acquire();
    if (transfer.started) return false;
    if (transfer.error == ECANCELED) return true;
    leave_line(transfer);
    file.swap(transfer.file);
    transfer.error = ECANCELED;
    transfer.done = true;
    settled_.notify_all();
    wake_dispatcher();
    return true;
}

void Queue::expedite(Transfer& transfer) {
    if (transfer.done) return;
    const auto lock = acquire();
    if (transfer.priority == Priority::kDemand) return;
    transfer.priority = Priority::kDemand;
    if (transfer.remaining.empty()) return;
    demand_.splice(demand_.end(), background_, transfer.place);
    wake_dispatcher();
}

bool Queue::wait(Transfer& transfer, int64_t timeout_ms) {
    auto lock = acquire();
    if (submitted_) wake_dispatcher();  // The burst is over, so gathering would only delay it.
    transfer.awaited = true;
    return settled_.wait_for(lock, std::chrono::milliseconds(timeout_ms),
                             [&] { return transfer.done.load(); });
}

void Queue::close() {
    if (inherited()) return;
    std::lock_guard one_closer(close_mutex_);
    if (!dispatcher_.joinable()) return;
    {
        std::lock_guard lock(mutex_);
        closing_ = true;
        doorbell_->ring();
    }
    dispatcher_.join();
    ForkGuard::remove(this);
    std::lock_guard lock(mutex_);
    wants_work_ = false;
    doorbell_.reset();
    bounce_.reset();
}

void Queue::set_paused(bool paused) {
    const auto lock = acquire();
    paused_ = paused;
    wake_dispatcher();
}

void Queue::set_faults(const FaultPlan& plan) {
    const auto lock = acquire();
    new_faults_ = plan;
}

void Queue::join_line(const std::shared_ptr<Transfer>& transfer, Range range, bool at_front) {
    transfer->remaining.push_back(range);
    if (transfer->remaining.size() > 1) return;
    Line& waiting = line(transfer->priority);
    transfer->place = waiting.insert(at_front ? waiting.begin() : waiting.end(), transfer);
}

void Queue::leave_line(Transfer& transfer) {
    transfer.remaining.clear();
    line(transfer.priority).erase(transfer.place);
}

void Queue::wake_dispatcher() {
    if (std::exchange(wants_work_, false)) doorbell_->ring();
}

void Queue::dispatch(std::promise<void> ready) {
    std::optional<Pipeline> pipeline;
    try {
        pipeline.emplace(settings_.engine, settings_.depth, settings_.threads, *doorbell_);
    } catch (const std::exception&) {
        ready.set_exception(std::current_exception());
        return;
    }
    ready.set_value();
    run(*pipeline);
}

void Queue::run(Pipeline& pipeline) {
    Operations ended;
    Operations carved;
    Line complete;
    for (;;) {
        bool gathering, is_over;
        {
            std::lock_guard lock(mutex_);
            if (new_faults_) pipeline.faults().set_plan(*std::exchange(new_faults_, std::nullopt));
            for (Operation* operation : ended) retire(*operation, complete);
            carve(carved);
            is_over = closing_ && demand_.empty() && background_.empty() && nothing_in_flight();
            wants_work_ = !free_operations_.empty();
            gathering = gathering_ = std::exchange(submitted_, false);
            if (forking_) settled_.notify_all();
        }
        ended.clear();
        announce(complete);
        if (is_over) return;
        for (Operation* operation : carved) pipeline.start(*operation);
        carved.clear();
        pipeline.advance(ended);
        if (ended.empty()) {
            doorbell_->wait(gathering ? kGatheringMicroseconds : pipeline.faults().microseconds_until_due());
            pipeline.advance(ended);
        }
    }
}

bool Queue::has_room(Priority priority) const {
    if (free_operations_.empty()) return false;
    if (priority == Priority::kDemand) return true;
    return background_operations_ < settings_.depth - settings_.depth / 4 &&
           background_bytes_ < kBackgroundBytes;
}

void Queue::carve(Operations& carved) {
    if (forking_ || (paused_ && !closing_)) return;
    for (;;) {
        Line& waiting = demand_.empty() ? background_ : demand_;
        if (waiting.empty() || !has_room(waiting.front()->priority)) return;
        Transfer& transfer = *waiting.front();
        Range& range = transfer.remaining.back();
        const Piece piece = plan_piece(transfer, range, settings_.block_bytes);
        char* const ring_run = piece.bounced ? bounce_->take(piece.ring_bytes()) : nullptr;
        if (piece.bounced && ring_run == nullptr) return;

        Operation& operation = *free_operations_.back();
        free_operations_.pop_back();
        operation = {};
        operation.transfer = waiting.front();
        operation.piece = piece;
        operation.priority = transfer.priority;
        operation.ring_run = ring_run;
        carved.push_back(&operation);
        if (operation.priority == Priority::kBackground) {
            ++background_operations_;
            background_bytes_ += piece.io_bytes;
        }

        transfer.started = true;
        ++transfer.operations_in_flight;
        range.begin = piece.range.end;
        if (range.begin == range.end) transfer.remaining.pop_back();
        if (transfer.remaining.empty()) leave_line(transfer);
    }
}

void Queue::retire(Operation& operation, Line& complete) {
    const std::shared_ptr<Transfer> transfer = std::move(operation.transfer);
    const int error = operation.error;
    if (operation.piece.bounced) bounce_->give_back(operation.ring_run, operation.piece.ring_bytes());
    if (operation.priority == Priority::kBackground) {
        --background_operations_;
        background_bytes_ -= operation.piece.io_bytes;
    }
    free_operations_.push_back(&operation);

    if (error == 0) {
        // Only now is it certain that O_DIRECT was at fault: a file-size limit also causes EINVAL.
        if (operation.direct_refused) transfer->file->give_up_direct();
        transfer->lost_direct = !transfer->file->direct() && transfer->file->on_disk();
    } else if (transfer->error == 0) {
        if (error == EFAULT && operation.piece.in_place_bytes() > 0) {
            // Some drivers' pinned memory can be copied but not pinned again for direct I/O.
            transfer->must_bounce = true;
            join_line(transfer, operation.piece.range, /*at_front=*/true);
        } else {
            transfer->error = error;
            if (!transfer->remaining.empty()) leave_line(*transfer);
        }
    }
    if (--transfer->operations_in_flight == 0 && transfer->remaining.empty()) complete.push_back(transfer);
}

void Queue::announce(Line& complete) {
    for (; !complete.empty(); complete.pop_front()) {
        Transfer& transfer = *complete.front();
        transfer.file.reset();  // Closing can be slow, so it happens outside the mutex.
        std::unique_lock lock(mutex_);
        transfer.done = true;
        if (!transfer.awaited) continue;
        lock.unlock();
        settled_.notify_all();
    }
}

}  // namespace aio
