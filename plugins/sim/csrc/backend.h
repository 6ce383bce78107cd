// What makes torch's spare device type, PrivateUse1, into the simulated device. All of it is for good.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/Allocator.h>
#include <c10/core/Device.h>
#include <pybind11/pybind11.h>

#include <string>
#include <vector>

#include "timeline.h"

namespace sim {

inline c10::Device device() { return {c10::DeviceType::PrivateUse1, 0}; }
c10::Allocator* allocator();

Range range_of(const at::Tensor& tensor);
// The same memory as a CPU tensor, which keeps nothing alive and is not checked.
at::Tensor host_view(const at::Tensor& tensor);
bool is_pinned(const at::Tensor& tensor);
bool changes_only_layout(const c10::FunctionSchema& schema);
// Whether the call would return only once a real device had caught up.
bool blocks_host(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments);

void register_device();
void register_kernels();
// Operators are named without "aten::", and with their overload, if any, after a dot.
void register_autocast(const std::vector<std::string>& lower_precision, const std::vector<std::string>& fp32);
void make_hollow();
void bind_process_group(pybind11::module_& module);

}  // namespace sim
