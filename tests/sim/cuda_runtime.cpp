// The CUDA runtime over the simulated driver, for the real NCCL and for nccl-tests. Their kernels
// do not run, and their other work is finished at once.

#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <chrono>
#include <cstring>

#include <cu13/include/driver_types.h>

#include "memory.h"
#include "streams.h"

using sim::give;
using sim::Lock;

namespace {

constexpr int FIRST_BUS = 0x1a;

struct Event {
    std::weak_ptr<Capture> capture{};
    std::chrono::steady_clock::time_point time{};
};

int device() {
    static const CUresult started = cuInit(0);
    return started == CUDA_SUCCESS ? sim::current_device_or_first() : 0;
}

int attribute(CUdevice_attribute name, int gpu) {
    int value = 0;
    device();
    cuDeviceGetAttribute(&value, name, gpu);
    return value;
}

int device_count() {
    int count = 0;
    device();
    cuDeviceGetCount(&count);
    return count;
}

// The default streams have small numbers for handles.
bool is_created(CUstream stream) { return reinterpret_cast<uintptr_t>(stream) > 2; }

std::shared_ptr<Capture> capture_of(CUstream stream) {
    const Lock lock(sim::mutex);
    return !is_created(stream)          ? nullptr
           : stream->capture != nullptr ? stream->capture
                                        : stream->joined.lock();
}

int describe_capture(CUstream stream, int *status, unsigned long long *id, CUgraph *graph,
                     const void **nodes, size_t *count) {
    const auto capture = capture_of(stream);
    give(id, capture != nullptr ? capture->id : 0);
    give(graph, capture != nullptr ? capture->graph : nullptr);
    give(nodes, nullptr);
    give(count, 0);
    return give(status, capture != nullptr);
}

int allocate(void **address, size_t bytes, int owner) {
    return sim::allocate(reinterpret_cast<CUdeviceptr *>(address), owner, bytes + (bytes == 0));
}

int release(void *address) {
    device();
    if (address != nullptr) {
        sim::release(reinterpret_cast<CUdeviceptr>(address));
    }
    return 0;
}

bool is_on_gpu(const void *address) {
    return sim::place_of(reinterpret_cast<CUdeviceptr>(address)).starts_with("gpu");
}

// Between GPUs NCCL copies only users' data, which the layer above it moves when it is due. To
// multicast memory it copies only signals, for which nothing waits here.
int copy(void *to, const void *from, size_t bytes) {
    const bool is_signal = sim::place_of(reinterpret_cast<CUdeviceptr>(to)) == "multicast";
    if (!is_signal && (!is_on_gpu(to) || !is_on_gpu(from))) {
        std::memmove(to, from, bytes);
    }
    return 0;
}

// NCCL clears gigabytes that it never uses here, so whole pages are dropped and not written.
int fill(char *to, int byte, size_t bytes) {
    const size_t page = getpagesize();
    const size_t pages = byte == 0 && uintptr_t(to) % page == 0 ? bytes - bytes % page : 0;
    const bool are_dropped =
        madvise(to, pages, MADV_REMOVE) == 0 || madvise(to, pages, MADV_DONTNEED) == 0;
    std::memset(to + (are_dropped ? pages : 0), byte, bytes - (are_dropped ? pages : 0));
    return 0;
}

int succeed() { return 0; }
int refuse() { return CUDA_ERROR_NOT_SUPPORTED; }

int entry_point(const std::string &name, void **function, int *status) {
    Dl_info self;
    dladdr(reinterpret_cast<void *>(succeed), &self);
    void *library = dlopen(self.dli_fname, RTLD_NOW | RTLD_NOLOAD);
    void *found = dlsym(library, (name + "_v2").c_str());
    found = found != nullptr ? found : dlsym(library, name.c_str());
    const bool is_device_work = name.starts_with("cuLaunchKernel") || name.ends_with("MemOp") ||
                                name.starts_with("cuStreamWaitValue") ||
                                name.starts_with("cuStreamWriteValue") ||
                                name == "cuPointerSetAttribute";
    *function = is_device_work     ? reinterpret_cast<void *>(succeed)
                : found != nullptr ? found
                                   : reinterpret_cast<void *>(refuse);
    return give(status, 0);
}

} // namespace

// Each is exported under its C name. The prototypes are not the headers', so that one serves every
// release of the runtime, and unused arguments at the end can be left out.
// NOLINTBEGIN(bugprone-macro-parentheses,bugprone-reserved-identifier)
// clang-format off
#define API(name, arguments) extern "C" int sim_##name arguments __asm__(#name); int sim_##name arguments
#define NOTHING(name) API(name, ()) { return 0; }
#define HANDLE(name) API(name, (void **handle)) { return give(handle, reinterpret_cast<void *>(succeed)); }

// Devices.
API(cudaDriverGetVersion, (int *version)) { return cuDriverGetVersion(version); }
API(cudaRuntimeGetVersion, (int *version)) { return cuDriverGetVersion(version); }
API(cudaGetDevice, (int *gpu)) { return give(gpu, device()); }
API(cudaGetDeviceCount, (int *count)) { return give(count, device_count()); }
API(cudaDeviceGetAttribute, (int *value, CUdevice_attribute name, int gpu)) { return give(value, attribute(name, gpu)); }
API(cudaDeviceCanAccessPeer, (int *can, int gpu, int peer)) { return cuDeviceCanAccessPeer(can, gpu, peer); }
API(cudaSetDevice, (int gpu)) {
    CUcontext context = nullptr;
    if (gpu < 0 || gpu >= device_count()) {
        return cudaErrorInvalidDevice;
    }
    cuDevicePrimaryCtxRetain(&context, gpu);
    return cuCtxSetCurrent(context);
}
API(cudaDeviceGetPCIBusId, (char *text, int room, int gpu)) {
    std::snprintf(text, room, "0000:%02X:00.0", attribute(CU_DEVICE_ATTRIBUTE_PCI_BUS_ID, gpu));
    return 0;
}
API(cudaDeviceGetByPCIBusId, (int *found, const char *bus_id)) {
    for (int gpu = 0; gpu < device_count(); gpu++) {
        if (FIRST_BUS + sim::gpu_of(gpu) == std::strtol(std::strchr(bus_id, ':') + 1, nullptr, 16)) {
            return give(found, gpu);
        }
    }
    return cudaErrorInvalidDevice;
}
API(cudaGetDeviceProperties, (cudaDeviceProp *properties, int gpu)) {
    *properties = {};
    properties->major = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, gpu);
    properties->multiProcessorCount = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, gpu);
    properties->pciBusID = attribute(CU_DEVICE_ATTRIBUTE_PCI_BUS_ID, gpu);
    cuDeviceGetName(properties->name, sizeof properties->name, gpu);
    return cuDeviceTotalMem(&properties->totalGlobalMem, gpu);
}
// CUDA 12's layout differs, but not in the name or the size of memory.
API(cudaGetDeviceProperties_v2, (cudaDeviceProp *properties, int gpu)) { return sim_cudaGetDeviceProperties(properties, gpu); }
extern "C" const char *cudaGetErrorString(int error) { return error == cudaErrorMemoryAllocation ? "out of memory" : "simulated failure"; }
NOTHING(cudaGetLastError) NOTHING(cudaDeviceEnablePeerAccess) NOTHING(cudaDeviceDisablePeerAccess)
NOTHING(cudaDeviceSetLimit) NOTHING(cudaDeviceSynchronize) NOTHING(cudaDeviceReset)
API(cudaGetDriverEntryPointByVersion, (const char *name, void **function, int, uint64_t, int *status)) { return entry_point(name, function, status); }
API(cudaGetDriverEntryPoint, (const char *name, void **function, uint64_t, int *status)) { return entry_point(name, function, status); }
#undef cuGetProcAddress
API(cuGetProcAddress, (const char *name, void **function)) { return entry_point(name, function, nullptr); }

// Memory.
API(cudaMalloc, (void **address, size_t bytes)) { return allocate(address, bytes, device()); }
API(cudaMallocFromPoolAsync, (void **address, size_t bytes)) { return allocate(address, bytes, device()); }
API(cudaMallocAsync, (void **address, size_t bytes)) { return allocate(address, bytes, device()); }
API(cudaHostAlloc, (void **address, size_t bytes)) { return allocate(address, bytes, sim::PINNED); }
API(cudaMallocHost, (void **address, size_t bytes)) { return allocate(address, bytes, sim::PINNED); }
API(cudaFree, (void *address)) { return release(address); }
API(cudaFreeAsync, (void *address)) { return release(address); }
API(cudaFreeHost, (void *address)) { return release(address); }
// Before 2.19, peers' memory is shared in this way. Each side gets its own.
API(cudaIpcOpenMemHandle, (void **address)) { return allocate(address, 64 << 20, sim::PINNED); }
API(cudaIpcCloseMemHandle, (void *address)) { return release(address); }
API(cudaMemcpy, (void *to, const void *from, size_t bytes)) { return copy(to, from, bytes); }
API(cudaMemcpyAsync, (void *to, const void *from, size_t bytes)) { return copy(to, from, bytes); }
API(cudaMemset, (char *to, int byte, size_t bytes)) { return fill(to, byte, bytes); }
API(cudaMemsetAsync, (char *to, int byte, size_t bytes)) { return fill(to, byte, bytes); }
API(cudaMemGetInfo, (size_t *free, size_t *total)) { return device(), cuMemGetInfo(free, total); }
API(cudaHostGetDevicePointer, (void **on_device, void *on_host)) { return give(on_device, on_host); }
API(cudaPointerGetAttributes, (cudaPointerAttributes *attributes, void *address)) {
    const Lock lock(sim::mutex);
    const sim::Allocation *allocation = sim::find(reinterpret_cast<CUdeviceptr>(address)).second;
    *attributes = {};
    if (allocation != nullptr) {
        attributes->type = allocation->place == "host" ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
        attributes->device = allocation->device;
        attributes->devicePointer = address;
    }
    return 0;
}
HANDLE(cudaMemPoolCreate) NOTHING(cudaMemPoolSetAttribute) NOTHING(cudaMemPoolDestroy) NOTHING(cudaMemcpyBatchAsync)
NOTHING(cudaIpcGetMemHandle) NOTHING(cudaHostRegister) NOTHING(cudaHostUnregister)

// Streams and events.
API(cudaStreamCreateWithFlags, (CUstream *stream)) { return give(stream, sim::add_stream(device())); }
API(cudaStreamCreateWithPriority, (CUstream *stream)) { return give(stream, sim::add_stream(device())); }
API(cudaDeviceGetStreamPriorityRange, (int *least, int *greatest)) { return give(least, 0) + give(greatest, 0); }
API(cudaStreamDestroy, (CUstream stream)) { return sim::remove_stream(stream), 0; }
API(cudaStreamGetId, (void *stream, uint64_t *id)) { return give(id, uint64_t(stream)); }
API(cudaStreamQuery, (CUstream stream)) {
    const Lock lock(sim::mutex);
    const int before = device();
    if (!is_created(stream) || stream->queue.empty()) {
        return 0;
    }
    sim_cudaSetDevice(stream->device);
    const int status = cuStreamQuery(stream);
    return sim_cudaSetDevice(before), status;
}
API(cudaStreamSynchronize, (CUstream stream)) {
    while (sim_cudaStreamQuery(stream) != 0) {
        sched_yield();
    }
    return 0;
}
API(cudaEventCreate, (Event **event)) { return *event = new Event, 0; }
API(cudaEventCreateWithFlags, (Event **event)) { return *event = new Event, 0; }
API(cudaEventDestroy, (Event *event)) { return delete event, 0; }
API(cudaEventRecord, (Event *event, CUstream stream)) {
    const Lock lock(sim::mutex);
    return give(event, Event{capture_of(stream), std::chrono::steady_clock::now()});
}
API(cudaEventRecordWithFlags, (Event *event, CUstream stream)) { return sim_cudaEventRecord(event, stream); }
API(cudaEventElapsedTime, (float *milliseconds, Event *start, Event *end)) {
    return give(milliseconds, std::chrono::duration<float, std::milli>(end->time - start->time).count());
}
API(cudaStreamWaitEvent, (CUstream stream, Event *event)) {
    const Lock lock(sim::mutex);
    if (is_created(stream) && !event->capture.expired()) {
        stream->joined = event->capture;
    }
    return 0;
}
NOTHING(cudaEventQuery) NOTHING(cudaEventSynchronize)

// Graphs.
API(cudaStreamIsCapturing, (CUstream stream, int *status)) { return give(status, capture_of(stream) != nullptr); }
API(cudaStreamGetCaptureInfo_v2, (CUstream stream, int *status, unsigned long long *id, CUgraph *graph, const void **nodes, size_t *count)) {
    return describe_capture(stream, status, id, graph, nodes, count);
}
API(cudaStreamGetCaptureInfo_v3, (CUstream stream, int *status, unsigned long long *id, CUgraph *graph, const void **nodes, const void **edges, size_t *count)) {
    return give(edges, nullptr), describe_capture(stream, status, id, graph, nodes, count);
}
// In CUDA 13 this name means the third version.
API(cudaStreamGetCaptureInfo, (CUstream stream, int *status, unsigned long long *id, CUgraph *graph, const void **nodes, const void **edges, size_t *count)) {
    return sim_cudaStreamGetCaptureInfo_v3(stream, status, id, graph, nodes, edges, count);
}
API(cudaLaunchHostFunc, (CUstream stream, void (*function)(void *), void *data)) {
    if (const auto capture = capture_of(stream)) {
        capture->graph->callbacks.emplace_back([=] { function(data); });
    } else {
        function(data);
    }
    return 0;
}
API(cudaGraphAddHostNode, (void **node, CUgraph graph, void *, size_t, const cudaHostNodeParams *call)) {
    graph->callbacks.emplace_back([call = *call] { call.fn(call.userData); });
    return give(node, graph);
}
API(cudaUserObjectCreate, (std::shared_ptr<void> **object, void *data, void (*destroy)(void *))) {
    return *object = new std::shared_ptr<void>(data, destroy), 0;
}
// NCCL always hands its one reference over.
API(cudaGraphRetainUserObject, (CUgraph graph, std::shared_ptr<void> *object)) {
    graph->retained.push_back(*object);
    return delete object, 0;
}
// The rule on the mode is busbw's own, and nccl-tests does not keep it.
API(cudaStreamBeginCapture, (CUstream stream, CUstreamCaptureMode)) { return sim_cudaSetDevice(stream->device), cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL); }
API(cudaStreamEndCapture, (CUstream stream, CUgraph *graph)) { return sim_cudaSetDevice(stream->device), cuStreamEndCapture(stream, graph); }
API(cudaGraphInstantiate, (CUgraphExec *ready, CUgraph graph)) { return cuGraphInstantiateWithFlags(ready, graph, 0); }
API(cudaGraphLaunch, (CUgraphExec ready, CUstream stream)) { return sim_cudaSetDevice(ready->device), cuGraphLaunch(ready, stream); }
API(cudaGraphDestroy, (CUgraph graph)) { return cuGraphDestroy(graph); }
API(cudaGraphExecDestroy, (CUgraphExec ready)) { return cuGraphExecDestroy(ready); }
HANDLE(cudaGraphAddKernelNode) HANDLE(cudaGraphAddEventRecordNode) HANDLE(cudaGraphAddEventWaitNode)
NOTHING(cudaGraphAddDependencies) NOTHING(cudaGraphAddDependencies_v2) NOTHING(cudaThreadExchangeStreamCaptureMode)
NOTHING(cudaStreamUpdateCaptureDependencies) NOTHING(cudaStreamUpdateCaptureDependencies_v2)

// Kernels.
API(cudaFuncGetAttributes, (cudaFuncAttributes *attributes)) {
    *attributes = {};
    return give(&attributes->maxThreadsPerBlock, 1024);
}
API(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, (int *blocks)) { return give(blocks, 1); }
HANDLE(cudaGetFuncBySymbol) HANDLE(__cudaGetKernel) NOTHING(cudaFuncSetAttribute)
NOTHING(cudaLaunchKernel) NOTHING(cudaLaunchKernelExC) NOTHING(__cudaLaunchKernel)
NOTHING(__cudaPushCallConfiguration) NOTHING(__cudaPopCallConfiguration) NOTHING(__cudaRegisterFunction)
NOTHING(__cudaRegisterFatBinary) NOTHING(__cudaRegisterFatBinaryEnd) NOTHING(__cudaUnregisterFatBinary)
// NOLINTEND(bugprone-macro-parentheses,bugprone-reserved-identifier)
