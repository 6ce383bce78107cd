// One read or write that a caller asked for, and the file that it names.
#pragma once

#include <atomic>
#include <list>
#include <memory>
#include <vector>

#include "layout.h"
#include "system.h"

namespace aio {

enum class Direction { kRead, kWrite };
enum class Priority { kDemand, kBackground };

// One file, opened twice. The descriptors close when the caller and all transfers have let go.
class File {
  public:
    // Owns both descriptors. `direct_fd` is negative where O_DIRECT was refused.
    File(int buffered_fd, int direct_fd)
        : buffered_(buffered_fd), direct_(direct_fd), usable_(direct_fd >= 0) {}

    int buffered_fd() const { return buffered_.get(); }
    int direct_fd() const { return direct_.get(); }
    bool direct() const { return usable_; }
    void give_up_direct() { usable_ = false; }

  private:
    Descriptor buffered_;
    Descriptor direct_;
    std::atomic<bool> usable_;
};

// Happens once. It is a bare futex, so a signal ends a wait and a fork leaves no lock held.
class Event {
  public:
    bool is_set() const { return state_.load(std::memory_order_acquire) == kSet; }
    void set();
    // Returns is_set(), which may be false before the timeout.
    bool wait(int64_t timeout_ms);

  private:
    enum : uint32_t { kClear, kAwaited, kSet };
    std::atomic<uint32_t> state_{kClear};
};

// Positions in a tensor, as in Layout.
struct Range {
    uint64_t begin;
    uint64_t end;
};

struct Transfer {
    Transfer(Direction direction, std::shared_ptr<File> file, uint64_t offset, Layout memory,
             Priority priority)
        : direction(direction),
          offset(offset),
          memory(std::move(memory)),
          file(std::move(file)),
          priority(priority) {}

    const Direction direction;
    const uint64_t offset;
    const Layout memory;

    // Once it is set, nothing touches the memory or the file, and the next two fields are final.
    Event done;
    int error = 0;             // An errno. ENODATA: the file ended early.
    bool lost_direct = false;  // The file refused O_DIRECT during this transfer.

    // The rest belongs to the queue, under its mutex.
    std::shared_ptr<File> file;
    Priority priority;
    std::vector<Range> remaining;  // Not empty exactly while the transfer has a place in a line.
    std::list<std::shared_ptr<Transfer>>::iterator place;
    unsigned operations_in_flight = 0;
    bool started = false;
    bool must_bounce = false;  // The kernel could not pin this memory.
};

}  // namespace aio
