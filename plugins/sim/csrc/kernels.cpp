// Every operator runs its CPU kernel on host aliases of the device's memory, after the timeline has
// checked each access.
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/library.h>

#include <cstring>
#include <set>
#include <string_view>

#include "backend.h"
#include "timeline.h"
#include "trace.h"

namespace sim {
namespace {

constexpr c10::DispatchKeySet kHostKeys(c10::DispatchKey::CPU);
constexpr c10::DispatchKeySet kDeviceKeys(c10::DispatchKey::PrivateUse1);

// Which host tensors real devices accept beside their own, apart from scalars that are only read.
bool accepts_host_tensor(std::string_view op, std::string_view argument) {
    return op == "aten::copy_" ||
           (argument == "indices" && op.find("index") != op.npos && op.find("_indices") == op.npos);
}

void note_access(const at::Tensor& tensor, bool writes, const char* op) {
    if (tensor.numel() > 0) Timeline::instance().compute(range_of(tensor), writes, op);
}

at::Tensor laid_out_like(const at::Tensor& model, c10::Storage storage, c10::DispatchKeySet keys) {
    auto tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, model.dtype());
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(model.sizes(), model.strides(),
                                                        model.storage_offset());
    tensor._set_conj(model.is_conj());
    tensor._set_neg(model.is_neg());
    return tensor;
}

// One call of a CPU kernel.
class HostCall {
  public:
    explicit HostCall(const c10::FunctionSchema& schema) : op_(schema.name().c_str()) {}

    void move_to_host(c10::IValue& value, const c10::Argument& argument) {
        if (value.isDevice() && value.toDevice().is_privateuseone()) {
            value = c10::Device(c10::kCPU);
            return;
        }
        map_tensors(value, [&](const at::Tensor& tensor) { return alias_on_host(tensor, argument); });
    }

    // A kernel may have resized an output, and even given it new memory.
    void adopt_resizes() {
        for (const auto& [on_device, on_host] : storages_) {
            if (on_host.data() == on_device.data()) continue;
            on_device.set_data_ptr_noswap(uploaded(on_host));
            on_device.set_nbytes(on_host.nbytes());
        }
        for (const auto& [on_device, on_host, written] : tensors_) {
            if (!written ||
                (on_device.sizes() == on_host.sizes() && on_device.strides() == on_host.strides())) {
                continue;
            }
            on_device.unsafeGetTensorImpl()->set_sizes_and_strides(on_host.sizes(), on_host.strides(),
                                                                   on_host.storage_offset());
            note_access(on_device, true, op_);
        }
    }

    void move_to_device(c10::IValue& value) {
        map_tensors(value, [&](const at::Tensor& tensor) { return result_on_device(tensor); });
    }

  private:
    struct Alias {
        at::Tensor on_device;
        at::Tensor on_host;
        bool written;
    };

    template <typename Function>
    static void map_tensors(c10::IValue& value, const Function& function) {
        if (value.isTensor()) {
            if (value.toTensor().defined()) value = function(value.toTensor());
        } else if (value.isTensorList() || value.isOptionalTensorList()) {
            auto items = value.toList().copy();
            for (std::size_t i = 0; i < items.size(); ++i) {
                c10::IValue item = items.get(i);
                map_tensors(item, function);
                items.set(i, std::move(item));
            }
            value = std::move(items);
        }
    }

    static c10::DataPtr uploaded(const c10::Storage& on_host) {
        c10::DataPtr memory = allocator()->allocate(on_host.nbytes());
        if (Timeline::instance().moves(on_host.nbytes()))
            std::memcpy(memory.get(), on_host.data(), on_host.nbytes());
        return memory;
    }

    at::Tensor alias_on_host(const at::Tensor& tensor, const c10::Argument& argument) {
        const bool writes = argument.alias_info() && argument.alias_info()->isWrite();
        if (!tensor.is_privateuseone()) {
            TORCH_CHECK(tensor.is_cpu() &&
                            ((tensor.dim() == 0 && !writes) || accepts_host_tensor(op_, argument.name())),
                        "Expected all tensors to be on the same device, but found at least two devices, ",
                        device(), " and ", tensor.device(), "! (argument '", argument.name(), "' of ", op_,
                        ")");
            if (writes) tensors_.push_back({tensor, tensor, false});
            return tensor;
        }
        note_access(tensor, writes, op_);
        // Kernels detect in-place use and overlap by identity, so equal tensors and storages must stay equal.
        for (Alias& alias : tensors_) {
            if (!alias.on_device.is_same(tensor)) continue;
            alias.written |= writes;
            return alias.on_host;
        }
        tensors_.push_back(
            {tensor, laid_out_like(tensor, storage_on_host(tensor.storage()), kHostKeys), writes});
        return tensors_.back().on_host;
    }

    c10::Storage storage_on_host(const c10::Storage& storage) {
        for (const auto& [on_device, on_host] : storages_) {
            if (on_device.is_alias_of(storage)) return on_host;
        }
        c10::DataPtr borrowed(const_cast<void*>(storage.data()), c10::Device(c10::kCPU));
        storages_.emplace_back(
            storage, c10::Storage(c10::Storage::use_byte_size_t(), storage.nbytes(), std::move(borrowed),
                                  c10::GetCPUAllocator(), storage.resizable()));
        return storages_.back().second;
    }

    at::Tensor result_on_device(const at::Tensor& result) {
        for (const Alias& alias : tensors_) {
            if (alias.on_host.is_same(result)) return alias.on_device;
        }
        TORCH_CHECK_NOT_IMPLEMENTED(result.layout() == c10::kStrided && !result.is_quantized(),
                                    "sim has only dense tensors, but ", op_, " returns another kind");
        for (const auto& [on_device, on_host] : storages_) {
            if (on_host.is_alias_of(result.storage())) return laid_out_like(result, on_device, kDeviceKeys);
        }
        c10::Storage storage(c10::Storage::use_byte_size_t(), result.storage().nbytes(),
                             uploaded(result.storage()), allocator(), /*resizable=*/true);
        return laid_out_like(result, std::move(storage), kDeviceKeys);
    }

    const char* op_;
    std::vector<Alias> tensors_;
    std::vector<std::pair<c10::Storage, c10::Storage>> storages_;
};

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
    // What the kernel calls in turn is no business of autograd, nor of the CPU's autocast.
    const c10::impl::ExcludeDispatchKeyGuard below_autograd(
        c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset);
    const c10::FunctionSchema& schema = op.schema();
    HostCall call(schema);
    const std::size_t first = stack->size() - schema.arguments().size();
    if (blocks_host(op, torch::jit::last(*stack, schema.arguments().size()))) {
        Timeline::instance().note_host_wait();
    }
    for (std::size_t i = first; i < stack->size(); ++i) {
        call.move_to_host((*stack)[i], schema.arguments()[i - first]);
    }
    op.redispatchBoxed(kHostKeys, stack);
    call.adopt_resizes();
    for (std::size_t i = first; i < stack->size(); ++i) call.move_to_device((*stack)[i]);
}

// The CPU's kernels for views and layout changes work on any device's tensors.
void run_in_place(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
    op.redispatchBoxed(kHostKeys, stack);
}

void require_first_device(std::optional<c10::Device> wanted) {
    TORCH_CHECK(!wanted || wanted->index() <= 0, "sim has one device, so there is no ", *wanted);
}

at::Tensor empty(c10::IntArrayRef size, std::optional<c10::ScalarType> dtype, std::optional<c10::Layout>,
                 std::optional<c10::Device> wanted, std::optional<bool> pin_memory,
                 std::optional<c10::MemoryFormat> format) {
    require_first_device(wanted);
    Trace::instance().add({"allocate", "aten::empty"});
    TORCH_CHECK(!pin_memory.value_or(false), "Only dense CPU tensors can be pinned");
    return at::detail::empty_generic(size, allocator(), kDeviceKeys, c10::dtype_or_default(dtype), format);
}

at::Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride, std::optional<c10::ScalarType> dtype,
                         std::optional<c10::Layout>, std::optional<c10::Device> wanted, std::optional<bool>) {
    require_first_device(wanted);
    Trace::instance().add({"allocate", "aten::empty_strided"});
    return at::detail::empty_strided_generic(size, stride, allocator(), kDeviceKeys,
                                             c10::dtype_or_default(dtype));
}

at::Tensor& set_empty(at::Tensor& tensor) {
    const c10::Storage storage(c10::Storage::use_byte_size_t(), 0, allocator(), /*resizable=*/true);
    tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(storage);
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(c10::IntArrayRef{0}, c10::IntArrayRef{1}, 0);
    return tensor;
}

}  // namespace

Range range_of(const at::Tensor& tensor) {
    const auto itemsize = tensor.element_size();
    const auto begin =
        reinterpret_cast<Address>(tensor.storage().data()) + tensor.storage_offset() * itemsize;
    return {begin, begin + at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), itemsize)};
}

at::Tensor host_view(const at::Tensor& tensor) {
    c10::DataPtr borrowed(const_cast<void*>(tensor.storage().data()), c10::Device(c10::kCPU));
    return laid_out_like(
        tensor, {c10::Storage::use_byte_size_t(), tensor.storage().nbytes(), std::move(borrowed)}, kHostKeys);
}

bool is_pinned(const at::Tensor& tensor) {
    const auto begin = reinterpret_cast<Address>(tensor.const_data_ptr());
    return Timeline::instance().is_pinned({begin, begin + 1});
}

bool blocks_host(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
    const c10::FunctionSchema& schema = op.schema();
    if (schema.name() == "aten::copy_") {
        const at::Tensor &to = arguments[0].toTensor(), &from = arguments[1].toTensor();
        return to.is_cpu() != from.is_cpu() && to.numel() > 0 &&
               !(arguments[2].toBool() && is_pinned(to.is_cpu() ? to : from));
    }
    if (arguments.size() > 1 && arguments[1].isOptionalTensorList()) {
        // Indices on the host are uploaded, and masks are counted, unless one number is assigned.
        const bool fills = arguments.size() > 2 && arguments[2].isTensor() &&
                           arguments[2].toTensor().is_cpu() && arguments[2].toTensor().numel() == 1;
        for (const c10::IValue& index : arguments[1].toListRef()) {
            if (!index.isTensor() || !index.toTensor().defined()) continue;
            if (index.toTensor().is_cpu() || (index.toTensor().element_size() == 1 && !fills)) return true;
        }
        return false;
    }
    if (schema.name() == "aten::repeat_interleave") return arguments.back().isNone();
    return op.hasTag(at::Tag::data_dependent_output) || op.hasTag(at::Tag::dynamic_output_shape);
}

bool changes_only_layout(const c10::FunctionSchema& schema) {
    if (schema.name() == "aten::set_" || schema.name() == "aten::resize_") return true;
    if (schema.name() == "aten::is_set_to") return true;
    const c10::AliasInfo* alias = schema.returns().empty() ? nullptr : schema.returns()[0].alias_info();
    return alias && !alias->isWrite();
}

void register_kernels() {
    auto& aten =
        *new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::PrivateUse1, __FILE__, 0);
    aten.impl("empty.memory_format", &empty);
    aten.impl("empty_strided", &empty_strided);
    aten.impl("set_", &set_empty);
    aten.impl("record_stream", [](at::Tensor&, c10::Stream) {});

    // These have no CPU kernel as such, but a generic one that picks its code by device type.
    const std::set<std::string> generic{"aten::copy_", "aten::convolution", "aten::convolution_backward",
                                        "aten::_grouped_mm"};
    // A fallback alone would lose to torch's generic kernels, some of which round unlike the CPU's.
    auto& dispatcher = c10::Dispatcher::singleton();
    for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
        const auto op = dispatcher.findSchema(name);
        if (!op || name.getNamespace() != "aten" ||
            op->hasKernelForDispatchKey(c10::DispatchKey::PrivateUse1)) {
            continue;
        }
        const std::string full_name = c10::toString(name);
        if (!op->hasKernelForDispatchKey(c10::DispatchKey::CPU) && !generic.count(full_name)) continue;
        aten.impl(full_name.c_str(), changes_only_layout(op->schema())
                                         ? torch::CppFunction::makeFromBoxedFunction<&run_in_place>()
                                         : torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
    }

    auto& others = *new torch::Library(torch::Library::IMPL, "_", c10::DispatchKey::PrivateUse1, __FILE__, 0);
    others.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_host>());

    // torch 2.8 gives this to every device but the spare one. Collectives cannot be dispatched without it.
    constexpr auto autograd = c10::DispatchKey::AutogradPrivateUse1;
    if (!dispatcher.hasBackendFallbackForDispatchKey(autograd)) {
        (new torch::Library(torch::Library::IMPL, "_", autograd, __FILE__, 0))
            ->fallback(torch::autograd::basicAutogradNotImplementedFallback());
    }
}

}  // namespace sim
