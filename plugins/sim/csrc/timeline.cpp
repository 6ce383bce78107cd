#include "timeline.h"

#include <pthread.h>
#include <pybind11/pybind11.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <optional>
#include <utility>

#include "trace.h"

namespace sim {
namespace {

// NaN in the usual floating types, and -1 in the signed integers.
constexpr int kPoison = 0xFF;
constexpr std::size_t kBlockAlignment = 64;

void poison(Range range) {
    std::memset(range.data(), kPoison, range.size());
    // Or the compiler drops the fill of memory that is about to be freed.
    asm volatile("" : : "r"(range.data()) : "memory");
}

std::uint64_t fingerprint(Range range) {
    std::uint64_t hash = 0;
    const auto mix = [&hash](std::uint64_t word) {
        hash = (hash ^ word) * 0x9E3779B97F4A7C15;
        hash ^= hash >> 29;
    };
    std::size_t offset = 0;
    for (std::uint64_t word; offset + sizeof word <= range.size(); offset += sizeof word) {
        std::memcpy(&word, range.data() + offset, sizeof word);
        mix(word);
    }
    for (; offset < range.size(); ++offset) mix(std::to_integer<std::uint64_t>(range.data()[offset]));
    return hash;
}

template <typename Access>
std::string describe(const Access& access) {
    return std::string(access.what) + (access.writes ? " (writes " : " (reads ") +
           std::to_string(access.range.size()) + " bytes, on " +
           (access.stream == 0 ? "the compute stream" : "stream " + std::to_string(access.stream)) + ")";
}

template <typename Access>
std::string describe_race(const Access& earlier, const Access& later) {
    return "sim: " + describe(later) + " races with the earlier " + describe(earlier) +
           (std::strstr(earlier.what, "collective")
                ? "; call wait() on its work first"
                : "; record an event after the earlier one and wait for it first");
}

template <typename Item, typename Predicate>
void drop_if(std::vector<Item>& items, Predicate predicate) {
    items.erase(std::remove_if(items.begin(), items.end(), predicate), items.end());
}

}  // namespace

Timeline& Timeline::instance() {
    // Never destroyed: tensors are still being freed while static destructors run.
    static Timeline* const timeline = [] {
        auto* created = new Timeline;
        const auto unlock = [] { instance().mutex_.unlock(); };
        pthread_atfork([] { instance().mutex_.lock(); }, unlock,
                       [] {
                           instance().finished_ = instance().launched_.load();
                           instance().mutex_.unlock();
                       });
        return created;
    }();
    return *timeline;
}

void* Timeline::allocate(std::size_t nbytes) {
    std::lock_guard lock(mutex_);
    if (nbytes > usage_.capacity_bytes - std::min(usage_.allocated_bytes, usage_.capacity_bytes))
        return nullptr;
    void* memory = nullptr;
    if (moves(nbytes)) {
        if (posix_memalign(&memory, kBlockAlignment, nbytes)) return nullptr;
        std::memset(memory, hollow_ ? 0 : kPoison, nbytes);
    } else {
        memory =
            mmap(nullptr, nbytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
        if (memory == MAP_FAILED) return nullptr;
    }
    const auto begin = reinterpret_cast<Address>(memory);
    const Range range{begin, begin + nbytes};
    blocks_[begin] = Block{range, {Access{compute_.id, ++now_, range, true, "allocation"}}, !moves(nbytes)};
    usage_.allocated_bytes += nbytes;
    usage_.peak_bytes = std::max(usage_.peak_bytes, usage_.allocated_bytes);
    return memory;
}

void Timeline::free(void* memory) noexcept {
    std::lock_guard lock(mutex_);
    const auto entry = blocks_.extract(reinterpret_cast<Address>(memory));
    const Block& block = entry.mapped();
    usage_.allocated_bytes -= block.range.size();
    try {
        check(block, compute_, Access{compute_.id, ++now_, block.range, true, "free"});
    } catch (const RaceError& error) {
        findings_.emplace_back(error.what());
        // Leaked, because a collective may yet write to it.
        if (finished_ < launched_) return;
    }
    if (block.is_hollow) {
        munmap(memory, block.range.size());
    } else {
        poison(block.range);
        std::free(memory);
    }
}

Usage Timeline::usage() {
    std::lock_guard lock(mutex_);
    return usage_;
}

void Timeline::reset_peak() {
    std::lock_guard lock(mutex_);
    usage_.peak_bytes = usage_.allocated_bytes;
}

void Timeline::set_capacity(std::size_t nbytes) {
    std::lock_guard lock(mutex_);
    usage_.capacity_bytes = nbytes;
}

void Timeline::add_pinned(Range host) {
    std::lock_guard lock(mutex_);
    pinned_[host.begin] = host;
    usage_.pinned_bytes += host.size();
    Trace::instance().add({"pin", "", 0, 0, host.size()});
}

void Timeline::remove_pinned(Range host) {
    std::lock_guard lock(mutex_);
    pinned_.erase(host.begin);
    usage_.pinned_bytes -= host.size();
    drop_if(flights_, [&](const Flight& flight) {
        if (!flight.access.range.overlaps(host)) return false;
        findings_.push_back("sim: pinned memory was freed during the " + describe(flight.access) +
                            "; synchronize the copy's event first");
        return true;
    });
}

bool Timeline::is_pinned(Range host) {
    std::lock_guard lock(mutex_);
    return pinned(host);
}

bool Timeline::pinned(Range host) const {
    const auto after = pinned_.upper_bound(host.begin);
    return after != pinned_.begin() && std::prev(after)->second.contains(host);
}

Stream Timeline::new_stream() {
    std::lock_guard lock(mutex_);
    return Stream{++last_stream_, {}};
}

void Timeline::compute(Range device, bool writes, const char* what) {
    if (hollow_) return;
    std::lock_guard lock(mutex_);
    Block& block = block_of(device, what);
    const Access access{compute_.id, ++now_, device, writes, what};
    check(block, compute_, access);
    remember(block, access);
}

void Timeline::copy(Stream& stream, Range device, Range host, bool to_host) {
    if (!is_pinned(host)) block_until_finished(behind(stream.id ? stream.id : torch_stream));
    std::lock_guard lock(mutex_);
    // Drivers stage unpinned memory, and are finished with it when the call returns.
    const bool asynchronous = pinned(host);
    Trace::instance().add({to_host ? "download" : "upload", asynchronous ? "Stream.copy" : "unpinned",
                           stream.id, 0, host.size()});
    if (!asynchronous) {
        ++host_waits_;
        Trace::instance().add({"synchronize stream", "Stream.copy", stream.id});
    }
    if (hollow_) {
        const auto [to, from] = to_host ? std::pair(host, device) : std::pair(device, host);
        if (moves(to.size())) std::memcpy(to.data(), from.data(), to.size());
        return;
    }

    const char* what = to_host ? "copy to the host" : "copy to the device";
    const Access on_device{stream.id, ++now_, device, !to_host, what};
    const Access on_host{stream.id, now_, host, to_host, what};
    Block& block = block_of(device, what);
    check(block, stream, on_device);
    for (const Flight& flight : flights_) {
        if (races(flight.access, stream, on_host)) throw RaceError(describe_race(flight.access, on_host));
    }

    // Earlier copies of the same host bytes are ordered before this one, so they cannot be any later.
    const auto superseded = [&](const Flight& flight) {
        return flight.access.stream == stream.id && host.contains(flight.access.range) &&
               (to_host || !flight.access.writes);
    };
    for (Flight& flight : flights_) {
        if (superseded(flight) || (flight.access.range.overlaps(host) && (to_host || flight.access.writes))) {
            land(flight);
        }
    }
    drop_if(flights_, superseded);

    if (asynchronous || !to_host) remember(block, on_device);
    if (to_host && asynchronous) {
        poison(host);
        flights_.push_back({on_host, fingerprint(host), {device.data(), device.data() + device.size()}});
    } else if (to_host) {
        std::memcpy(host.data(), device.data(), device.size());
    } else {
        std::memcpy(device.data(), host.data(), device.size());
        if (asynchronous) flights_.push_back({on_host, fingerprint(host), {}});
    }
}

Event Timeline::record(Stream& stream) {
    const Tick collective = behind(stream.id ? stream.id : torch_stream);
    std::lock_guard lock(mutex_);
    Event event{stream.awaited, ++now_, collective};
    event.clock[stream.id] = event.id;
    Trace::instance().add({"record", "", stream.id, event.id});
    return event;
}

void Timeline::wait(Stream& stream, const Event& event) {
    put_behind(stream.id ? stream.id : torch_stream, event.behind);
    std::lock_guard lock(mutex_);
    merge(stream.awaited, event.clock);
    Trace::instance().add({"wait", "", stream.id, event.id});
}

bool Timeline::done(const Event& event) {
    std::lock_guard lock(mutex_);
    Trace::instance().add({"query", "", 0, event.id});
    return host_knows(event);
}

void Timeline::synchronize(const Event& event) {
    block_until_finished(event.behind);
    std::lock_guard lock(mutex_);
    const bool waits = !host_knows(event);
    host_waits_ += waits;
    Trace::instance().add({waits ? "synchronize event" : "query", "Event", 0, event.id});
    for (const auto& [stream, tick] : event.clock) host_clock_[stream] = std::max(host_clock_[stream], tick);
    land_known_flights();
}

void Timeline::synchronize_device() {
    block_until_finished(launched_);
    std::lock_guard lock(mutex_);
    ++host_waits_;
    Trace::instance().add({"synchronize device", "device"});
    idle_at_ = now_;
    host_clock_.clear();
    land_known_flights();
}

void Timeline::note_host_wait(Tick behind) {
    ++host_waits_;
    block_until_finished(behind);
}

Event Timeline::launch_collective(Stream& stream, const std::vector<Range>& reads,
                                  const std::vector<Range>& writes, const std::string& op,
                                  std::size_t nbytes) {
    wait(stream, record(compute_));
    {
        std::lock_guard lock(mutex_);
        const char* what = collective_names_.insert("collective " + op).first->c_str();
        std::vector<Access> accesses;
        for (const Range range : reads) accesses.push_back({stream.id, ++now_, range, false, what});
        for (const Range range : writes) accesses.push_back({stream.id, ++now_, range, true, what});
        if (hollow_) accesses.clear();
        for (const Access& access : accesses) check(block_of(access.range, what), stream, access);
        for (const Access& access : accesses) remember(block_of(access.range, what), access);
        behind_[stream.id] = launched_ = ++now_;
        Trace::instance().add({"collective", op, stream.id, 0, nbytes});
    }
    return record(stream);
}

void Timeline::finish_collective(Tick collective) {
    std::lock_guard lock(mutex_);
    finished_ = collective;
    if (finished_ == launched_) behind_.clear();
    progress_.notify_all();
}

Tick Timeline::behind(StreamId stream) {
    if (finished_ == launched_) return 0;
    std::lock_guard lock(mutex_);
    return behind_[stream];
}

void Timeline::put_behind(StreamId stream, Tick collective) {
    if (collective <= finished_) return;
    std::lock_guard lock(mutex_);
    behind_[stream] = std::max(behind_[stream], collective);
}

void Timeline::block_until_finished(Tick collective) {
    if (collective <= finished_ || never_blocks) return;
    // A Python thread finishes them.
    std::optional<pybind11::gil_scoped_release> release;
    if (PyGILState_Check()) release.emplace();
    std::unique_lock lock(mutex_);
    progress_.wait(lock, [&] { return collective <= finished_; });
}

bool Timeline::host_knows(StreamId stream, Tick tick) const {
    const auto known = host_clock_.find(stream);
    return tick <= idle_at_ || (known != host_clock_.end() && tick <= known->second);
}

bool Timeline::host_knows(const Event& event) const {
    return std::all_of(event.clock.begin(), event.clock.end(),
                       [this](const auto& entry) { return host_knows(entry.first, entry.second); });
}

bool Timeline::races(const Access& earlier, const Stream& stream, const Access& later) const {
    if (earlier.stream == stream.id || !(earlier.writes || later.writes) ||
        !earlier.range.overlaps(later.range) || host_knows(earlier.stream, earlier.tick)) {
        return false;
    }
    const auto awaited = stream.awaited.find(earlier.stream);
    return awaited == stream.awaited.end() || awaited->second < earlier.tick;
}

void Timeline::merge(Clock& into, const Clock& from) const {
    for (const auto& [stream, tick] : from) into[stream] = std::max(into[stream], tick);
    // What the host knows holds for every stream, so clocks need not grow with each stream ever made.
    for (auto entry = into.begin(); entry != into.end();) {
        entry = host_knows(entry->first, entry->second) ? into.erase(entry) : std::next(entry);
    }
}

Timeline::Block& Timeline::block_of(Range device, const char* what) {
    const auto after = blocks_.upper_bound(device.begin);
    if (after == blocks_.begin() || !std::prev(after)->second.range.contains(device)) {
        throw RaceError(std::string("sim: ") + what +
                        " was given a tensor that has no device memory under it");
    }
    return std::prev(after)->second;
}

void Timeline::check(const Block& block, const Stream& stream, const Access& access) const {
    for (const Access& earlier : block.accesses) {
        if (races(earlier, stream, access)) throw RaceError(describe_race(earlier, access));
    }
}

void Timeline::remember(Block& block, const Access& access) const {
    drop_if(block.accesses, [&](const Access& earlier) {
        const bool superseded = earlier.stream == access.stream && access.range.contains(earlier.range) &&
                                (access.writes || !earlier.writes);
        return superseded || host_knows(earlier.stream, earlier.tick);
    });
    block.accesses.push_back(access);
}

void Timeline::land(Flight& flight) {
    if (std::exchange(flight.landed, true)) return;
    const Range host = flight.access.range;
    if (fingerprint(host) != flight.fingerprint) {
        findings_.push_back("sim: host memory was written during the " + describe(flight.access) +
                            "; synchronize the copy's event first");
    }
    if (flight.access.writes) std::memcpy(host.data(), flight.payload.data(), host.size());
    flight.payload = std::vector<std::byte>();
}

void Timeline::land_known_flights() {
    const auto known = [this](const Flight& flight) {
        return host_knows(flight.access.stream, flight.access.tick);
    };
    for (Flight& flight : flights_) {
        if (known(flight)) land(flight);
    }
    drop_if(flights_, known);
    if (findings_.empty()) return;
    const auto findings = std::exchange(findings_, {});
    const auto more = findings.size() - 1;
    throw RaceError(findings.front() + (more ? " (and " + std::to_string(more) + " more)" : ""));
}

}  // namespace sim
