// Drives the queue from several threads on a bad disk, without Python, for the sanitizers to watch.
// .ci/sanitizers builds and runs it. Usage: stress FOLDER
#include <fcntl.h>
#include <sys/wait.h>

#include <cstdio>
#include <cstdlib>

#include "checksum.h"
#include "queue.h"

namespace {

using namespace aio;

constexpr unsigned kCallers = 3;
constexpr unsigned kSlots = 6;
constexpr unsigned kRounds = 3;
// Odd, so that neighbouring slots share a block of the file.
constexpr uint64_t kSlotBytes = 700 * kKiB + 1;

void require(bool condition, const char* what) {
    if (condition) return;
    std::fprintf(stderr, "stress: %s\n", what);
    std::abort();
}

// One tensor and its part of the file. Heap memory has the exact size, so that ASan sees any overrun.
class Slot {
  public:
    Slot(std::mt19937_64& random, uint64_t slot_offset)
        : expected_(1 + random() % (kSlotBytes - kAlignment)) {
        if (random() % 2) expected_.resize(1 + expected_.size() % (3 * kAlignment));
        offset_ = random() % 2 ? round_up(slot_offset, kAlignment) : slot_offset;
        const uint64_t nbytes = expected_.size();
        if (random() % 2) {
            memory_ = mapping_.emplace(nbytes, kAlignment, true).data();
        } else {
            heap_.resize(nbytes);
            memory_ = heap_.data();
        }
        const uint64_t salt = random();
        for (uint64_t index = 0; index < expected_.size(); ++index)
            expected_[index] = (salt + index * index) >> 5;
        std::copy(expected_.begin(), expected_.end(), memory_);
    }

    void start(Queue& queue, const std::shared_ptr<File>& file, bool write, std::mt19937_64& random) {
        if (!write) std::fill_n(memory_, expected_.size(), 0);
        const Priority priority = random() % 2 ? Priority::kDemand : Priority::kBackground;
        transfer_ = std::make_shared<Transfer>(write, file, offset_, memory_, expected_.size(), priority);
        if (offset_ % kAlignment == 0) transfer_->checksums.resize(checksum_count(expected_.size()));
        queue.submit(transfer_);
    }

    // Returns whether the transfer succeeded.
    bool finish(Queue& queue, int allowed_error, std::mt19937_64& random) {
        if (random() % 3 == 0) queue.expedite(*transfer_);
        const bool cancelled = random() % 8 == 0 && queue.cancel(*transfer_);
        // A wait that ends by its timeout has missed its wake-up.
        const auto began = std::chrono::steady_clock::now();
        queue.wait(*transfer_, 100'000);
        require(std::chrono::steady_clock::now() - began < std::chrono::seconds(100), "a wait was not woken");
        const int error = transfer_->error;
        require(cancelled ? error == ECANCELED : error == 0 || error == allowed_error, "unexpected outcome");
        if (!transfer_->write && (error == 0 || cancelled)) {
            std::vector<char> found(memory_, memory_ + expected_.size());
            require(found == (cancelled ? zeros() : expected_), "wrong bytes");
        }
        if (error == 0 && !transfer_->checksums.empty()) {
            std::vector<uint32_t> sums(transfer_->checksums.size());
            checksum_blocks_portably(expected_.data(), expected_.size(), sums.data());
            require(sums == transfer_->checksums, "wrong checksums");
        }
        return error == 0;
    }

  private:
    std::vector<char> zeros() const { return std::vector<char>(expected_.size()); }

    std::vector<char> expected_;
    std::vector<char> heap_;
    std::optional<Mapping> mapping_;
    char* memory_;
    uint64_t offset_;
    std::shared_ptr<Transfer> transfer_;
};

// Returns how many round trips were checked.
unsigned call(Queue& queue, const std::shared_ptr<File>& file, unsigned caller, uint64_t seed,
              int allowed_error) {
    std::mt19937_64 random(seed * kCallers + caller);
    unsigned checked = 0;
    for (unsigned round = 0; round < kRounds; ++round) {
        std::list<Slot> slots;
        for (unsigned index = 0; index < kSlots; ++index) {
            slots.emplace_back(random, (index * kCallers + caller) * kSlotBytes);
        }
        for (bool write : {true, false}) {
            for (Slot& slot : slots) slot.start(queue, file, write, random);
            slots.remove_if([&](Slot& slot) { return !slot.finish(queue, allowed_error, random); });
        }
        checked += slots.size();
    }
    return checked;
}

void fork_and_reap(Queue& queue) {
    const pid_t child = fork();
    if (child == 0) _exit(queue.inherited() ? 0 : 1);
    int status = -1;
    require(waitpid(child, &status, 0) == child && status == 0, "the forked child failed");
}

void run(const std::string& folder, const QueueSettings& settings, const FaultPlan& faults) {
    std::shared_ptr<Queue> queue;
    try {
        queue = Queue::create(settings);
    } catch (const std::system_error& error) {
        std::printf("%s: skipped (%s)\n", settings.engine.c_str(), error.what());
        return;
    }
    queue->set_faults(faults);
    const std::string path = folder + "/stress.bin";
    const int fd = open(path.c_str(), O_RDWR | O_CREAT | O_TRUNC, 0600);
    auto file = std::make_shared<File>(fd, /*direct=*/fcntl(fd, F_SETFL, O_DIRECT) == 0);

    std::vector<std::future<unsigned>> callers;
    for (unsigned caller = 0; caller < kCallers; ++caller) {
        callers.push_back(std::async(std::launch::async, call, std::ref(*queue), file, caller, faults.seed,
                                     faults.error == EIO ? EIO : 0));
    }
    fork_and_reap(*queue);
    unsigned checked = 0;
    for (auto& caller : callers) checked += caller.get();
    require(checked > 0, "nothing was checked");

    // Two threads close it while a transfer is pending.
    std::vector<char> last(kMiB);
    const auto pending = std::make_shared<Transfer>(/*write=*/true, std::move(file), 1, last.data(),
                                                    last.size(), Priority::kBackground);
    queue->submit(pending);
    std::thread other([&] { queue->close(); });
    queue->close();
    require(pending->done, "close left a transfer pending");
    other.join();
    std::printf("%s, seed %d: %u round trips\n", settings.engine.c_str(), static_cast<int>(faults.seed),
                checked);
}

}  // namespace

int main(int argc, char** argv) {
    require(argc == 2, "usage: stress FOLDER");
    for (const char* engine : {"io_uring", "linux_aio", "threads"}) {
        run(argv[1], {engine, kMiB, 64, 4}, {});
        run(argv[1], {engine, 64 * kKiB, 5, 2}, {true, true, 1, 0.3, 0.2, 0.5, 0.1, 0.02, EIO, 300});
        run(argv[1], {engine, 512 * kKiB, 16, 3}, {true, true, 2, 0.3, 0.2, 0.5, 0.1, 0.5, EFAULT, 300});
        run(argv[1], {engine, kMiB, 32, 4}, {true, true, 3, 0.1, 0.1, 0.5, 0.1, 0.01, EINVAL, 300});
    }
}
