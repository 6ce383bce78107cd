#include "layout.h"

#include <algorithm>
#include <cstring>

namespace aio {

namespace {

// A transposed tensor moves one element at a time, where a call to memcpy would cost more than the copy.
inline void copy_bytes(char* destination, const char* source, uint64_t nbytes) {
    if (nbytes == 2) {
        std::memcpy(destination, source, 2);
    } else if (nbytes == 4) {
        std::memcpy(destination, source, 4);
    } else {
        std::memcpy(destination, source, nbytes);
    }
}

}  // namespace

Layout::Layout(char* base, uint64_t run_bytes, const std::vector<Dimension>& dimensions)
    : base_(base), run_bytes_(run_bytes), nbytes_(run_bytes) {
    for (auto dimension = dimensions.rbegin(); dimension != dimensions.rend(); ++dimension) {
        nbytes_ *= dimension->size;
        if (dimension->size == 1) continue;
        if (dimensions_.empty() && dimension->stride_bytes == run_bytes_) {
            run_bytes_ *= dimension->size;
        } else {
            dimensions_.push_back(*dimension);
        }
    }
}

template <typename Visit>
void Layout::for_each_run(uint64_t position, uint64_t nbytes, Visit visit) const {
    if (contiguous()) return visit(base_ + position, 0, nbytes);

    const Dimension inner = dimensions_.front();
    for (uint64_t done = 0; done < nbytes;) {
        const uint64_t first_run = (position + done) / run_bytes_;
        uint64_t skip = (position + done) % run_bytes_;
        uint64_t run_start = 0;
        uint64_t index = first_run;
        for (const Dimension& dimension : dimensions_) {
            run_start += index % dimension.size * dimension.stride_bytes;
            index /= dimension.size;
        }
        // The divisions above are paid once for each row of the innermost dimension.
        for (uint64_t column = first_run % inner.size; column < inner.size && done < nbytes; ++column) {
            const uint64_t length = std::min(run_bytes_ - skip, nbytes - done);
            visit(base_ + run_start + skip, done, length);
            done += length;
            run_start += inner.stride_bytes;
            skip = 0;
        }
    }
}

void Layout::gather(uint64_t position, uint64_t nbytes, char* destination) const {
    for_each_run(position, nbytes, [destination](const char* run, uint64_t done, uint64_t length) {
        copy_bytes(destination + done, run, length);
    });
}

void Layout::scatter(uint64_t position, uint64_t nbytes, const char* source) const {
    for_each_run(position, nbytes, [source](char* run, uint64_t done, uint64_t length) {
        copy_bytes(run, source + done, length);
    });
}

}  // namespace aio
