#include "file.h"

#include <fcntl.h>

namespace aio {

namespace {

// Read-ahead would fill the page cache with what nobody asked for.
void disable_read_ahead(int fd) { posix_fadvise(fd, 0, 0, POSIX_FADV_RANDOM); }

}  // namespace

File::File(int fd, bool direct) : direct_(direct), main_(fd) {
    if (fstat(main_fd(), &status_) != 0) throw_errno("fstat");
    if (!on_disk()) direct_ = false;
    // This drops O_NONBLOCK, with which io_uring would turn away whatever has to wait.
    if (fcntl(main_fd(), F_SETFL, direct_ ? O_DIRECT : 0) != 0) throw_errno("fcntl");
    if (!direct_) {
        disable_read_ahead(main_fd());
        buffered_fd_ = main_fd();
    }
}

File::~File() {
    if (buffered_fd_ >= 0 && buffered_fd_ != main_fd()) close(buffered_fd_);
}

int File::buffered_fd() {
    if (const int known = buffered_fd_; known >= 0) return known;

    // This name leads to the same file even after a rename or an unlink.
    const std::string name = "/proc/self/fd/" + std::to_string(main_fd());
    int fd = open(name.c_str(), (fcntl(main_fd(), F_GETFL) & O_ACCMODE) | O_CLOEXEC);
    if (fd < 0) {
        // No descriptor to spare, or no /proc. Buffered I/O on the one that we have is slower but as right.
        fd = main_fd();
        fcntl(fd, F_SETFL, 0);
        direct_ = false;
    }
    disable_read_ahead(fd);

    int other_threads = -1;
    if (buffered_fd_.compare_exchange_strong(other_threads, fd)) return fd;
    if (fd != main_fd()) close(fd);
    return other_threads;
}

bool File::is_at(const std::string& path) const {
    struct stat now;
    return stat(path.c_str(), &now) == 0 && identity() == Identity{now.st_dev, now.st_ino};
}

int File::allocate(uint64_t offset, uint64_t nbytes) const {
    return fallocate(main_fd(), 0, offset, nbytes) == 0 ? 0 : errno;
}

}  // namespace aio
