// Linux native AIO through raw system calls, so that libaio is not needed.
#include <linux/aio_abi.h>
#include <sys/syscall.h>

#include "engine.h"

namespace aio {

namespace {

class LinuxAioEngine : public Engine {
  public:
    LinuxAioEngine(unsigned depth, const Doorbell& doorbell)
        : doorbell_(doorbell), blocks_(depth), pointers_(depth), events_(depth) {
        if (syscall(SYS_io_setup, depth, &context_) != 0) throw_errno("io_setup");
    }
    ~LinuxAioEngine() override { syscall(SYS_io_destroy, context_); }

    void submit(const Operations& operations, Operations& finished) override {
        for (size_t index = 0; index < operations.size(); ++index) {
            const Operation& operation = *operations[index];
            iocb& block = blocks_[index];
            block = {};
            block.aio_data = reinterpret_cast<uint64_t>(&operation);
            block.aio_lio_opcode = operation.is_write() ? IOCB_CMD_PWRITEV : IOCB_CMD_PREADV;
            block.aio_fildes = operation.fd;
            block.aio_buf = reinterpret_cast<uint64_t>(operation.spans);
            block.aio_nbytes = operation.span_count;
            block.aio_offset = operation.file_offset;
            block.aio_flags = IOCB_FLAG_RESFD;
            block.aio_resfd = doorbell_.fd();
            pointers_[index] = &block;
        }
        for (size_t next = 0; next < operations.size();) {
            const long taken = syscall(SYS_io_submit, context_, operations.size() - next, &pointers_[next]);
            if (taken > 0) {
                next += taken;
                in_flight_ += taken;
            } else {
                // The refusal is about the first block only. A plain call will find whether the file is at
                // fault.
                operations[next]->result = -EAGAIN;
                finished.push_back(operations[next++]);
            }
        }
    }

    void collect(Operations& finished) override {
        if (in_flight_ == 0) return;
        timespec no_wait{};
        const long count = syscall(SYS_io_getevents, context_, 0, events_.size(), events_.data(), &no_wait);
        for (long index = 0; index < count; ++index) {
            auto* operation = reinterpret_cast<Operation*>(events_[index].data);
            operation->result = events_[index].res;
            finished.push_back(operation);
            --in_flight_;
        }
        if (count < 0 && errno == EINTR) doorbell_.ring();
    }

  private:
    const Doorbell& doorbell_;
    aio_context_t context_ = 0;
    long in_flight_ = 0;
    std::vector<iocb> blocks_;
    std::vector<iocb*> pointers_;
    std::vector<io_event> events_;
};

}  // namespace

std::unique_ptr<Engine> make_linux_aio_engine(unsigned depth, const Doorbell& doorbell) {
    return std::make_unique<LinuxAioEngine>(depth, doorbell);
}

}  // namespace aio
