// A strict stand-in for libcuda.so.1, compiled against the real cuda.h. Queued work is done only
// when its stream is waited on.

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstring>
#include <deque>
#include <list>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <sstream>
#include <thread>
#include <utility>
#include <vector>

#include "driver.h"

using sim::require;
using Clock = std::chrono::steady_clock;

struct CUgraph_st {
    int device;
    std::vector<sim::Work> work;
};
struct CUgraphExec_st : CUgraph_st {};
struct CUstream_st {
    int device = 0;
    std::deque<sim::Work> queue{};
    CUgraph capture = nullptr;
    bool was_asked = false;
};
struct CUctx_st {
    int device = 0;
    size_t used = 0;
    CUstream_st default_stream;
};
struct CUevent_st {
    int device;
    std::optional<Clock::time_point> reached{};
};
struct CUfunc_st {
    int device;
    sim::Launcher launcher;
};
struct CUmod_st {
    std::string ptx;
    std::list<CUfunc_st> functions{};
};

namespace {

struct Allocation {
    int device;
    size_t bytes;
    char *data;
};

std::recursive_mutex mutex;
using Lock = std::lock_guard<std::recursive_mutex>;

// The machine's number for each GPU that this process sees.
std::vector<int> visible;
std::array<CUctx_st, 16> contexts;
std::set<CUstream> streams;
std::map<CUdeviceptr, Allocation> allocations;
thread_local CUcontext current = nullptr;
thread_local int captures = 0;

struct Objects {
    long live = 0;
    ~Objects() { sim::trace("exit with " + std::to_string(live) + " objects"); }
} objects;

template <typename T> CUresult create(T **handle, T object) {
    const Lock lock(mutex);
    objects.live++;
    *handle = new T(std::move(object));
    return CUDA_SUCCESS;
}

template <typename T> CUresult destroy(T *handle) {
    const Lock lock(mutex);
    objects.live--;
    delete handle;
    return CUDA_SUCCESS;
}

size_t total_memory() { return sim::number("SIM_GPU_MEMORY", 16L << 30); }
size_t free_memory() { return total_memory() - sim::number("SIM_GPU_TAKEN", 0) - current->used; }

CUstream_st &stream_of(int device, CUstream stream) {
    require(stream == nullptr || streams.contains(stream), "the stream is live");
    require(stream == nullptr || stream->device == device, "the stream is of the right device");
    return stream != nullptr ? *stream : contexts.at(device).default_stream;
}

bool advance(CUstream_st &stream) {
    while (!stream.queue.empty() && stream.queue.front()()) {
        stream.queue.pop_front();
    }
    return stream.queue.empty();
}

} // namespace

int sim::current_device() {
    require(current != nullptr, "a context is current");
    return current->device;
}

std::string sim::uuid_of(int device) {
    return "simulated-gpu-" + std::to_string(10 + visible.at(device));
}

void sim::enqueue(int device, CUstream handle, Work work) {
    const Lock lock(mutex);
    CUstream_st &stream = stream_of(device, handle);
    if (stream.capture != nullptr) {
        stream.capture->work.push_back(std::move(work));
    } else {
        stream.queue.push_back(std::move(work));
        stream.was_asked = false;
    }
}

char *sim::memory(int device, CUdeviceptr address, size_t bytes) {
    const Lock lock(mutex);
    auto after = allocations.upper_bound(address);
    require(after != allocations.begin(), "the pointer is to GPU memory");
    const auto &[start, allocation] = *--after;
    require(address + bytes <= start + allocation.bytes, "the range lies in one allocation");
    require(allocation.device == device, "the memory is of the right device");
    return allocation.data + (address - start);
}

CUresult cuInit(unsigned int flags) {
    const Lock lock(mutex);
    require(flags == 0, "cuInit has no flags");
    const long gpus = sim::number("SIM_GPUS", 8);
    std::istringstream list(sim::text("CUDA_VISIBLE_DEVICES", "0,1,2,3,4,5,6,7"));
    visible.clear();
    for (int gpu = 0; list >> gpu && gpu < gpus; list.ignore()) {
        visible.push_back(gpu);
    }
    return visible.empty() ? CUDA_ERROR_NO_DEVICE : CUresult(sim::number("SIM_CUDA_STATUS", 0));
}

CUresult cuGetErrorString(CUresult /*error*/, const char **pStr) {
    *pStr = "simulated failure";
    return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int *driverVersion) {
    *driverVersion = int(sim::number("SIM_CUDA_VERSION", 13000));
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int *count) {
    *count = int(visible.size());
    return visible.empty() ? CUDA_ERROR_NOT_INITIALIZED : CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    *device = ordinal;
    return size_t(ordinal) < visible.size() ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetName(char *name, int len, CUdevice /*dev*/) {
    std::snprintf(name, len, "NVIDIA Simulated GPU");
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid_v2(CUuuid *uuid, CUdevice dev) {
    sim::uuid_of(dev).copy(uuid->bytes, sizeof uuid->bytes);
    return CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem(size_t *bytes, CUdevice /*dev*/) {
    *bytes = total_memory();
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *pi, CUdevice_attribute attrib, CUdevice dev) {
    const std::map<CUdevice_attribute, long> attributes = {
        {CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID, 0},
        {CU_DEVICE_ATTRIBUTE_PCI_BUS_ID, 0x1a + visible.at(dev)},
        {CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID, 0},
        {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, sim::number("SIM_GPU_GENERATION", 9)},
        {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 0},
        {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 1},
    };
    *pi = int(attributes.at(attrib));
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *pctx, CUdevice dev) {
    const Lock lock(mutex);
    *pctx = &contexts.at(dev);
    (*pctx)->device = (*pctx)->default_stream.device = dev;
    streams.insert(&(*pctx)->default_stream);
    return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext ctx) {
    current = ctx;
    return CUDA_SUCCESS;
}

CUresult cuMemGetInfo(size_t *free, size_t *total) {
    const Lock lock(mutex);
    sim::current_device();
    *free = free_memory();
    *total = total_memory();
    return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr *dptr, size_t bytesize) {
    const Lock lock(mutex);
    const int device = sim::current_device();
    require(bytesize > 0 && captures == 0, "an allocation is not empty, nor made while capturing");
    if (bytesize > free_memory()) {
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    void *data =
        mmap(nullptr, bytesize, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    *dptr = reinterpret_cast<CUdeviceptr>(data);
    allocations[*dptr] = {device, bytesize, static_cast<char *>(data)};
    current->used += bytesize;
    objects.live++;
    return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr dptr) {
    const Lock lock(mutex);
    const Allocation allocation = allocations.at(dptr);
    require(allocation.device == sim::current_device(), "memory is freed in its own context");
    munmap(allocation.data, allocation.bytes);
    allocations.erase(dptr);
    current->used -= allocation.bytes;
    objects.live--;
    return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoH(void *dstHost, CUdeviceptr srcDevice, size_t ByteCount) {
    std::memcpy(dstHost, sim::memory(sim::current_device(), srcDevice, ByteCount), ByteCount);
    return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr dstDevice, CUdeviceptr srcDevice, size_t ByteCount,
                           CUstream hStream) {
    const int device = sim::current_device();
    require(dstDevice >= srcDevice + ByteCount || srcDevice >= dstDevice + ByteCount,
            "a copy's ends are apart");
    sim::enqueue(device, hStream, [=] {
        std::memcpy(sim::memory(device, dstDevice, ByteCount),
                    sim::memory(device, srcDevice, ByteCount), ByteCount);
        return true;
    });
    return CUDA_SUCCESS;
}

CUresult cuMemsetD8Async(CUdeviceptr dstDevice, unsigned char uc, size_t N, CUstream hStream) {
    const int device = sim::current_device();
    sim::enqueue(device, hStream, [=] {
        std::memset(sim::memory(device, dstDevice, N), uc, N);
        return true;
    });
    return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream *phStream, unsigned int Flags) {
    const Lock lock(mutex);
    sim::trace("cuStreamCreate " + std::to_string(Flags));
    create(phStream, {sim::current_device()});
    streams.insert(*phStream);
    return CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream hStream) {
    const Lock lock(mutex);
    require(stream_of(sim::current_device(), hStream).queue.empty(), "a stream ends idle");
    streams.erase(hStream);
    return destroy(hStream);
}

CUresult cuStreamQuery(CUstream hStream) {
    const Lock lock(mutex);
    CUstream_st &stream = stream_of(sim::current_device(), hStream);
    require(stream.capture == nullptr, "a capturing stream is not waited on");
    if (!std::exchange(stream.was_asked, true) && !stream.queue.empty()) {
        return CUDA_ERROR_NOT_READY;
    }
    if (advance(stream)) {
        return CUDA_SUCCESS;
    }
    // It may be waiting for another of this process's GPUs.
    for (CUstream other : streams) {
        advance(*other);
    }
    return CUDA_ERROR_NOT_READY;
}

CUresult cuStreamSynchronize(CUstream hStream) {
    while (cuStreamQuery(hStream) == CUDA_ERROR_NOT_READY) {
        std::this_thread::yield();
    }
    return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent *phEvent, unsigned int Flags) {
    require((Flags & CU_EVENT_DISABLE_TIMING) == 0, "events are for timing");
    return create(phEvent, {sim::current_device()});
}

CUresult cuEventDestroy(CUevent hEvent) { return destroy(hEvent); }

CUresult cuEventRecord(CUevent hEvent, CUstream hStream) {
    const Lock lock(mutex);
    require(hEvent->device == sim::current_device(), "the event is of the current device");
    hEvent->reached.reset();
    sim::enqueue(hEvent->device, hStream, [=] {
        hEvent->reached = Clock::now();
        return true;
    });
    return CUDA_SUCCESS;
}

CUresult cuEventElapsedTime(float *pMilliseconds, CUevent hStart, CUevent hEnd) {
    const Lock lock(mutex);
    if (!hStart->reached || !hEnd->reached) {
        return CUDA_ERROR_NOT_READY;
    }
    *pMilliseconds =
        std::chrono::duration<float, std::milli>(*hEnd->reached - *hStart->reached).count();
    return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream hStream, CUstreamCaptureMode mode) {
    const Lock lock(mutex);
    require(hStream != nullptr, "the default stream is not captured");
    require(mode == CU_STREAM_CAPTURE_MODE_THREAD_LOCAL, "a capture leaves NCCL's threads free");
    CUstream_st &stream = stream_of(sim::current_device(), hStream);
    require(stream.capture == nullptr, "captures do not nest");
    captures++;
    return create(&stream.capture, {stream.device, {}});
}

CUresult cuStreamEndCapture(CUstream hStream, CUgraph *phGraph) {
    const Lock lock(mutex);
    *phGraph = std::exchange(stream_of(sim::current_device(), hStream).capture, nullptr);
    require(*phGraph != nullptr && captures-- > 0, "a capture ends in the thread that began it");
    return CUDA_SUCCESS;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *phGraphExec, CUgraph hGraph,
                                     unsigned long long /*flags*/) {
    require(captures == 0, "no graph is instantiated while capturing");
    return create(phGraphExec, {*hGraph});
}

CUresult cuGraphLaunch(CUgraphExec hGraphExec, CUstream hStream) {
    sim::trace("cuGraphLaunch " + std::to_string(hGraphExec->work.size()));
    require(hGraphExec->device == sim::current_device(), "the graph is of the current device");
    for (const sim::Work &work : hGraphExec->work) {
        sim::enqueue(hGraphExec->device, hStream, work);
    }
    return CUDA_SUCCESS;
}

CUresult cuGraphExecDestroy(CUgraphExec hGraphExec) { return destroy(hGraphExec); }

CUresult cuGraphDestroy(CUgraph hGraph) { return destroy(hGraph); }

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    sim::current_device();
    return create(module, {static_cast<const char *>(image)});
}

CUresult cuModuleUnload(CUmodule hmod) { return destroy(hmod); }

CUresult cuModuleGetFunction(CUfunction *hfunc, CUmodule hmod, const char *name) {
    const sim::Launcher launcher = sim::find_kernel(name);
    if (!launcher || hmod->ptx.find(std::string(".entry ") + name + "(") == std::string::npos) {
        return CUDA_ERROR_NOT_FOUND;
    }
    *hfunc = &hmod->functions.emplace_back(CUfunc_st{sim::current_device(), launcher});
    return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction f, unsigned int gridDimX, unsigned int gridDimY,
                        unsigned int gridDimZ, unsigned int blockDimX, unsigned int blockDimY,
                        unsigned int blockDimZ, unsigned int /*sharedMemBytes*/, CUstream hStream,
                        void **kernelParams, void **extra) {
    require(f->device == sim::current_device(), "the kernel is of the current device");
    require(gridDimX > 0 && blockDimX >= 32 && blockDimX <= 1024, "the launch has a valid shape");
    require(gridDimY * gridDimZ * blockDimY * blockDimZ == 1 && extra == nullptr,
            "the launch is plain");
    sim::enqueue(f->device, hStream, f->launcher(gridDimX, blockDimX, kernelParams));
    return CUDA_SUCCESS;
}
