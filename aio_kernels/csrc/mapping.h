// Aligned memory straight from the kernel.
#pragma once

#include "system.h"

namespace aio {

// A private anonymous mapping. Pages cost nothing until they are touched.
class Mapping : NonCopyable {
  public:
    // `align_bytes` is a power of two. Without `inherit`, a forked child does not get the memory.
    Mapping(uint64_t nbytes, uint64_t align_bytes, bool inherit);
    ~Mapping();

    // Locks each page as it is first touched. Returns 0 or an errno.
    int lock();
    // Asks the kernel: a fork or munlockall() drops a lock without telling us.
    bool locked() const;
    // False in a forked child that did not inherit the memory.
    bool present() const { return inherit_ || generation_ == process_generation(); }

    char* data() const { return data_; }
    uint64_t size() const { return size_; }

  private:
    char* data_ = nullptr;
    const uint64_t size_;
    const uint64_t mapped_bytes_;
    const bool inherit_;
    const uint64_t generation_ = process_generation();
};

}  // namespace aio
