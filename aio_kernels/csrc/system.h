// Small wrappers over Linux that the other files share.
#pragma once

#include <pthread.h>
#include <signal.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <system_error>
#include <thread>
#include <utility>

namespace aio {

// What O_DIRECT is given in addresses, lengths and offsets. A device that wants more refuses with EINVAL,
// and its file then falls back to buffered I/O.
constexpr uint64_t kAlignment = 4096;
constexpr uint64_t kKiB = 1 << 10;
constexpr uint64_t kMiB = 1 << 20;

constexpr uint64_t round_down(uint64_t value, uint64_t step) { return value - value % step; }
constexpr uint64_t round_up(uint64_t value, uint64_t step) { return round_down(value + step - 1, step); }

inline uint64_t page_bytes() { return static_cast<uint64_t>(sysconf(_SC_PAGESIZE)); }

[[noreturn]] inline void throw_errno(const char* call, int error = errno) {
    throw std::system_error(error, std::generic_category(), call);
}

class NonCopyable {
  public:
    NonCopyable() = default;
    NonCopyable(const NonCopyable&) = delete;
    NonCopyable& operator=(const NonCopyable&) = delete;
};

// Owns a file descriptor, or nothing if it is negative.
class Descriptor : NonCopyable {
  public:
    explicit Descriptor(int fd) : fd_(fd) {}
    ~Descriptor() {
        if (fd_ >= 0) close(fd_);
    }
    int get() const { return fd_; }

  private:
    const int fd_;
};

// Wakes the dispatcher. The kernel, the workers and the callers all ring the same one.
class Doorbell {
  public:
    Doorbell() : fd_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
        if (fd() < 0) throw_errno("eventfd");
    }
    int fd() const { return fd_.get(); }
    void ring() const { eventfd_write(fd(), 1); }
    // Returns once rung, or after the timeout if that is not negative. It may return early.
    void wait(int64_t timeout_us) const;

  private:
    Descriptor fd_;
};

// Starts a thread with all signals blocked, so that they reach the program's own threads.
template <typename Body>
std::thread start_thread(const char* name, Body body) {
    struct SignalsBlocked {
        sigset_t previous;
        SignalsBlocked() {
            sigset_t all;
            sigfillset(&all);
            pthread_sigmask(SIG_SETMASK, &all, &previous);
        }
        ~SignalsBlocked() { pthread_sigmask(SIG_SETMASK, &previous, nullptr); }
    } blocked;
    return std::thread([name, body = std::move(body)]() mutable {
        pthread_setname_np(pthread_self(), name);
        body();
    });
}

// Differs between a process and its forked child. Unlike a pid it costs no system call and is never reused.
uint64_t process_generation();

}  // namespace aio
