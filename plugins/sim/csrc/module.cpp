// Importing this module changes nothing in torch: `register_backend` does.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "backend.h"
#include "timeline.h"
#include "trace.h"

namespace py = pybind11;

PYBIND11_MODULE(_native, module) {
    using sim::Address;
    using sim::Event;
    using sim::Stream;
    static auto& timeline = sim::Timeline::instance();

    module.attr("TORCH_VERSION") = SIM_TORCH_VERSION;

    module.def("register_backend",
               [](const std::vector<std::string>& lower_precision, const std::vector<std::string>& fp32) {
                   sim::register_kernels();
                   sim::register_autocast(lower_precision, fp32);
                   // Autograd's new thread takes the GIL before it reports that it has started.
                   const py::gil_scoped_release release;
                   sim::register_device();
               });

    py::class_<Event>(module, "Event", py::module_local())
        .def("done", [](const Event& event) { return timeline.done(event); })
        .def("synchronize", [](const Event& event) { timeline.synchronize(event); });

    py::class_<Stream>(module, "Stream", py::module_local())
        .def("record", [](Stream& stream) { return timeline.record(stream); })
        .def("wait", [](Stream& stream, const Event& event) { timeline.wait(stream, event); })
        .def("copy", [](Stream& stream, Address device, Address host, std::size_t nbytes, bool to_host) {
            timeline.copy(stream, {device, device + nbytes}, {host, host + nbytes}, to_host);
        });

    module.def("new_stream", [] { return timeline.new_stream(); });
    module.def(
        "compute_stream", [] { return &timeline.compute_stream(); }, py::return_value_policy::reference);
    module.def("synchronize", [] { timeline.synchronize_device(); });

    module.def("add_pinned", [](Address begin, Address end) { timeline.add_pinned({begin, end}); });
    module.def("remove_pinned", [](Address begin, Address end) { timeline.remove_pinned({begin, end}); });
    module.def("is_pinned", [](Address begin, Address end) { return timeline.is_pinned({begin, end}); });

    module.def("allocated_bytes", [] { return timeline.usage().allocated_bytes; });
    module.def("peak_bytes", [] { return timeline.usage().peak_bytes; });
    module.def("reset_peak", [] { timeline.reset_peak(); });
    module.def("capacity_bytes", [] { return timeline.usage().capacity_bytes; });
    module.def("set_capacity", [](std::size_t nbytes) { timeline.set_capacity(nbytes); });
    module.def("host_waits", [] { return timeline.host_waits(); });
    module.def("pinned_bytes", [] { return timeline.usage().pinned_bytes; });

    sim::bind_process_group(module);

    static auto& trace = sim::Trace::instance();
    module.def("make_hollow", &sim::make_hollow);
    module.def("trace", [](const std::string& kind, const std::string& name) { trace.add({kind, name}); });
    module.def("start_trace", [] {
        trace.start();
        const Py_tracefunc count_calls = [](PyObject*, PyFrameObject*, int what, PyObject*) {
            if (what == PyTrace_CALL || what == PyTrace_C_CALL) trace.count_call();
            return 0;
        };
        PyEval_SetProfile(count_calls, nullptr);
    });
    module.def("stop_trace", [] {
        PyEval_SetProfile(nullptr, nullptr);
        py::list commands;
        for (const auto& [kind, name, stream, event, nbytes, flops, calls] : trace.stop()) {
            commands.append(py::make_tuple(kind, name, stream, event, nbytes, flops, calls));
        }
        return commands;
    });
}
