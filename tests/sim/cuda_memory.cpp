// The simulated driver's memory. What processes share is a file in SIM_FOLDER.

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <cstring>
#include <filesystem>
#include <map>
#include <set>

#include "driver.h"

namespace fs = std::filesystem;
using sim::Lock;
using sim::require;

namespace {

constexpr int PINNED = -1;
constexpr size_t GRANULARITY = 2 << 20;

// As a fabric handle holds it.
struct Identity {
    int pid, serial, gpu;
    unsigned members; // Of a multicast object, which is a folder.
    size_t bytes;

    [[nodiscard]] fs::path path() const {
        return fs::path(sim::text("SIM_FOLDER", "/tmp")) /
               ("memory-" + std::to_string(pid) + "-" + std::to_string(serial));
    }
};

struct Allocation {
    int device;
    size_t bytes;
    std::string place;
    bool is_mapping = false;
    Identity shared{};
    std::vector<char *> replicas{};
};

std::map<CUdeviceptr, Allocation> allocations;
std::map<CUdeviceptr, size_t> reservations;
std::map<CUmemGenericAllocationHandle, Identity> handles;
std::set<std::pair<int, int>> reachable;
std::array<size_t, 16> used;
int serials = 0;

char *pointer(CUdeviceptr address) {
    return reinterpret_cast<char *>(address); // NOLINT(performance-no-int-to-ptr)
}

CUdeviceptr map_pages(size_t bytes, int protection) {
    sim::count_objects(1);
    return reinterpret_cast<CUdeviceptr>(
        mmap(nullptr, bytes, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
}

char *map_file(const fs::path &path, size_t bytes, void *at) {
    const int file = open(path.c_str(), O_RDWR);
    require(file >= 0, "shared memory outlives its users");
    const int flags = MAP_SHARED | (at != nullptr ? MAP_FIXED : 0);
    void *data = mmap(at, bytes, PROT_READ | PROT_WRITE, flags, file, 0);
    close(file);
    return static_cast<char *>(data);
}

Allocation *find(CUdeviceptr address, size_t bytes, CUdeviceptr *start = nullptr) {
    auto after = allocations.upper_bound(address);
    if (after == allocations.begin() || address >= (--after)->first + after->second.bytes) {
        return nullptr;
    }
    require(address + bytes <= after->first + after->second.bytes, "a range is in one allocation");
    if (start != nullptr) {
        *start = after->first;
    }
    return &after->second;
}

std::string gpu_name(int gpu) { return "gpu" + std::to_string(gpu); }
size_t total_memory() { return sim::number("SIM_GPU_MEMORY", 16L << 30); }
size_t free_memory() {
    return total_memory() - sim::number("SIM_GPU_TAKEN", 0) - used.at(sim::current_device());
}

CUresult release(CUdeviceptr address, int device) {
    const Lock lock(sim::mutex);
    const Allocation allocation = allocations.at(address);
    require(allocation.device == device && !allocation.is_mapping,
            "memory is freed as it was made");
    munmap(pointer(address), allocation.bytes);
    allocations.erase(address);
    sim::count_objects(-1);
    return CUDA_SUCCESS;
}

CUresult adopt(CUmemGenericAllocationHandle *handle, Identity identity) {
    const Lock lock(sim::mutex);
    handles[ *handle = ++serials] = identity;
    sim::count_objects(1);
    return CUDA_SUCCESS;
}

size_t entries(const Identity &object, const std::string &start) {
    size_t count = 0;
    for (const auto &entry : fs::directory_iterator(object.path())) {
        count += entry.path().filename().string().starts_with(start) ? 1 : 0;
    }
    return count;
}

} // namespace

char *sim::memory(int device, CUdeviceptr address, size_t bytes) {
    const Lock lock(mutex);
    const Allocation *allocation = find(address, bytes);
    require(allocation != nullptr, "the pointer is to GPU memory");
    require(allocation->shared.members == 0, "only multicast stores use multicast memory");
    require(allocation->device == device || allocation->device == PINNED ||
                (!allocation->is_mapping && reachable.contains({device, allocation->device})),
            "the memory is of the right device");
    return pointer(address);
}

std::vector<char *> sim::replicas(int device, CUdeviceptr address, size_t bytes) {
    const Lock lock(mutex);
    CUdeviceptr start = 0;
    Allocation *allocation = find(address, bytes, &start);
    require(allocation != nullptr && allocation->shared.members > 0 && allocation->device == device,
            "multicast stores go to multicast memory");
    if (allocation->replicas.empty()) {
        for (const auto &entry : fs::directory_iterator(allocation->shared.path())) {
            if (entry.is_symlink()) {
                allocation->replicas.push_back(map_file(entry, allocation->bytes, nullptr));
            }
        }
    }
    require(allocation->replicas.size() == allocation->shared.members, "every member has bound");
    std::vector<char *> replicas = allocation->replicas;
    for (char *&replica : replicas) {
        replica += address - start;
    }
    return replicas;
}

void sim::lend(int device, char *address, size_t bytes, const std::vector<char *> &replicas) {
    const Lock lock(mutex);
    const Identity members = {0, 0, 0, unsigned(replicas.size()), bytes};
    allocations[reinterpret_cast<CUdeviceptr>(address)] = {device, bytes,   "peer",
                                                           true,   members, replicas};
}

void sim::take_back(char *address) {
    const Lock lock(mutex);
    allocations.erase(reinterpret_cast<CUdeviceptr>(address));
}

std::string sim::place_of(CUdeviceptr address) {
    const Lock lock(mutex);
    const Allocation *allocation = find(address, 0);
    return allocation != nullptr ? allocation->place : "pageable";
}

CUresult cuDeviceTotalMem(size_t *bytes, CUdevice /*dev*/) {
    *bytes = total_memory();
    return CUDA_SUCCESS;
}

CUresult cuMemGetInfo(size_t *free, size_t *total) {
    const Lock lock(sim::mutex);
    *free = free_memory();
    *total = total_memory();
    return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr *dptr, size_t bytesize) {
    const Lock lock(sim::mutex);
    const int device = sim::current_device();
    require(bytesize > 0 && !sim::is_capturing(), "an allocation is not empty, nor in a capture");
    if (bytesize > free_memory()) {
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    sim::trace("cuMemAlloc " + std::to_string(bytesize));
    *dptr = map_pages(bytesize, PROT_READ | PROT_WRITE);
    allocations[*dptr] = {device, bytesize, gpu_name(sim::gpu_of(device))};
    used.at(device) += bytesize;
    return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr dptr) {
    const Lock lock(sim::mutex);
    used.at(sim::current_device()) -= allocations.at(dptr).bytes;
    return release(dptr, sim::current_device());
}

CUresult cuMemHostAlloc(void **pp, size_t bytesize, unsigned int Flags) {
    const Lock lock(sim::mutex);
    require((Flags & CU_MEMHOSTALLOC_PORTABLE) != 0, "every context may use pinned memory");
    cpu_set_t cpus;
    sched_getaffinity(0, sizeof cpus, &cpus);
    const std::string cpu = CPU_COUNT(&cpus) == 1 ? std::to_string(sched_getcpu()) : "any";
    sim::trace("cuMemHostAlloc " + gpu_name(sim::gpu_of(sim::current_device())) + " cpu " + cpu +
               " " + std::to_string(bytesize));
    const CUdeviceptr address = map_pages(bytesize, PROT_READ | PROT_WRITE);
    allocations[address] = {PINNED, bytesize, "host"};
    *pp = pointer(address);
    return CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void *p) { return release(reinterpret_cast<CUdeviceptr>(p), PINNED); }

// No NIC takes this file, so a program has to go on to peer memory.
CUresult cuMemGetHandleForAddressRange(void *handle, CUdeviceptr dptr, size_t size,
                                       CUmemRangeHandleType handleType, unsigned long long flags) {
    sim::memory(sim::current_device(), dptr, size);
    require(handleType == CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD && flags == 0 && dptr % 4096 == 0 &&
                size % 65536 == 0,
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

CUresult cuMemGetAllocationGranularity(size_t *granularity, const CUmemAllocationProp * /*prop*/,
                                       CUmemAllocationGranularity_flags /*option*/) {
    *granularity = GRANULARITY;
    return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size,
                     const CUmemAllocationProp *prop, unsigned long long flags) {
    require(size % GRANULARITY == 0 && flags == 0, "physical memory is whole granules");
    require(prop->type == CU_MEM_ALLOCATION_TYPE_PINNED &&
                prop->requestedHandleTypes == CU_MEM_HANDLE_TYPE_FABRIC &&
                prop->location.type == CU_MEM_LOCATION_TYPE_DEVICE &&
                prop->location.id == sim::current_device(),
            "physical memory is of this GPU, and for the fabric");
    const int gpu = sim::gpu_of(prop->location.id);
    if (sim::fault("no-imex", gpu)) {
        return CUDA_ERROR_NOT_PERMITTED;
    }
    const Identity identity = {getpid(), ++serials, gpu, 0, size};
    close(creat(identity.path().c_str(), 0600));
    fs::resize_file(identity.path(), size);
    return adopt(handle, identity);
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
    const Lock lock(sim::mutex);
    if (handles.at(handle).pid == getpid()) {
        fs::remove_all(handles.at(handle).path());
    }
    handles.erase(handle);
    sim::count_objects(-1);
    return CUDA_SUCCESS;
}

CUresult cuMemExportToShareableHandle(void *shareableHandle, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType handleType,
                                      unsigned long long flags) {
    require(handleType == CU_MEM_HANDLE_TYPE_FABRIC && flags == 0, "handles are for the fabric");
    std::memset(shareableHandle, 0, sizeof(CUmemFabricHandle));
    std::memcpy(shareableHandle, &handles.at(handle), sizeof(Identity));
    return CUDA_SUCCESS;
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *handle, void *osHandle,
                                        CUmemAllocationHandleType shHandleType) {
    Identity identity{};
    std::memcpy(&identity, osHandle, sizeof identity);
    require(shHandleType == CU_MEM_HANDLE_TYPE_FABRIC && fs::exists(identity.path()),
            "an imported handle is live");
    return sim::fault("no-import", sim::gpu_of(sim::current_device())) ? CUDA_ERROR_INVALID_HANDLE
                                                                       : adopt(handle, identity);
}

CUresult cuMemAddressReserve(CUdeviceptr *ptr, size_t size, size_t alignment, CUdeviceptr addr,
                             unsigned long long flags) {
    require((alignment & (alignment - 1)) == 0 && addr == 0 && flags == 0,
            "a reservation is plain");
    reservations[ *ptr = map_pages(size, PROT_NONE)] = size;
    return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr ptr, size_t size) {
    require(reservations.at(ptr) == size && !allocations.contains(ptr), "it is whole and unmapped");
    munmap(pointer(ptr), size);
    sim::count_objects(-1);
    return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr ptr, size_t size, size_t offset, CUmemGenericAllocationHandle handle,
                  unsigned long long flags) {
    const Identity &identity = handles.at(handle);
    require(reservations.at(ptr) == size && size == identity.bytes && offset == 0 && flags == 0,
            "a mapping is of the whole memory");
    if (identity.members == 0) {
        map_file(identity.path(), size, pointer(ptr));
    } else {
        require(entries(identity, "member") == identity.members, "all join before any maps");
    }
    // No device can use it yet.
    const std::string place = identity.members > 0 ? "multicast" : gpu_name(identity.gpu);
    allocations[ptr] = {PINNED - 1, size, place, true, identity};
    return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr ptr, size_t size, const CUmemAccessDesc *desc, size_t count) {
    require(allocations.at(ptr).bytes == size && count == 1 &&
                desc->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
            "one GPU may use the whole mapping");
    allocations.at(ptr).device = desc->location.id;
    return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr ptr, size_t size) {
    require(allocations.at(ptr).is_mapping && allocations.at(ptr).bytes == size, "it was mapped");
    allocations.erase(ptr);
    return CUDA_SUCCESS;
}

CUresult cuMulticastGetGranularity(size_t *granularity, const CUmulticastObjectProp * /*prop*/,
                                   CUmulticastGranularity_flags /*option*/) {
    *granularity = 4 * GRANULARITY;
    return CUDA_SUCCESS;
}

CUresult cuMulticastCreate(CUmemGenericAllocationHandle *mcHandle,
                           const CUmulticastObjectProp *prop) {
    require(prop->size % (4 * GRANULARITY) == 0 && prop->numDevices > 1 &&
                prop->handleTypes == CU_MEM_HANDLE_TYPE_FABRIC,
            "a multicast object is whole granules, for several GPUs of the fabric");
    const Identity identity = {getpid(), ++serials, 0, prop->numDevices, prop->size};
    fs::create_directory(identity.path());
    return adopt(mcHandle, identity);
}

CUresult cuMulticastAddDevice(CUmemGenericAllocationHandle mcHandle, CUdevice dev) {
    const fs::path member = handles.at(mcHandle).path() / ("member-" + gpu_name(sim::gpu_of(dev)));
    require(fs::create_directory(member), "a GPU joins once");
    return CUDA_SUCCESS;
}

CUresult cuMulticastBindMem(CUmemGenericAllocationHandle mcHandle, size_t mcOffset,
                            CUmemGenericAllocationHandle memHandle, size_t memOffset, size_t size,
                            unsigned long long flags) {
    const Identity &object = handles.at(mcHandle);
    const Identity &memory = handles.at(memHandle);
    require(entries(object, "member") == object.members, "all join before any binds");
    require(mcOffset + memOffset + flags == 0 && size == object.bytes && size <= memory.bytes,
            "a binding covers the object");
    fs::create_symlink(fs::absolute(memory.path()), object.path() / gpu_name(memory.gpu));
    return CUDA_SUCCESS;
}

CUresult cuMulticastUnbind(CUmemGenericAllocationHandle mcHandle, CUdevice dev, size_t mcOffset,
                           size_t size) {
    require(dev == sim::current_device() && mcOffset == 0 && size == handles.at(mcHandle).bytes,
            "what was bound is unbound");
    return CUDA_SUCCESS;
}
