// The simulated driver's table of memory, and its plain allocations.

#include <sys/mman.h>
#include <unistd.h>

#include <array>

#include "memory.h"

using sim::allocations;
using sim::gpu_name;
using sim::Lock;
using sim::PINNED;
using sim::pointer;
using sim::require;

namespace {

std::set<std::pair<int, int>> reachable;
std::array<size_t, 16> used;

size_t total_memory() { return sim::number("SIM_GPU_MEMORY", 16L << 30); }
size_t free_memory(int device) {
    return total_memory() - sim::number("SIM_GPU_TAKEN", 0) - used.at(device);
}

} // namespace

// Never destroyed: NCCL's threads may outlive the program's main.
std::map<CUdeviceptr, sim::Allocation> &sim::allocations = *new std::map<CUdeviceptr, Allocation>;

std::pair<CUdeviceptr, sim::Allocation *> sim::find(CUdeviceptr address) {
    auto after = allocations.upper_bound(address);
    if (after == allocations.begin() || address >= (--after)->first + after->second.bytes) {
        return {};
    }
    return {after->first, &after->second};
}

bool sim::take(int device, size_t bytes) {
    const bool fits = bytes <= free_memory(device);
    used.at(device) += fits ? bytes : 0;
    return fits;
}

void sim::give_back(int device, size_t bytes) { used.at(device) -= bytes; }

CUresult sim::allocate(CUdeviceptr *address, int device, size_t bytes) {
    const Lock lock(mutex);
    if (device != PINNED && !take(device, bytes)) {
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    *address =
        reinterpret_cast<CUdeviceptr>(mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                                           MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
    allocations[*address] = {device, bytes, device == PINNED ? "host" : gpu_name(gpu_of(device))};
    return CUDA_SUCCESS;
}

void sim::release(CUdeviceptr address) {
    const Lock lock(mutex);
    const Allocation &allocation = allocations.at(address);
    require(allocation.physical == nullptr, "memory is freed as it was made");
    if (allocation.device != PINNED) {
        give_back(allocation.device, allocation.bytes);
    }
    munmap(pointer(address), allocation.bytes);
    allocations.erase(address);
}

char *sim::memory(int device, CUdeviceptr address, size_t bytes) {
    const Lock lock(mutex);
    const auto [start, allocation] = find(address);
    require(allocation != nullptr, "the pointer is to GPU memory");
    require(address - start + bytes <= usable_bytes(*allocation), "a range is in one allocation");
    require(allocation->place != "multicast", "only multicast stores use multicast memory");
    require(allocation->physical != nullptr
                ? allocation->users.contains(device)
                : allocation->device == device || allocation->device == PINNED ||
                      reachable.contains({device, allocation->device}),
            "the memory is of the right device");
    return pointer(address);
}

std::string sim::place_of(CUdeviceptr address) {
    const Lock lock(mutex);
    const Allocation *allocation = find(address).second;
    return allocation != nullptr ? allocation->place : "pageable";
}

CUresult cuDeviceTotalMem(size_t *bytes, CUdevice /*dev*/) {
    *bytes = total_memory();
    return CUDA_SUCCESS;
}

CUresult cuMemGetInfo(size_t *free, size_t *total) {
    const Lock lock(sim::mutex);
    *free = free_memory(sim::current_device());
    *total = total_memory();
    return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr *dptr, size_t bytesize) {
    const Lock lock(sim::mutex);
    const int device = sim::current_device();
    require(bytesize > 0 && !sim::is_capturing(), "an allocation is not empty, nor in a capture");
    const CUresult status = sim::allocate(dptr, device, bytesize);
    if (status == CUDA_SUCCESS) {
        sim::trace("cuMemAlloc " + std::to_string(bytesize));
        sim::count_objects(1);
    }
    return status;
}

CUresult cuMemFree(CUdeviceptr dptr) {
    const Lock lock(sim::mutex);
    require(allocations.at(dptr).device == sim::current_device(), "memory is freed as it was made");
    sim::release(dptr);
    sim::count_objects(-1);
    return CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void **pp, size_t bytesize, unsigned int Flags) {
    const Lock lock(sim::mutex);
    require((Flags & CU_MEMHOSTALLOC_PORTABLE) != 0, "every context may use pinned memory");
    cpu_set_t cpus;
    sched_getaffinity(0, sizeof cpus, &cpus);
    const std::string cpu = CPU_COUNT(&cpus) == 1 ? std::to_string(sched_getcpu()) : "any";
    sim::trace("cuMemHostAlloc " + gpu_name(sim::gpu_of(sim::current_device())) + " cpu " + cpu +
               " " + std::to_string(bytesize));
    sim::count_objects(1);
    return sim::allocate(reinterpret_cast<CUdeviceptr *>(pp), PINNED, bytesize);
}

CUresult cuMemFreeHost(void *p) {
    const Lock lock(sim::mutex);
    const auto address = reinterpret_cast<CUdeviceptr>(p);
    require(allocations.at(address).device == PINNED, "memory is freed as it was made");
    sim::release(address);
    sim::count_objects(-1);
    return CUDA_SUCCESS;
}

CUresult cuMemGetAddressRange(CUdeviceptr *pbase, size_t *psize, CUdeviceptr dptr) {
    const Lock lock(sim::mutex);
    const auto [start, allocation] = sim::find(dptr);
    if (allocation == nullptr) {
        return CUDA_ERROR_NOT_FOUND;
    }
    sim::give(pbase, start);
    return sim::give(psize, allocation->bytes);
}

CUresult cuPointerGetAttribute(void *data, CUpointer_attribute attribute, CUdeviceptr ptr) {
    const Lock lock(sim::mutex);
    const sim::Allocation *allocation = sim::find(ptr).second;
    if (allocation == nullptr) {
        return CUDA_ERROR_INVALID_VALUE;
    }
    const auto type = allocation->place == "host" ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE;
    return sim::give(static_cast<int *>(data),
                     attribute == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL ? allocation->device
                     : attribute == CU_POINTER_ATTRIBUTE_MEMORY_TYPE  ? type
                                                                      : 0);
}

CUresult cuMemHostRegister(void *p, size_t bytesize, unsigned int Flags) {
    const Lock lock(sim::mutex);
    const auto address = reinterpret_cast<CUdeviceptr>(p);
    require((Flags & CU_MEMHOSTREGISTER_DEVICEMAP) != 0 && sim::find(address).second == nullptr,
            "host memory is registered once, for kernels too");
    sim::trace("cuMemHostRegister " + std::to_string(bytesize) + " at " +
               std::to_string(address % (2 << 20)));
    allocations[address] = {PINNED, bytesize, "host"};
    sim::count_objects(1);
    return CUDA_SUCCESS;
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr *pdptr, void *p, unsigned int Flags) {
    *pdptr = reinterpret_cast<CUdeviceptr>(p);
    require(Flags == 0 && sim::place_of(*pdptr) == "host", "the memory is pinned");
    return CUDA_SUCCESS;
}

CUresult cuMemHostUnregister(void *p) {
    const Lock lock(sim::mutex);
    require(allocations.erase(reinterpret_cast<CUdeviceptr>(p)) == 1, "it was registered");
    sim::count_objects(-1);
    return CUDA_SUCCESS;
}

// No NIC takes this file, so a program has to go on to peer memory.
CUresult cuMemGetHandleForAddressRange(void *handle, CUdeviceptr dptr, size_t size,
                                       CUmemRangeHandleType handleType, unsigned long long flags) {
    const Lock lock(sim::mutex);
    const auto [start, allocation] = sim::find(dptr);
    require(allocation != nullptr && dptr - start + size <= allocation->bytes,
            "a range is in one allocation");
    const size_t page = getpagesize();
    require(handleType == CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD && flags == 0 && dptr % page == 0 &&
                size % page == 0,
            "a DMA-BUF is whole pages");
    *static_cast<int *>(handle) = memfd_create("dma-buf", 0);
    return CUDA_SUCCESS;
}

// GPUs have peer access within islands of SIM_PEERS.
CUresult cuDeviceCanAccessPeer(int *canAccessPeer, CUdevice dev, CUdevice peerDev) {
    const long island = sim::number("SIM_PEERS", 16);
    *canAccessPeer =
        dev != peerDev && sim::gpu_of(dev) / island == sim::gpu_of(peerDev) / island ? 1 : 0;
    return CUDA_SUCCESS;
}

CUresult cuCtxEnablePeerAccess(CUcontext peerContext, unsigned int Flags) {
    const Lock lock(sim::mutex);
    const int device = sim::current_device();
    int can = 0;
    cuDeviceCanAccessPeer(&can, device, sim::device_of(peerContext));
    require(can != 0 && Flags == 0, "only a peer is made accessible");
    return reachable.insert({device, sim::device_of(peerContext)}).second
               ? CUDA_SUCCESS
               : CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED;
}
