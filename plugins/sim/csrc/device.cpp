// The allocator, device guard and hooks. In Python they would abort the process on an error in backward,
// because torch calls them from destructors.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/version.h>

#include <algorithm>
#include <cstring>
#include <mutex>
#include <set>
#include <utility>

#include "backend.h"
#include "timeline.h"
#include "trace.h"

namespace sim {
namespace {

void copy_within_device(void* destination, const void* source, std::size_t nbytes) {
    if (!Timeline::instance().moves(nbytes)) return;
    const auto begin = reinterpret_cast<Address>(source);
    Timeline::instance().compute({begin, begin + nbytes}, false, "storage copy");
    std::memcpy(destination, source, nbytes);
}

#if TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR < 9
using AllocatorBase = c10::Allocator;
#else
// What `torch.accelerator` demands for its memory functions. There is no cache: freeing frees.
struct AllocatorBase : c10::DeviceAllocator {
    bool initialized() override { return true; }
    void emptyCache(c10::MempoolId_t) override {}
    void recordStream(const c10::DataPtr&, c10::Stream) override {}
    void resetAccumulatedStats(c10::DeviceIndex) override {}
    void resetPeakStats(c10::DeviceIndex) override { Timeline::instance().reset_peak(); }
    c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex) override {
        const Usage usage = Timeline::instance().usage();
        c10::CachingDeviceAllocator::DeviceStats stats;
        auto& all_pools = stats.allocated_bytes[0];
        all_pools.current = usage.allocated_bytes;
        all_pools.peak = usage.peak_bytes;
        stats.reserved_bytes = stats.allocated_bytes;
        return stats;
    }
};
#endif

struct Allocator final : AllocatorBase {
    static void release(void* block) {
        if (block) Timeline::instance().free(block);
    }

    c10::DataPtr allocate(std::size_t nbytes) override {
        void* block = nbytes ? Timeline::instance().allocate(nbytes) : nullptr;
        TORCH_CHECK_WITH(OutOfMemoryError, block || !nbytes, "sim is out of memory: asked for ", nbytes,
                         " bytes, with ", Timeline::instance().usage().allocated_bytes, " of ",
                         Timeline::instance().usage().capacity_bytes, " in use");
        return {block, block, &release, device()};
    }
    c10::DeleterFnPtr raw_deleter() const override { return &release; }
    void copy_data(void* destination, const void* source, std::size_t nbytes) const override {
        copy_within_device(destination, source, nbytes);
    }
};

// For `Tensor.pin_memory`. DistributedDataParallel asserts that the result calls itself pinned.
struct PinnedAllocator final : c10::Allocator {
    static PinnedAllocator& instance() {
        static auto* const allocator = new PinnedAllocator;
        return *allocator;
    }
    static void release(void* block) {
        const std::lock_guard lock(instance().mutex);
        instance().blocks.erase(block);
        c10::free_cpu(block);
    }

    c10::DataPtr allocate(std::size_t nbytes) override {
        void* block = c10::alloc_cpu(nbytes);
        const std::lock_guard lock(mutex);
        if (block) blocks.insert(block);
        return {block, block, &release, c10::Device(c10::kCPU)};
    }
    void copy_data(void* destination, const void* source, std::size_t nbytes) const override {
        default_copy_data(destination, source, nbytes);
    }
    bool owns(const void* block) {
        const std::lock_guard lock(mutex);
        return blocks.count(block);
    }

    std::mutex mutex;
    std::set<const void*> blocks;
};

// All of torch's streams are the compute stream, so its events carry only the collective that they are
// behind.
struct Guard final : c10::impl::DeviceGuardImplInterface {
    static c10::Stream stream(StreamId id) {
        return c10::Stream(c10::Stream::UNSAFE, device(), static_cast<c10::StreamId>(id));
    }
    static void wait_for_compute(Tick behind) {
        Timeline::instance().note_host_wait(behind);
        Trace::instance().add({"synchronize stream", "torch.Stream"});
    }

    c10::DeviceType type() const override { return device().type(); }
    c10::DeviceIndex deviceCount() const noexcept override { return 1; }
    c10::Device getDevice() const override { return device(); }
    void setDevice(c10::Device wanted) const override {
        TORCH_CHECK(wanted.index() <= 0, "sim has one device, so there is no ", wanted);
    }
    void uncheckedSetDevice(c10::Device) const noexcept override {}
    c10::Device exchangeDevice(c10::Device wanted) const override {
        setDevice(wanted);
        return device();
    }
    c10::Stream getStream(c10::Device) const noexcept override { return stream(Timeline::torch_stream); }
    c10::Stream getDefaultStream(c10::Device) const override { return stream(0); }
    c10::Stream getNewStream(c10::Device, int) const override {
        return stream(Timeline::instance().new_stream().id);
    }
    c10::Stream exchangeStream(c10::Stream next) const noexcept override {
        return stream(std::exchange(Timeline::torch_stream, next.id()));
    }
    bool queryStream(const c10::Stream&) const override { return true; }
    void synchronizeStream(const c10::Stream& stream) const override {
        wait_for_compute(Timeline::instance().behind(stream.id()));
    }
    void record(void** event, const c10::Stream& stream, c10::DeviceIndex, c10::EventFlag) const override {
        *event = reinterpret_cast<void*>(Timeline::instance().behind(stream.id()));
    }
    void block(void* event, const c10::Stream& stream) const override {
        Timeline::instance().put_behind(stream.id(), reinterpret_cast<Tick>(event));
    }
    bool queryEvent(void*) const override { return true; }
    void synchronizeEvent(void* event) const override { wait_for_compute(reinterpret_cast<Tick>(event)); }
    void synchronizeDevice(c10::DeviceIndex) const override { Timeline::instance().synchronize_device(); }
};

struct Hooks final : at::PrivateUse1HooksInterface {
    bool isBuilt() const override { return true; }
    bool isAvailable() const override { return true; }
    bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
    // Kernels are the CPU's, and so are their generators: one seed gives the same numbers on both.
    const at::Generator& getDefaultGenerator(c10::DeviceIndex) const override {
        return at::detail::getDefaultCPUGenerator();
    }
    at::Generator getNewGenerator(c10::DeviceIndex) const override {
        return at::detail::createCPUGenerator();
    }
    c10::Allocator* getPinnedMemoryAllocator() const override { return &PinnedAllocator::instance(); }
    bool isPinnedPtr(const void* data) const override { return PinnedAllocator::instance().owns(data); }
    void resizePrivateUse1Bytes(const c10::Storage& storage, std::size_t nbytes) const override {
        c10::DataPtr resized = allocator()->allocate(nbytes);
        copy_within_device(resized.get(), storage.data(), std::min(nbytes, storage.nbytes()));
        storage.set_data_ptr_noswap(std::move(resized));
        storage.set_nbytes(nbytes);
    }
};

// Autograd counts devices once, at the first backward of the process. If that ran before sim existed, there
// is no thread for it, and the only way to start one is a protected method.
struct AutogradThreads : torch::autograd::Engine {
    static void ensure() {
        Engine& engine = Engine::get_default_engine();
        engine.initialize_device_threads_pool();
        if ((engine.*&AutogradThreads::device_ready_queues_).empty()) {
            (engine.*&AutogradThreads::start_device_threads)();
        }
    }
};

}  // namespace

c10::Allocator* allocator() {
    static auto* const instance = new Allocator;
    return instance;
}

void register_device() {
    c10::SetAllocator(c10::DeviceType::PrivateUse1, allocator());
    c10::impl::DeviceGuardImplRegistrar(c10::DeviceType::PrivateUse1, new Guard);
    at::RegisterPrivateUse1HooksInterface(new Hooks);
    AutogradThreads::ensure();
}

}  // namespace sim
