// An open file.
#pragma once

#include <sys/stat.h>

#include <atomic>
#include <string>

#include "system.h"

namespace aio {

// Its descriptors close when the caller and all transfers have let go. Any thread may call it.
class File : NonCopyable {
  public:
    using Identity = std::pair<uint64_t, uint64_t>;

    // Takes over `fd`. `direct` says whether it was opened with O_DIRECT. Throws std::system_error.
    File(int fd, bool direct);
    ~File();

    // For whole blocks from aligned memory. It has O_DIRECT as long as direct() is true.
    int main_fd() const { return main_.get(); }
    // For everything else. Most files never need it, so it is opened on first use.
    int buffered_fd();

    bool direct() const { return direct_; }
    void give_up_direct() { direct_ = false; }
    // False for devices such as /dev/null, where O_DIRECT means nothing.
    bool on_disk() const { return S_ISREG(status_.st_mode) || S_ISBLK(status_.st_mode); }

    Identity identity() const { return {status_.st_dev, status_.st_ino}; }
    bool is_at(const std::string& path) const;

    // Returns 0 or an errno.
    int allocate(uint64_t offset, uint64_t nbytes) const;

  private:
    std::atomic<bool> direct_;
    const Descriptor main_;
    std::atomic<int> buffered_fd_{-1};
    struct stat status_{};
};

}  // namespace aio
