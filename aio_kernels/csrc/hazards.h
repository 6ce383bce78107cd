// Finds the transfers that must not overtake an earlier one.
#pragma once

#include <algorithm>
#include <map>

#include "transfer.h"

namespace aio {

// Remembers which bytes of files and of memory the pending transfers read and write.
class Hazards {
  public:
    // Records the transfer and returns true, unless it shares bytes with a recorded one and either writes
    // them.
    bool try_add(bool write, const File& file, uint64_t offset, uint64_t nbytes, uint64_t address,
                 uint64_t extent_bytes) {
        if (nbytes == 0) return true;
        const Range in_file{offset, offset + nbytes}, in_memory{address, address + extent_bytes};
        Place& place = files_[file.identity()];
        if (place.conflicts(in_file, write) || memory_.conflicts(in_memory, !write)) return false;
        (write ? place.written : place.read).add(in_file);
        (write ? memory_.read : memory_.written).add(in_memory);
        return true;
    }

    void clear() { *this = {}; }

  private:
    // A union of ranges, kept as disjoint ones.
    class Spans {
      public:
        bool overlaps(Range range) const {
            const auto span = begin_by_end_.upper_bound(range.begin);
            return span != begin_by_end_.end() && span->second < range.end;
        }

        void add(Range range) {
            auto span = begin_by_end_.lower_bound(range.begin);
            for (; span != begin_by_end_.end() && span->second <= range.end;
                 span = begin_by_end_.erase(span)) {
                range = {std::min(range.begin, span->second), std::max(range.end, span->first)};
            }
            begin_by_end_.emplace_hint(span, range.end, range.begin);
        }

      private:
        std::map<uint64_t, uint64_t> begin_by_end_;
    };

    struct Place {
        Spans read;
        Spans written;
        bool conflicts(Range range, bool write) const {
            return written.overlaps(range) || (write && read.overlaps(range));
        }
    };

    std::map<File::Identity, Place> files_;
    Place memory_;
};

}  // namespace aio
