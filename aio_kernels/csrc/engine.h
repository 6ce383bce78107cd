// The ways to have operations carried out while the dispatcher goes on.
#pragma once

#include <string>

#include "operation.h"

namespace aio {

// One thread makes an engine and all calls to it, and destroys it with nothing in flight.
// An engine rings the doorbell whenever collect() has something new.
class Engine : NonCopyable {
  public:
    virtual ~Engine() = default;
    // Starts the operations. Those that it cannot start join `finished` at once, with an error.
    virtual void submit(const Operations& operations, Operations& finished) = 0;
    // Appends what has finished, each with its result. Never blocks.
    virtual void collect(Operations& finished) = 0;
};

// At most `depth` operations may be in flight. These two throw std::system_error where refused.
std::unique_ptr<Engine> make_io_uring_engine(unsigned depth, const Doorbell& doorbell);
std::unique_ptr<Engine> make_linux_aio_engine(unsigned depth, const Doorbell& doorbell);
// Starts threads as the load needs them. It alone can run copies and buffered I/O.
std::unique_ptr<Engine> make_thread_engine(unsigned max_threads, const Doorbell& doorbell);

}  // namespace aio
