// The torch.distributed backend. It hands every call to offload_sim/_process_group.py. A process group
// written wholly in Python would bypass the dispatcher, which NCCL does not, and could not share a group with
// gloo.
#include <pybind11/chrono.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "backend.h"
#include "timeline.h"

namespace sim {
namespace {

namespace py = pybind11;
using Tensors = std::vector<at::Tensor>;
using Sizes = std::vector<std::int64_t>;
using WorkPtr = c10::intrusive_ptr<c10d::Work>;

// torch calls and drops backends and works without the GIL.
class PythonObject {
  public:
    explicit PythonObject(py::object object) : object_(object.release()) {}
    PythonObject(const PythonObject&) = delete;
    ~PythonObject() {
        if (!Py_IsInitialized()) return;
        const py::gil_scoped_acquire gil;
        object_.dec_ref();
    }

    template <typename Result = void, typename... Arguments>
    Result call(const char* method, const Arguments&... arguments) const {
        const py::gil_scoped_acquire gil;
        return object_.attr(method)(arguments...).template cast<Result>();
    }

  private:
    py::handle object_;
};

class Work final : public c10d::Work {
  public:
    explicit Work(py::object work) : work_(std::move(work)) {}

    bool isCompleted() override { return work_.call<bool>("is_completed"); }
    void synchronize() override { wait(kNoTimeout); }
    bool wait(std::chrono::milliseconds timeout) override { return work_.call<bool>("wait", timeout); }
    Tensors result() override { return work_.call<Tensors>("result"); }
    // NCCL's future is complete at once too, and orders whoever uses it.
    c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
        const Tensors outputs = result();
        wait(kNoTimeout);
        auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
        future->markCompleted(outputs);
        return future;
    }

  private:
    PythonObject work_;
};

class Backend final : public c10d::Backend {
  public:
    Backend(int rank, int size, py::object group) : c10d::Backend(rank, size), group_(std::move(group)) {}

    const std::string getBackendName() const override { return "sim"; }
    void setSequenceNumberForGroup() override {}
    std::uint64_t getSequenceNumberForGroup() override {
        return group_.call<std::uint64_t>("sequence_number");
    }
    void shutdown() override { group_.call("shutdown"); }
    void abort() override { group_.call("abort"); }

    WorkPtr barrier(const c10d::BarrierOptions&) override { return launch("barrier", {}, {}); }
    WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
        return launch("broadcast", tensors, tensors, "", options.rootRank);
    }
    WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
        return launch("all_reduce", tensors, tensors, name(options.reduceOp));
    }
    WorkPtr allreduce_coalesced(Tensors& tensors, const c10d::AllreduceCoalescedOptions& options) override {
        return allreduce(tensors, options);
    }
    WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& options) override {
        return launch("reduce", tensors, tensors, name(options.reduceOp), options.rootRank);
    }
    WorkPtr allgather(std::vector<Tensors>& outputs, Tensors& inputs,
                      const c10d::AllgatherOptions&) override {
        return launch("all_gather", only(outputs), inputs);
    }
    WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input, const c10d::AllgatherOptions&) override {
        return launch("all_gather_into_tensor", {output}, {input});
    }
    WorkPtr allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                            const c10d::AllgatherOptions&) override {
        return launch("all_gather_into_tensor", outputs, inputs);
    }
    WorkPtr gather(std::vector<Tensors>& outputs, Tensors& inputs,
                   const c10d::GatherOptions& options) override {
        return launch("gather", only(outputs), inputs, "", options.rootRank);
    }
    WorkPtr scatter(Tensors& outputs, std::vector<Tensors>& inputs,
                    const c10d::ScatterOptions& options) override {
        return launch("scatter", outputs, only(inputs), "", options.rootRank);
    }
    WorkPtr reduce_scatter(Tensors& outputs, std::vector<Tensors>& inputs,
                           const c10d::ReduceScatterOptions& options) override {
        return launch("reduce_scatter", outputs, only(inputs), name(options.reduceOp));
    }
    WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                                 const c10d::ReduceScatterOptions& options) override {
        return launch("reduce_scatter_tensor", {output}, {input}, name(options.reduceOp));
    }
    WorkPtr reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                            const c10d::ReduceScatterOptions& options) override {
        return launch("reduce_scatter_tensor", outputs, inputs, name(options.reduceOp));
    }
    WorkPtr alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions&) override {
        return launch("all_to_all", outputs, inputs);
    }
    WorkPtr alltoall_base(at::Tensor& output, at::Tensor& input, Sizes& output_splits, Sizes& input_splits,
                          const c10d::AllToAllOptions&) override {
        return launch("all_to_all_single", {output}, {input}, "", std::nullopt, output_splits, input_splits);
    }

  private:
    static Tensors only(const std::vector<Tensors>& lists) {
        TORCH_CHECK_VALUE(lists.size() <= 1,
                          "sim: a process has one device, so it takes one list of tensors");
        return lists.empty() ? Tensors{} : lists[0];
    }

    static const char* name(const c10d::ReduceOp& op) {
        static constexpr const char* kNames[] = {"SUM",  "AVG", "PRODUCT", "MIN",       "MAX",
                                                 "BAND", "BOR", "BXOR",    "PREMUL_SUM"};
        return op.op_ < std::size(kNames) ? kNames[op.op_] : "UNUSED";
    }

    WorkPtr launch(const char* op, const Tensors& outputs, const Tensors& inputs, const char* reduction = "",
                   std::optional<std::int64_t> root = {}, const Sizes& output_splits = {},
                   const Sizes& input_splits = {}) {
        const py::gil_scoped_acquire gil;
        return c10::make_intrusive<Work>(group_.call<py::object>("launch", op, outputs, inputs, reduction,
                                                                 root, output_splits, input_splits));
    }

    PythonObject group_;
};

std::vector<Range> ranges_of(const Tensors& tensors) {
    std::vector<Range> ranges;
    for (const at::Tensor& tensor : tensors) {
        if (tensor.numel() > 0) ranges.push_back(range_of(tensor));
    }
    return ranges;
}

}  // namespace

void bind_process_group(pybind11::module_& module) {
    module.def("new_backend", [](int rank, int size, py::object group) -> c10::intrusive_ptr<c10d::Backend> {
        return c10::make_intrusive<Backend>(rank, size, std::move(group));
    });
    module.def("never_block", [] { Timeline::never_blocks = true; });
    module.def("host_view", &host_view);
    module.def("launch_collective", [](Stream& stream, const Tensors& reads, const Tensors& writes,
                                       const std::string& op, std::size_t nbytes) {
        return Timeline::instance().launch_collective(stream, ranges_of(reads), ranges_of(writes), op,
                                                      nbytes);
    });
    module.def("finish_collective",
               [](const Event& event) { Timeline::instance().finish_collective(event.behind); });
    module.def("put_compute_behind", [](const Event& event) {
        Timeline::instance().put_behind(Timeline::torch_stream, event.behind);
    });
}

}  // namespace sim
