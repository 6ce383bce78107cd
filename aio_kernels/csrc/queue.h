// The queue: callers add transfers, and one dispatcher thread cuts them into operations and sees them
// through.
#pragma once

#include <condition_variable>
#include <future>
#include <mutex>
#include <optional>

#include "bounce_ring.h"
#include "pipeline.h"

namespace aio {

struct QueueSettings {
    std::string engine;
    uint64_t block_bytes;  // A multiple of kAlignment.
    unsigned depth;
    unsigned threads;
};

// Any thread may call it. None of its threads ever touches Python.
class Queue : NonCopyable {
  public:
    // Throws std::system_error if the engine is unavailable.
    static std::shared_ptr<Queue> create(const QueueSettings& settings);

    // The transfer's memory must stay valid until it is done.
    void submit(const std::shared_ptr<Transfer>& transfer);
    // Returns true if the transfer had not started, and so has ended with ECANCELED.
    bool cancel(Transfer& transfer);
    void expedite(Transfer& transfer);
    // Returns whether the transfer is done.
    bool wait(Transfer& transfer, int64_t timeout_ms);
    // Finishes all transfers, then returns the threads, descriptors and memory.
    void close();

    // A forked child has none of the threads, and may have got the mutex locked. There, close() does
    // nothing and the other calls throw.
    bool inherited() const { return generation_ != process_generation(); }
    void refuse_if_inherited() const;

    // For tests. While paused, no operation starts; close() overrides that.
    void set_paused(bool paused);
    void set_faults(const FaultPlan& plan);

  private:
    using Line = std::list<std::shared_ptr<Transfer>>;
    friend class ForkGuard;

    explicit Queue(const QueueSettings& settings);
    ~Queue() = default;

    std::unique_lock<std::mutex> acquire();
    Line& line(Priority priority) { return priority == Priority::kDemand ? demand_ : background_; }
    void join_line(const std::shared_ptr<Transfer>& transfer, Range range, bool at_front);
    void leave_line(Transfer& transfer);
    void wake_dispatcher();
    bool nothing_in_flight() const { return free_operations_.size() == operations_.size(); }

    void dispatch(std::promise<void> ready);
    void run(Pipeline& pipeline);
    void carve(Operations& carved);
    bool has_room(Priority priority) const;
    void retire(Operation& operation, Line& complete);
    void announce(Line& complete);

    const QueueSettings settings_;
    const uint64_t generation_ = process_generation();
    // These two are empty once it is closed.
    std::optional<Doorbell> doorbell_{std::in_place};
    std::optional<BounceRing> bounce_{std::in_place};
    std::thread dispatcher_;
    std::mutex close_mutex_;

    std::mutex mutex_;  // Guards all below, and each transfer's queue fields.
    std::condition_variable settled_;
    Line demand_;
    Line background_;
    std::vector<Operation> operations_;
    Operations free_operations_;
    unsigned background_operations_ = 0;
    uint64_t background_bytes_ = 0;
    bool wants_work_ = false;  // The dispatcher has room, and has not been rung since it last looked.
    bool gathering_ = false;   // It will look again shortly, so submissions need not ring.
    bool submitted_ = false;   // There are transfers that it has not seen.
    bool closing_ = false;
    bool paused_ = false;
    bool forking_ = false;
    std::optional<FaultPlan> new_faults_;
};

}  // namespace aio
