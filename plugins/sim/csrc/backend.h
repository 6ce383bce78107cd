// What makes torch's spare device type, PrivateUse1, into the simulated device. All of it is for good.
#pragma once

#include <c10/core/Allocator.h>
#include <c10/core/Device.h>

#include <string>
#include <vector>

namespace sim {

inline c10::Device device() { return {c10::DeviceType::PrivateUse1, 0}; }
c10::Allocator* allocator();

void register_device();
void register_kernels();
// Operators are named without "aten::", and with their overload, if any, after a dot.
void register_autocast(const std::vector<std::string>& lower_precision, const std::vector<std::string>& fp32);

}  // namespace sim
