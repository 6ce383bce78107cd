// The simulated device's memory and its notion of time. Knows nothing of torch.
//
// Device side: kernels and copies run at once, and each access is checked with vector clocks against every
// earlier one. An order that real hardware would not promise is an error, so lateness needs no queue.
//
// Host side: a copy stays in flight until the host synchronizes with an event that covers it. Until then a
// download's destination holds poison, and an upload's source must not change. Blocking calls such as
// `item()` synchronize nothing here, because the contract does not let a caller rely on them.
//
// Collectives are the one thing that really takes time: they finish in launch order, when the peers have
// come. A stream that waits for an unfinished one is behind it, and a host that waits for that stream really
// blocks.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <map>
#include <mutex>
#include <set>
#include <stdexcept>
#include <string>
#include <vector>

namespace sim {

using Address = std::uintptr_t;
using StreamId = std::uint64_t;
using Tick = std::uint64_t;
// For each stream, the last tick that is known to be over.
using Clock = std::map<StreamId, Tick>;

struct RaceError : std::runtime_error {
    using std::runtime_error::runtime_error;
};

struct Range {
    Address begin;
    Address end;

    std::size_t size() const { return end - begin; }
    std::byte* data() const { return reinterpret_cast<std::byte*>(begin); }
    bool overlaps(Range other) const { return begin < other.end && other.begin < end; }
    bool contains(Range other) const { return begin <= other.begin && other.end <= end; }
};

struct Stream {
    StreamId id;
    Clock awaited;
};

struct Event {
    Clock clock;
    Tick id;
    Tick behind = 0;
};

struct Usage {
    std::size_t allocated_bytes = 0;
    std::size_t peak_bytes = 0;
    std::size_t pinned_bytes = 0;
    std::size_t capacity_bytes = std::size_t{8} << 30;
};

class Timeline {
  public:
    static Timeline& instance();

    // From now on nothing is checked or poisoned, and large runs of bytes are neither touched nor copied.
    void make_hollow() { hollow_ = true; }
    bool moves(std::size_t nbytes) const { return nbytes > 0 && !(hollow_ && nbytes > kHollowBytes); }

    // Allocating and freeing count as writes by compute, as with a caching allocator: the block's last
    // tenant may still be running, and its next one starts without asking. Null means out of memory.
    void* allocate(std::size_t nbytes);
    void free(void* block) noexcept;
    Usage usage();
    void reset_peak();
    void set_capacity(std::size_t nbytes);

    void add_pinned(Range host);
    void remove_pinned(Range host);
    bool is_pinned(Range host);

    Stream& compute_stream() { return compute_; }
    Stream new_stream();
    // `what` must outlive the process's last access.
    void compute(Range device, bool writes, const char* what);
    void copy(Stream& stream, Range device, Range host, bool to_host);
    Event record(Stream& stream);
    void wait(Stream& stream, const Event& event);
    bool done(const Event& event);
    // Both raise what was found where nothing could be thrown.
    void synchronize(const Event& event);
    void synchronize_device();
    // A call that blocks on a real device until compute has caught up, such as `item()`.
    void note_host_wait(Tick behind);
    void note_host_wait() { note_host_wait(behind(torch_stream)); }
    std::uint64_t host_waits() const { return host_waits_; }

    // torch's streams all count as the compute stream, except in which collective they are behind.
    static inline thread_local StreamId torch_stream = 0;
    // For the threads that finish collectives: the garbage collector may run anyone's finalizer on them.
    static inline thread_local bool never_blocks = false;
    Event launch_collective(Stream& stream, const std::vector<Range>& reads, const std::vector<Range>& writes,
                            const std::string& op, std::size_t nbytes);
    void finish_collective(Tick collective);
    Tick behind(StreamId stream);
    void put_behind(StreamId stream, Tick collective);

  private:
    static constexpr std::size_t kHollowBytes = 256 << 10;

    struct Access {
        StreamId stream;
        Tick tick;
        Range range;
        bool writes;
        const char* what;
    };

    struct Block {
        Range range;
        std::vector<Access> accesses;
        bool is_hollow;
    };

    // The host side of a copy that the host has not waited for.
    struct Flight {
        Access access;
        std::uint64_t fingerprint;
        std::vector<std::byte> payload;
        bool landed = false;
    };

    bool host_knows(StreamId stream, Tick tick) const;
    bool host_knows(const Event& event) const;
    bool races(const Access& earlier, const Stream& stream, const Access& later) const;
    void merge(Clock& into, const Clock& from) const;
    Block& block_of(Range device, const char* what);
    void check(const Block& block, const Stream& stream, const Access& access) const;
    void remember(Block& block, const Access& access) const;
    bool pinned(Range host) const;
    void block_until_finished(Tick collective);
    void land(Flight& flight);
    void land_known_flights();

    std::mutex mutex_;
    bool hollow_ = false;
    Tick now_ = 0;
    StreamId last_stream_ = 0;
    Stream compute_{0, {}};
    Clock host_clock_;
    Tick idle_at_ = 0;
    std::map<Address, Block> blocks_;
    std::map<Address, Range> pinned_;
    std::vector<Flight> flights_;
    std::vector<std::string> findings_;
    Usage usage_;
    std::set<std::string> collective_names_;
    std::map<StreamId, Tick> behind_;
    std::atomic<Tick> launched_ = 0;
    std::atomic<Tick> finished_ = 0;
    std::condition_variable progress_;
    std::atomic<std::uint64_t> host_waits_ = 0;
};

}  // namespace sim
