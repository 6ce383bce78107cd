// Aligned staging memory for the bytes that cannot move directly.
#pragma once

#include <algorithm>
#include <array>

#include "mapping.h"

namespace aio {

// Hands out the lowest free run of cells, so that light use touches only the start. One thread uses it.
class BounceRing {
  public:
    // Half of it is at the device, and must keep that busy while the copying waits for a core.
    static constexpr uint64_t kBytes = 24 * kMiB;
    static constexpr uint64_t kLargestRunBytes = 1 * kMiB;

    // Returns null when there is no room now.
    char* take(uint64_t nbytes) {
        const auto first = std::search_n(used_.begin(), used_.end(), cells(nbytes), false);
        if (first == used_.end()) return nullptr;
        std::fill_n(first, cells(nbytes), true);
        return memory_.data() + (first - used_.begin()) * kCellBytes;
    }

    void give_back(const char* run, uint64_t nbytes) {
        std::fill_n(used_.begin() + (run - memory_.data()) / kCellBytes, cells(nbytes), false);
    }

  private:
    static constexpr uint64_t kCellBytes = 16 * kKiB;
    static uint64_t cells(uint64_t nbytes) { return round_up(nbytes, kCellBytes) / kCellBytes; }

    Mapping memory_{kBytes, kAlignment, /*inherit=*/false};
    std::array<bool, kBytes / kCellBytes> used_{};
};

}  // namespace aio
