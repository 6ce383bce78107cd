// The Python bindings, and the only file that knows Python. All state here is guarded by the GIL.
#include <pybind11/pybind11.h>

#include <deque>
#include <map>

#include "checksum.h"
#include "hazards.h"
#include "queue.h"

namespace py = pybind11;

namespace aio {
namespace {

// A signal that the kernel gives to another thread does not end our wait, so look this often.
constexpr int64_t kSignalCheckMs = 50;

template <typename Call>
void without_gil(Call call) {
    std::exception_ptr failure;
    PyThreadState* const thread = PyEval_SaveThread();
    try {
        call();
    } catch (const std::exception&) {
        failure = std::current_exception();
    }
    try {
        PyEval_RestoreThread(thread);
    } catch (...) {
        // An exiting interpreter ends a daemon thread here by unwinding it, which aborts the process at the
        // first destructor. Park the thread instead, as Python 3.14 does.
        for (;;) pause();
    }
    if (failure) std::rethrow_exception(failure);
}

// `wait_a_while` returns whether the wait is over. Signal handlers run in between, and may raise.
template <typename Wait>
void wait_interruptibly(Wait wait_a_while) {
    for (bool over = false;;) {
        without_gil([&] { over = wait_a_while(); });
        if (over) return;
        if (PyErr_CheckSignals() != 0) throw py::error_already_set();
    }
}

py::bytes as_bytes(const std::vector<uint32_t>& sums) {
    return {reinterpret_cast<const char*>(sums.data()), sums.size() * sizeof(uint32_t)};
}

py::bytes checksums_of(const py::buffer& data) {
    const py::buffer_info view = data.request();
    if (!PyBuffer_IsContiguous(view.view(), 'C'))
        throw std::invalid_argument("checksums need contiguous bytes");
    const uint64_t nbytes = view.view()->len;
    std::vector<uint32_t> sums(checksum_count(nbytes));
    without_gil([&] { checksum_blocks(static_cast<const char*>(view.ptr), nbytes, sums.data()); });
    return as_bytes(sums);
}

// A mapping that can be found again from any address inside it.
class IoMemory : public Mapping {
  public:
    IoMemory(uint64_t nbytes, uint64_t align_bytes, bool inherit) : Mapping(nbytes, align_bytes, inherit) {
        by_start()[start()] = this;
    }
    ~IoMemory() {
        // In a forked child, a new mapping can start where an absent one did.
        const auto entry = by_start().find(start());
        if (entry != by_start().end() && entry->second == this) by_start().erase(entry);
    }

    static const IoMemory* holding(uint64_t address, uint64_t nbytes) {
        for (auto entry = by_start().upper_bound(address); entry != by_start().begin();) {
            const IoMemory* memory = (--entry)->second;
            if (memory->present())
                return address + nbytes <= memory->start() + memory->size() ? memory : nullptr;
        }
        return nullptr;
    }

  private:
    uint64_t start() const { return reinterpret_cast<uint64_t>(data()); }
    static std::map<uint64_t, const IoMemory*>& by_start() {
        static auto* mappings = new std::map<uint64_t, const IoMemory*>;
        return *mappings;
    }
};

// A transfer, with the Python object that owns its memory.
class PyRequest : NonCopyable {
  public:
    using Pending = std::deque<std::shared_ptr<PyRequest>>;

    PyRequest(std::shared_ptr<Queue> queue, std::weak_ptr<Pending> pending,
              std::shared_ptr<Transfer> transfer, py::object owner, py::object path, py::object report)
        : queue_(queue),
          pending_(pending),
          transfer_(transfer),
          owner_(owner),
          path_(path),
          report_dropped_failure_(report) {}

    // It stops at the first request that is still running, to keep submitting cheap.
    static void sweep(Pending& pending) {
        while (!pending.empty() && (pending.front()->queue_->inherited() || !pending.front()->running())) {
            // Letting go can run Python code, which may come back here, so it comes last.
            const auto oldest = std::move(pending.front());
            pending.pop_front();
        }
    }

    ~PyRequest() {
        if (outcome_seen_ || queue_->inherited() || !transfer_->write) return;
        if (transfer_->error == 0 || transfer_->error == ECANCELED) return;
        const py::error_scope keep_any_exception_in_flight;
        try {
            report_dropped_failure_(path_, transfer_->error);
        } catch (py::error_already_set& failure) {
            failure.discard_as_unraisable(report_dropped_failure_);
        }
    }

    bool running() const { return !transfer_->done; }

    bool done() {
        if (running()) {
            queue_->refuse_if_inherited();
            return false;
        }
        owner_ = py::none();
        if (const auto pending = pending_.lock()) sweep(*pending);
        return true;
    }

    void finish() {
        while (!done()) wait_interruptibly([this] { return queue_->wait(*transfer_, kSignalCheckMs); });
    }

    int wait() {
        finish();
        outcome_seen_ = true;
        return transfer_->error;
    }

    bool cancel() { return queue_->cancel(*transfer_) && done(); }
    void expedite() { queue_->expedite(*transfer_); }
    bool lost_direct() { return transfer_->done && transfer_->lost_direct; }

    py::bytes checksums() {
        if (running() || transfer_->error != 0 ||
            transfer_->checksums.size() != checksum_count(transfer_->nbytes)) {
            throw std::invalid_argument(
                "this request has no checksums; start it with checksums=True, and wait for it to succeed");
        }
        return as_bytes(transfer_->checksums);
    }

  private:
    const std::shared_ptr<Queue> queue_;
    const std::weak_ptr<Pending> pending_;
    const std::shared_ptr<Transfer> transfer_;
    py::object owner_;
    const py::object path_;
    const py::object report_dropped_failure_;
    bool outcome_seen_ = false;
};

// Holds each request until it is done, because only a thread with the GIL may let go of its memory.
class PyQueue : NonCopyable {
  public:
    PyQueue(std::string engine, uint64_t block_bytes, unsigned depth, unsigned threads, py::object report)
        : report_dropped_failure_(report) {
        without_gil([&] { queue_ = Queue::create({engine, block_bytes, depth, threads}); });
    }
    ~PyQueue() { close(); }

    std::shared_ptr<PyRequest> submit(bool write, std::shared_ptr<File> file, py::object path,
                                      uint64_t offset, bool background, py::object owner, uint64_t address,
                                      uint64_t nbytes, bool checksums) {
        sweep();
        auto transfer =
            std::make_shared<Transfer>(write, file, offset, reinterpret_cast<char*>(address), nbytes,
                                       background ? Priority::kBackground : Priority::kDemand);
        if (checksums) transfer->checksums.resize(checksum_count(nbytes));
        auto request =
            std::make_shared<PyRequest>(queue_, pending_, transfer, owner, path, report_dropped_failure_);
        queue_->submit(transfer);
        return pending_->emplace_back(request);
    }

    void drain() {
        for (sweep(); !pending_->empty(); sweep()) {
            const auto oldest = pending_->front();  // Another thread may sweep it meanwhile.
            oldest->finish();
        }
    }

    void close() {
        without_gil([this] { queue_->close(); });
        sweep();
    }

    Queue& queue() { return *queue_; }

  private:
    void sweep() { PyRequest::sweep(*pending_); }

    const py::object report_dropped_failure_;
    std::shared_ptr<Queue> queue_;
    const std::shared_ptr<PyRequest::Pending> pending_ = std::make_shared<PyRequest::Pending>();
};

void translate_system_error(std::exception_ptr failure) {
    try {
        if (failure) std::rethrow_exception(failure);
    } catch (const std::system_error& error) {
        PyErr_SetObject(PyExc_OSError, py::make_tuple(error.code().value(), error.what()).ptr());
    }
}

void bind_memory(py::module_& module) {
    py::class_<IoMemory>(module, "IoMemory", py::buffer_protocol(), py::module_local())
        .def(py::init<uint64_t, uint64_t, bool>())
        .def("lock", [](IoMemory& memory) { return memory.lock(); })
        .def_buffer([](IoMemory& memory) {
            return py::buffer_info(reinterpret_cast<uint8_t*>(memory.data()),
                                   static_cast<py::ssize_t>(memory.size()));
        });
    module.def("checksums", checksums_of, py::arg("data"),
               "The CRC-32C of each ALIGNMENT bytes, in native byte order. It runs on this thread, without "
               "the GIL.");
    module.def("is_io_memory", [](uint64_t address, uint64_t nbytes) {
        return IoMemory::holding(address, nbytes) != nullptr;
    });
    module.def("is_locked", [](uint64_t address, uint64_t nbytes) {
        const IoMemory* memory = IoMemory::holding(address, nbytes);
        return memory != nullptr && memory->locked();
    });
}

void bind_file(py::module_& module) {
    py::class_<File, std::shared_ptr<File>>(module, "File", py::module_local())
        .def(py::init<int, bool>())
        .def("main_fd", &File::main_fd)
        .def("buffered_fd", &File::buffered_fd)
        .def("direct", &File::direct)
        .def("on_disk", &File::on_disk)
        .def("is_at", &File::is_at)
        .def("allocate", [](const File& file, uint64_t offset, uint64_t nbytes) {
            int error = 0;
            wait_interruptibly([&] { return (error = file.allocate(offset, nbytes)) != EINTR; });
            return error;
        });

    py::class_<Hazards>(module, "Hazards", py::module_local())
        .def(py::init<>())
        .def("clear", &Hazards::clear)
        .def("try_add", &Hazards::try_add);
}

void bind_queue(py::module_& module) {
    py::class_<PyRequest, std::shared_ptr<PyRequest>>(module, "Request", py::module_local())
        .def("done", &PyRequest::done)
        .def("wait", &PyRequest::wait)
        .def("cancel", &PyRequest::cancel)
        .def("expedite", &PyRequest::expedite)
        .def("lost_direct", &PyRequest::lost_direct)
        .def("checksums", &PyRequest::checksums);

    py::class_<PyQueue>(module, "Queue", py::module_local())
        .def(py::init<std::string, uint64_t, unsigned, unsigned, py::object>())
        .def("submit", &PyQueue::submit)
        .def("drain", &PyQueue::drain)
        .def("close", &PyQueue::close)
        .def("inherited", [](PyQueue& self) { return self.queue().inherited(); })
        .def("refuse_if_inherited", [](PyQueue& self) { self.queue().refuse_if_inherited(); })
        .def("set_paused", [](PyQueue& self, bool paused) { self.queue().set_paused(paused); })
        .def("set_faults", [](PyQueue& self, const FaultPlan& plan) { self.queue().set_faults(plan); });

    py::class_<FaultPlan>(module, "FaultPlan", py::module_local())
        .def(
            py::init<bool, bool, uint64_t, double, double, double, double, double, int, uint64_t, int64_t>());
}

}  // namespace
}  // namespace aio

PYBIND11_MODULE(_native, module) {
    py::register_local_exception_translator(aio::translate_system_error);
    aio::bind_memory(module);
    aio::bind_file(module);
    aio::bind_queue(module);
}
