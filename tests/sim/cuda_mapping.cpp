// The simulated driver's physical memory, mappings and multicast objects. Each object is a file in
// memory, which another process opens through /proc.

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cstring>
#include <thread>

#include "memory.h"

using sim::allocations;
using sim::give;
using sim::Lock;
using sim::pointer;
using sim::require;

namespace {

constexpr size_t GRANULARITY = 2 << 20;
constexpr size_t MULTICAST_GRANULARITY = 4 * GRANULARITY;
constexpr size_t HEADER_BYTES = 64 << 10;

// As a fabric handle holds it.
struct Identity {
    int pid, file;
    ino_t inode;

    // Negative if the owner has closed it.
    [[nodiscard]] int open() const {
        const std::string path = "/proc/" + std::to_string(pid) + "/fd/" + std::to_string(file);
        struct stat status = {};
        return stat(path.c_str(), &status) == 0 && status.st_ino == inode
                   ? ::open(path.c_str(), O_RDWR | O_CLOEXEC)
                   : -1;
    }
};

struct Binding {
    Identity memory;
    size_t at, memory_offset, bytes;
    std::atomic<bool> is_live;
};

// The start of the file. The memory follows it.
struct Header {
    // The machine's number, or PINNED.
    int gpu;
    size_t bytes, usable_bytes;
    CUmemAllocationProp properties;
    // Of a multicast object.
    unsigned members;
    std::atomic<unsigned> joined, bound;
    std::array<Binding, 1024> bindings;
};
static_assert(sizeof(Header) <= HEADER_BYTES);

char *map_file(int file, size_t offset, size_t bytes, void *at = nullptr) {
    const int flags = MAP_SHARED | (at != nullptr ? MAP_FIXED : 0);
    void *data = mmap(at, bytes, PROT_READ | PROT_WRITE, flags, file, off_t(offset));
    require(data != MAP_FAILED, "shared memory outlives its users");
    return static_cast<char *>(data);
}

char *map_nothing(size_t bytes, void *at = nullptr) {
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (at != nullptr ? MAP_FIXED : 0);
    return static_cast<char *>(mmap(at, bytes, PROT_NONE, flags, -1, 0));
}

} // namespace

struct sim::Physical {
    explicit Physical(int file)
        : file(file), header(*reinterpret_cast<Header *>(map_file(file, 0, HEADER_BYTES))) {}
    Physical(const Physical &) = delete;

    ~Physical() {
        if (owner != PINNED) {
            give_back(owner, header.bytes);
        }
        for (const auto &[index, data] : replicas) {
            munmap(data, header.bindings.at(index).bytes);
        }
        munmap(&header, HEADER_BYTES);
        close(file);
    }

    [[nodiscard]] Identity identity() const {
        struct stat status = {};
        fstat(file, &status);
        return {getpid(), file, status.st_ino};
    }

    const int file;
    Header &header;
    // The device whose free memory it took, if this process made it.
    int owner = PINNED;
    int handles = 0;
    // Of a multicast object, by the index of the binding: this process's memory, and all of it.
    std::map<unsigned, std::pair<int, std::shared_ptr<Physical>>> bound{};
    std::map<unsigned, char *> replicas{};
    std::set<int> devices{};
};

namespace {

using sim::Physical;

auto &handles = *new std::map<CUmemGenericAllocationHandle, std::shared_ptr<Physical>>;
auto &reservations = *new std::map<CUdeviceptr, size_t>;

CUresult retain(CUmemGenericAllocationHandle *handle, const std::shared_ptr<Physical> &physical) {
    const Lock lock(sim::mutex);
    *handle = reinterpret_cast<CUmemGenericAllocationHandle>(physical.get());
    handles[*handle] = physical;
    physical->handles++;
    return CUDA_SUCCESS;
}

std::shared_ptr<Physical> object(CUmemGenericAllocationHandle handle) {
    const Lock lock(sim::mutex);
    require(handles.contains(handle), "the handle is live");
    return handles.at(handle);
}

std::shared_ptr<Physical> create(size_t file_bytes, size_t bytes) {
    const int file = memfd_create("gpu", MFD_CLOEXEC);
    require(ftruncate(file, off_t(HEADER_BYTES + file_bytes)) == 0, "a file can be made");
    auto physical = std::make_shared<Physical>(file);
    physical->header.bytes = physical->header.usable_bytes = bytes;
    return physical;
}

// As the real driver does, before it binds or maps.
void await_members(const Header &multicast) {
    for (int waited_ms = 0; multicast.joined < multicast.members; waited_ms++) {
        require(waited_ms < 60000, "all join before any binds or maps");
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
}

CUresult bind_memory(Physical &multicast, size_t at, const std::shared_ptr<Physical> &memory,
                     size_t memory_offset, size_t bytes) {
    await_members(multicast.header);
    const Lock lock(sim::mutex);
    require(at + bytes <= multicast.header.bytes && memory_offset + bytes <= memory->header.bytes,
            "a binding lies in the object and in the memory");
    const unsigned index = multicast.header.bound++;
    Binding &binding = multicast.header.bindings.at(index);
    binding.memory = memory->identity();
    binding.at = at;
    binding.memory_offset = memory_offset;
    binding.bytes = bytes;
    binding.is_live = true;
    multicast.bound[index] = {sim::current_device(), memory};
    return CUDA_SUCCESS;
}

} // namespace

size_t sim::usable_bytes(const Allocation &allocation) {
    return allocation.physical == nullptr
               ? allocation.bytes
               : std::min(allocation.bytes,
                          allocation.physical->header.usable_bytes - allocation.offset);
}

void sim::limit(CUdeviceptr address, size_t bytes) {
    const Lock lock(mutex);
    if (const auto &physical = allocations.at(address).physical) {
        physical->header.usable_bytes = bytes;
    }
}

std::vector<char *> sim::replicas(int device, CUdeviceptr address, size_t bytes) {
    const Lock lock(mutex);
    const auto [start, allocation] = find(address);
    require(allocation != nullptr && allocation->place == "multicast" &&
                allocation->users.contains(device),
            "multicast stores go to multicast memory");
    Physical &multicast = *allocation->physical;
    const size_t at = address - start + allocation->offset;
    std::vector<char *> replicas;
    for (unsigned index = 0; index < multicast.header.bound; index++) {
        const Binding &binding = multicast.header.bindings.at(index);
        if (!binding.is_live || at < binding.at || at + bytes > binding.at + binding.bytes) {
            continue;
        }
        char *&data = multicast.replicas[index];
        if (data == nullptr) {
            const int file = binding.memory.open();
            data = map_file(file, HEADER_BYTES + binding.memory_offset, binding.bytes);
            close(file);
        }
        replicas.push_back(data + (at - binding.at));
    }
    require(replicas.size() == multicast.header.members, "every member has bound the range");
    return replicas;
}

CUresult cuMemGetAllocationGranularity(size_t *granularity, const CUmemAllocationProp * /*prop*/,
                                       CUmemAllocationGranularity_flags /*option*/) {
    return give(granularity, GRANULARITY);
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size,
                     const CUmemAllocationProp *prop, unsigned long long flags) {
    const Lock lock(sim::mutex);
    require(size % GRANULARITY == 0 && flags == 0 && prop->type == CU_MEM_ALLOCATION_TYPE_PINNED,
            "physical memory is whole granules");
    const bool is_gpus = prop->location.type == CU_MEM_LOCATION_TYPE_DEVICE;
    if ((prop->requestedHandleTypes & CU_MEM_HANDLE_TYPE_FABRIC) != 0 &&
        sim::fault("no-imex", sim::gpu_of(sim::current_device()))) {
        return CUDA_ERROR_NOT_PERMITTED;
    }
    if (is_gpus && !sim::take(prop->location.id, size)) {
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    const auto physical = create(size, size);
    physical->owner = is_gpus ? prop->location.id : sim::PINNED;
    physical->header.gpu = is_gpus ? sim::gpu_of(prop->location.id) : sim::PINNED;
    physical->header.properties = *prop;
    return retain(handle, physical);
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
    const Lock lock(sim::mutex);
    if (--object(handle)->handles == 0) {
        handles.erase(handle);
    }
    return CUDA_SUCCESS;
}

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle *handle, void *addr) {
    const Lock lock(sim::mutex);
    const sim::Allocation *allocation = sim::find(reinterpret_cast<CUdeviceptr>(addr)).second;
    return allocation != nullptr && allocation->physical != nullptr
               ? retain(handle, allocation->physical)
               : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemGetAllocationPropertiesFromHandle(CUmemAllocationProp *prop,
                                                CUmemGenericAllocationHandle handle) {
    return give(prop, object(handle)->header.properties);
}

CUresult cuMemExportToShareableHandle(void *shareableHandle, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType handleType,
                                      unsigned long long flags) {
    const auto physical = object(handle);
    if ((physical->header.properties.requestedHandleTypes & handleType) == 0 || flags != 0) {
        return CUDA_ERROR_INVALID_VALUE;
    }
    if (handleType == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR) {
        return give(static_cast<int *>(shareableHandle), fcntl(physical->file, F_DUPFD_CLOEXEC, 0));
    }
    const Identity identity = physical->identity();
    std::memset(shareableHandle, 0, sizeof(CUmemFabricHandle));
    std::memcpy(shareableHandle, &identity, sizeof identity);
    return CUDA_SUCCESS;
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *handle, void *osHandle,
                                        CUmemAllocationHandleType shHandleType) {
    if (shHandleType == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR) {
        const int file = fcntl(int(reinterpret_cast<intptr_t>(osHandle)), F_DUPFD_CLOEXEC, 0);
        return retain(handle, std::make_shared<Physical>(file));
    }
    if (sim::fault("no-import", sim::gpu_of(sim::current_device()))) {
        return CUDA_ERROR_INVALID_HANDLE;
    }
    Identity identity{};
    std::memcpy(&identity, osHandle, sizeof identity);
    const int file = identity.open();
    require(shHandleType == CU_MEM_HANDLE_TYPE_FABRIC && file >= 0, "an imported handle is live");
    return retain(handle, std::make_shared<Physical>(file));
}

CUresult cuMemAddressReserve(CUdeviceptr *ptr, size_t size, size_t alignment, CUdeviceptr /*addr*/,
                             unsigned long long flags) {
    const Lock lock(sim::mutex);
    require((alignment & (alignment - 1)) == 0 && flags == 0, "a reservation is plain");
    alignment = std::max(alignment, GRANULARITY);
    char *start = map_nothing(size + alignment);
    const size_t before = -reinterpret_cast<uintptr_t>(start) % alignment;
    munmap(start, before);
    munmap(start + before + size, alignment - before);
    *ptr = reinterpret_cast<CUdeviceptr>(start + before);
    reservations[*ptr] = size;
    sim::count_objects(1);
    return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr ptr, size_t size) {
    const Lock lock(sim::mutex);
    if (!reservations.contains(ptr) || reservations.at(ptr) != size ||
        allocations.lower_bound(ptr) != allocations.lower_bound(ptr + size)) {
        return CUDA_ERROR_INVALID_VALUE;
    }
    reservations.erase(ptr);
    munmap(pointer(ptr), size);
    sim::count_objects(-1);
    return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr ptr, size_t size, size_t offset, CUmemGenericAllocationHandle handle,
                  unsigned long long flags) {
    const auto physical = object(handle);
    const Header &header = physical->header;
    await_members(header);
    const Lock lock(sim::mutex);
    auto reserved = reservations.upper_bound(ptr);
    require(reserved != reservations.begin() &&
                ptr + size <= (--reserved)->first + reserved->second,
            "a mapping lies in a reservation");
    require(offset + size <= header.bytes && flags == 0, "a mapping lies in the memory");
    if (header.members == 0) {
        map_file(physical->file, HEADER_BYTES + offset, size, pointer(ptr));
    }
    const std::string place = header.members > 0          ? "multicast"
                              : header.gpu == sim::PINNED ? "host"
                                                          : sim::gpu_name(header.gpu);
    const int device = physical->owner != sim::PINNED ? physical->owner : sim::current_device();
    allocations[ptr] = {device, size, place, physical, offset};
    return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr ptr, size_t size, const CUmemAccessDesc *desc, size_t count) {
    const Lock lock(sim::mutex);
    for (CUdeviceptr at = ptr; at != ptr + size; at += allocations.at(at).bytes) {
        require(allocations.contains(at) && at < ptr + size, "access is to whole mappings");
        for (const CUmemAccessDesc *access = desc; access < desc + count; access++) {
            if (access->location.type == CU_MEM_LOCATION_TYPE_DEVICE &&
                access->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE) {
                allocations.at(at).users.insert(access->location.id);
            }
        }
    }
    return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr ptr, size_t size) {
    const Lock lock(sim::mutex);
    if (!allocations.contains(ptr) || allocations.at(ptr).physical == nullptr ||
        allocations.at(ptr).bytes > size) {
        return CUDA_ERROR_INVALID_VALUE;
    }
    allocations.erase(allocations.find(ptr), allocations.lower_bound(ptr + size));
    map_nothing(size, pointer(ptr));
    return CUDA_SUCCESS;
}

CUresult cuMulticastGetGranularity(size_t *granularity, const CUmulticastObjectProp * /*prop*/,
                                   CUmulticastGranularity_flags option) {
    return give(granularity,
                option == CU_MULTICAST_GRANULARITY_MINIMUM ? GRANULARITY : MULTICAST_GRANULARITY);
}

CUresult cuMulticastCreate(CUmemGenericAllocationHandle *mcHandle,
                           const CUmulticastObjectProp *prop) {
    require(prop->size % GRANULARITY == 0 && prop->numDevices > 1,
            "a multicast object is whole granules, for several GPUs");
    const auto multicast = create(0, prop->size);
    multicast->header.members = prop->numDevices;
    multicast->header.properties.requestedHandleTypes =
        CUmemAllocationHandleType(prop->handleTypes);
    return retain(mcHandle, multicast);
}

CUresult cuMulticastAddDevice(CUmemGenericAllocationHandle mcHandle, CUdevice dev) {
    const Lock lock(sim::mutex);
    require(object(mcHandle)->devices.insert(dev).second, "a GPU joins once");
    object(mcHandle)->header.joined++;
    return CUDA_SUCCESS;
}

CUresult cuMulticastBindMem(CUmemGenericAllocationHandle mcHandle, size_t mcOffset,
                            CUmemGenericAllocationHandle memHandle, size_t memOffset, size_t size,
                            unsigned long long /*flags*/) {
    return sim::process_fault("no-fabric-manager")
               ? CUDA_ERROR_SYSTEM_NOT_READY
               : bind_memory(*object(mcHandle), mcOffset, object(memHandle), memOffset, size);
}

CUresult cuMulticastBindAddr(CUmemGenericAllocationHandle mcHandle, size_t mcOffset,
                             CUdeviceptr memptr, size_t size, unsigned long long /*flags*/) {
    std::unique_lock lock(sim::mutex);
    const auto [start, allocation] = sim::find(memptr);
    if (allocation == nullptr || allocation->physical == nullptr) {
        return CUDA_ERROR_INVALID_VALUE;
    }
    const sim::Allocation mapping = *allocation;
    lock.unlock();
    return bind_memory(*object(mcHandle), mcOffset, mapping.physical,
                       mapping.offset + memptr - start, size);
}

CUresult cuMulticastUnbind(CUmemGenericAllocationHandle mcHandle, CUdevice dev, size_t mcOffset,
                           size_t size) {
    const Lock lock(sim::mutex);
    Physical &multicast = *object(mcHandle);
    const size_t unbound = std::erase_if(multicast.bound, [&](const auto &entry) {
        Binding &binding = multicast.header.bindings.at(entry.first);
        const bool is_meant = entry.second.first == dev && binding.at >= mcOffset &&
                              binding.at + binding.bytes <= mcOffset + size;
        binding.is_live = binding.is_live && !is_meant;
        return is_meant;
    });
    return unbound > 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
