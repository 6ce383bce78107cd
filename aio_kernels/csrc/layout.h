// Where a tensor's bytes are in memory.
#pragma once

#include <cstdint>
#include <vector>

namespace aio {

// A position counts bytes in the tensor's row-major order, which is the order in the file.
class Layout {
  public:
    struct Dimension {
        uint64_t size;
        uint64_t stride_bytes;
    };

    // `run_bytes` adjacent bytes at each index of `dimensions`, outermost first. No dimensions: one run.
    Layout(char* base, uint64_t run_bytes, const std::vector<Dimension>& dimensions = {});

    char* base() const { return base_; }
    uint64_t nbytes() const { return nbytes_; }
    bool contiguous() const { return dimensions_.empty(); }

    void gather(uint64_t position, uint64_t nbytes, char* destination) const;
    void scatter(uint64_t position, uint64_t nbytes, const char* source) const;

  private:
    template <typename Visit>
    void for_each_run(uint64_t position, uint64_t nbytes, Visit visit) const;

    char* base_;
    uint64_t run_bytes_;
    uint64_t nbytes_;
    std::vector<Dimension> dimensions_;  // Innermost first.
};

}  // namespace aio
