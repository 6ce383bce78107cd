// io_uring through raw system calls, so that no library is needed.
#include <sys/mman.h>
#include <sys/syscall.h>

#include "engine.h"

#if __has_include(<linux/io_uring.h>) && defined(SYS_io_uring_setup)
#include <linux/io_uring.h>
#endif

namespace aio {

// The headers of Linux 5.4 are the first with all that is used here.
#ifdef IORING_FEAT_SINGLE_MMAP

namespace {

int set_up_ring(unsigned depth, io_uring_params& params) {
    const int fd = static_cast<int>(syscall(SYS_io_uring_setup, depth, &params));
    if (fd < 0) throw_errno("io_uring_setup");
    return fd;
}

// Memory shared with the kernel.
class Region : NonCopyable {
  public:
    Region(int ring_fd, uint64_t nbytes, uint64_t which)
        : nbytes_(nbytes),
          start_(mmap(nullptr, nbytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, ring_fd, which)) {
        if (start_ == MAP_FAILED) throw_errno("mmap of the io_uring rings");
    }
    ~Region() { munmap(start_, nbytes_); }

    template <typename T = unsigned>
    T* at(unsigned offset) const {
        return reinterpret_cast<T*>(static_cast<char*>(start_) + offset);
    }

  private:
    const uint64_t nbytes_;
    void* const start_;
};

class IoUringEngine : public Engine {
  public:
    IoUringEngine(unsigned depth, const Doorbell& doorbell)
        : ring_(set_up_ring(depth, params_)),
          submissions_(ring_.get(), params_.sq_off.array + params_.sq_entries * sizeof(unsigned),
                       IORING_OFF_SQ_RING),
          entries_(ring_.get(), params_.sq_entries * sizeof(io_uring_sqe), IORING_OFF_SQES),
          completions_(ring_.get(), params_.cq_off.cqes + params_.cq_entries * sizeof(io_uring_cqe),
                       IORING_OFF_CQ_RING) {
        const int bell = doorbell.fd();
        if (syscall(SYS_io_uring_register, ring_.get(), IORING_REGISTER_EVENTFD, &bell, 1) != 0) {
            throw_errno("io_uring_register");
        }
        for (unsigned slot = 0; slot < params_.sq_entries; ++slot)
            submissions_.at(params_.sq_off.array)[slot] = slot;
    }

    void submit(const Operations& operations, Operations& finished) override {
        unsigned* const tail = submissions_.at(params_.sq_off.tail);
        const unsigned first = *tail;
        const unsigned count = static_cast<unsigned>(operations.size());
        for (unsigned index = 0; index < count; ++index) {
            const Operation& operation = *operations[index];
            io_uring_sqe& entry = entries_.at<io_uring_sqe>(0)[(first + index) & (params_.sq_entries - 1)];
            entry = {};
            entry.opcode = operation.is_write() ? IORING_OP_WRITEV : IORING_OP_READV;
            entry.fd = operation.fd;
            entry.off = operation.file_offset;
            entry.addr = reinterpret_cast<uint64_t>(operation.spans);
            entry.len = operation.span_count;
            entry.user_data = reinterpret_cast<uint64_t>(&operation);
        }
        __atomic_store_n(tail, first + count, __ATOMIC_RELEASE);

        unsigned taken = 0;
        while (taken < count) {
            const long result = syscall(SYS_io_uring_enter, ring_.get(), count - taken, 0, 0, nullptr, 0);
            if (result <= 0) break;
            taken += static_cast<unsigned>(result);
        }
        // The kernel reads the ring only during that call, so what it left can be taken back.
        __atomic_store_n(tail, first + taken, __ATOMIC_RELEASE);
        for (unsigned index = taken; index < count; ++index) {
            operations[index]->result = -EAGAIN;
            finished.push_back(operations[index]);
        }
    }

    void collect(Operations& finished) override {
        unsigned* const head = completions_.at(params_.cq_off.head);
        const unsigned tail = __atomic_load_n(completions_.at(params_.cq_off.tail), __ATOMIC_ACQUIRE);
        const io_uring_cqe* const entries = completions_.at<io_uring_cqe>(params_.cq_off.cqes);
        for (unsigned next = *head; next != tail; ++next) {
            const io_uring_cqe& entry = entries[next & (params_.cq_entries - 1)];
            auto* operation = reinterpret_cast<Operation*>(entry.user_data);
            // We never cancel here. The kernel does when it cannot start one of its helper threads.
            operation->result = entry.res == -ECANCELED ? -EAGAIN : entry.res;
            finished.push_back(operation);
        }
        __atomic_store_n(head, tail, __ATOMIC_RELEASE);
    }

  private:
    io_uring_params params_{};
    Descriptor ring_;
    Region submissions_;
    Region entries_;
    Region completions_;
};

}  // namespace

std::unique_ptr<Engine> make_io_uring_engine(unsigned depth, const Doorbell& doorbell) {
    return std::make_unique<IoUringEngine>(depth, doorbell);
}

#else

std::unique_ptr<Engine> make_io_uring_engine(unsigned, const Doorbell&) {
    throw_errno("built with kernel headers older than Linux 5.4", ENOSYS);
}

#endif

}  // namespace aio
