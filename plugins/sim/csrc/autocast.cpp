// Autocast goes through torch's own cast cache, which keeps the cast copies of weights as on a GPU.
#include <ATen/autocast_mode.h>
#include <torch/library.h>

#include "backend.h"

namespace sim {
namespace {

template <bool kLowerPrecision>
void cast_and_call(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::DispatchKey::AutocastPrivateUse1);
    const auto dtype = kLowerPrecision ? at::autocast::get_autocast_dtype(device().type()) : at::kFloat;
    for (auto value = stack->end() - op.schema().arguments().size(); value != stack->end(); ++value) {
        if (value->isTensor()) *value = at::autocast::cached_cast(dtype, value->toTensor(), device().type());
    }
    op.callBoxed(stack);
}

}  // namespace

void register_autocast(const std::vector<std::string>& lower_precision,
                       const std::vector<std::string>& fp32) {
    constexpr auto key = c10::DispatchKey::AutocastPrivateUse1;
    (new torch::Library(torch::Library::IMPL, "_", key, __FILE__, 0))
        ->fallback(torch::CppFunction::makeFallthrough());
    auto& aten = *new torch::Library(torch::Library::IMPL, "aten", key, __FILE__, 0);
    for (const std::string& name : lower_precision) {
        aten.impl(name.c_str(), torch::CppFunction::makeFromBoxedFunction<&cast_and_call<true>>());
    }
    for (const std::string& name : fp32) {
        aten.impl(name.c_str(), torch::CppFunction::makeFromBoxedFunction<&cast_and_call<false>>());
    }
}

}  // namespace sim
