// The parts of a device that torch takes only as C++ objects: two allocators, a device guard and the hooks.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <atomic>
#include <chrono>
#include <map>
#include <mutex>
#include <thread>

// From Python's stable ABI, so that its headers need not be installed.
extern "C" {
int PyGILState_Ensure();
void PyGILState_Release(int state);
void PyErr_Fetch(void **type, void **value, void **traceback);
void PyErr_Restore(void *type, void *value, void *traceback);
}

namespace {

constexpr auto TYPE = c10::DeviceType::PrivateUse1;
const c10::Device DEVICE(TYPE, 0);

// device_runtime.py has the other side of these.
enum Status { DONE = 1, OUT_OF_MEMORY = 2 };
struct Reply {
    int status;
    void *address;
    char message[1024] = "A call to the device was interrupted.";
};
struct Driver {
    void (*allocate)(Reply *, size_t bytes);
    void (*copy)(Reply *, void *destination, const void *source, size_t bytes);
    void (*free)(void *address);
} driver;

std::atomic<bool> closed;
std::atomic<int> frees_under_way;

void check(const Reply &reply) {
    TORCH_CHECK_WITH(OutOfMemoryError, reply.status != OUT_OF_MEMORY, reply.message);
    TORCH_CHECK(reply.status == DONE, reply.message);
}

void check(c10::Device device) {
    TORCH_CHECK(device.index() <= 0, "There is no ", device, ". The only such device is ", DEVICE, ".");
}

// Tensors die on any thread, while an exception unwinds Python's stack, and after Python has stopped.
void give_back(void *address) {
    ++frees_under_way;
    if (!closed) {
        void *type, *value, *traceback;
        int state = PyGILState_Ensure();
        PyErr_Fetch(&type, &value, &traceback);
        driver.free(address);
        PyErr_Restore(type, value, traceback);
        PyGILState_Release(state);
    }
    --frees_under_way;
}

struct DeviceMemory final : c10::DeviceAllocator {
    struct Block {
        DeviceMemory *owner;
        void *address;
        size_t bytes;
    };
    std::mutex mutex;  // never held while Python runs
    c10::CachingAllocator::Stat in_use;

    c10::DataPtr allocate(size_t bytes) override {
        if (bytes == 0) return {nullptr, DEVICE};
        Reply reply{};
        driver.allocate(&reply, bytes);
        check(reply);
        std::lock_guard lock(mutex);
        in_use.increase(bytes);
        return {reply.address, new Block{this, reply.address, bytes}, release, DEVICE};
    }

    static void release(void *context) {
        std::unique_ptr<Block> block(static_cast<Block *>(context));
        give_back(block->address);
        std::lock_guard lock(block->owner->mutex);
        block->owner->in_use.decrease(block->bytes);
    }

    void copy_data(void *destination, const void *source, size_t bytes) const override {
        if (bytes == 0) return;
        Reply reply{};
        driver.copy(&reply, destination, source, bytes);
        check(reply);
    }

    c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex) override {
        std::lock_guard lock(mutex);
        c10::CachingDeviceAllocator::DeviceStats stats;
        stats.allocated_bytes[0] = stats.reserved_bytes[0] = in_use;
        return stats;
    }

    void resetAccumulatedStats(c10::DeviceIndex) override {
        std::lock_guard lock(mutex);
        in_use.reset_accumulated();
    }

    void resetPeakStats(c10::DeviceIndex) override {
        std::lock_guard lock(mutex);
        in_use.reset_peak();
    }

    bool initialized() override { return true; }
    void emptyCache(c10::MempoolId_t) override {}
    void recordStream(const c10::DataPtr &, c10::Stream) override {}
};

// `pin_memory` asks the accelerator for host memory. This is ordinary memory, remembered so that `is_pinned` is true.
struct PinnedMemory final : c10::Allocator {
    static inline auto &mutex = *new std::mutex;
    static inline auto &ends = *new std::map<const char *, const char *>;

    c10::DataPtr allocate(size_t bytes) override {
        auto start = static_cast<char *>(c10::GetDefaultCPUAllocator()->raw_allocate(bytes));
        std::lock_guard lock(mutex);
        if (start) ends[start] = start + bytes;
        return {start, start, release, c10::DeviceType::CPU};
    }

    static void release(void *start) {
        std::lock_guard lock(mutex);
        ends.erase(static_cast<char *>(start));
        c10::GetDefaultCPUAllocator()->raw_deallocate(start);
    }

    static bool holds(const char *byte) {
        std::lock_guard lock(mutex);
        auto next = ends.upper_bound(byte);
        return next != ends.begin() && byte < std::prev(next)->second;
    }

    void copy_data(void *destination, const void *source, size_t bytes) const override {
        default_copy_data(destination, source, bytes);
    }
};

// One device with one stream, whose work is always finished.
struct Guard final : c10::impl::DeviceGuardImplInterface {
    c10::DeviceType type() const override { return TYPE; }
    c10::DeviceIndex deviceCount() const noexcept override { return 1; }
    c10::Device getDevice() const override { return DEVICE; }
    void setDevice(c10::Device device) const override { check(device); }
    void uncheckedSetDevice(c10::Device) const noexcept override {}
    c10::Device exchangeDevice(c10::Device device) const override {
        check(device);
        return DEVICE;
    }

    c10::Stream getStream(c10::Device) const override { return c10::Stream(c10::Stream::DEFAULT, DEVICE); }
    c10::Stream getDefaultStream(c10::Device) const override { return getStream(DEVICE); }
    c10::Stream getNewStream(c10::Device, int) const override { return getStream(DEVICE); }
    c10::Stream exchangeStream(c10::Stream) const override { return getStream(DEVICE); }
    bool queryStream(const c10::Stream &) const override { return true; }
    void synchronizeStream(const c10::Stream &) const override {}
    void synchronizeDevice(c10::DeviceIndex) const override {}

    void record(void **, const c10::Stream &, c10::DeviceIndex, c10::EventFlag) const override {}
    void block(void *, const c10::Stream &) const override {}
    bool queryEvent(void *) const override { return true; }
    void synchronizeEvent(void *) const override {}
};

struct Hooks final : at::PrivateUse1HooksInterface {
    c10::Allocator *pinned = new PinnedMemory;

    bool isBuilt() const override { return true; }
    bool isAvailable() const override { return true; }
    bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
    c10::DeviceIndex deviceCount() const override { return 1; }
    c10::DeviceIndex getCurrentDevice() const override { return 0; }
    c10::Device getDeviceFromPtr(void *) const override { return DEVICE; }
    c10::Allocator *getPinnedMemoryAllocator() const override { return pinned; }
    bool isPinnedPtr(const void *data) const override { return PinnedMemory::holds(static_cast<const char *>(data)); }

    // Random numbers are drawn on the CPU.
    const at::Generator &getDefaultGenerator(c10::DeviceIndex) const override {
        return at::detail::getDefaultCPUGenerator();
    }
    at::Generator getNewGenerator(c10::DeviceIndex) const override { return at::detail::createCPUGenerator(); }

    void resizePrivateUse1Bytes(const c10::Storage &storage, size_t bytes) const override {
        TORCH_CHECK(storage.resizable(), "This storage cannot be resized.");
        c10::Allocator *memory = c10::GetAllocator(TYPE);
        c10::DataPtr block = memory->allocate(bytes);
        memory->copy_data(block.mutable_get(), storage.data(), std::min(bytes, storage.nbytes()));
        storage.set_data_ptr_noswap(std::move(block));
        storage.set_nbytes(bytes);
    }
};

}  // namespace

// What is made here is never destroyed, as tensors may outlive this library's statics.
extern "C" void fg_open(const Driver *callbacks) {
    driver = *callbacks;
    at::RegisterPrivateUse1HooksInterface(new Hooks);
    c10::SetAllocator(TYPE, new DeviceMemory);
    c10::impl::registerDeviceGuard(TYPE, new Guard);
}

// Python is about to stop, and would kill a thread that asked for its lock. The wait is bounded because a forked
// process inherits the count but not the threads.
extern "C" void fg_close() {
    closed = true;
    for (int tries = 0; frees_under_way && tries < 1000; ++tries) {
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
}

extern "C" void fg_mark_as_number(c10::TensorImpl *tensor) { tensor->set_wrapped_number(true); }
