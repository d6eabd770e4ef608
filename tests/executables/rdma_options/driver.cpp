// A layer over the simulated driver, whose GPUs can also export memory over PCIe.

#include <cuda.h>
#include <sys/mman.h>
#include <unistd.h>

#include <string>

CUresult cuMemGetHandleForAddressRange(void *handle, CUdeviceptr /*dptr*/, size_t size,
                                       CUmemRangeHandleType /*handleType*/,
                                       unsigned long long flags) {
    CUdevice device = 0;
    cuCtxGetDevice(&device);
    const bool is_pcie = flags == CU_MEM_RANGE_FLAG_DMA_BUF_MAPPING_TYPE_PCIE;
    const std::string name = "gpu" + std::to_string(device) + (is_pcie ? "-pcie" : "-default");
    const int file = *static_cast<int *>(handle) = memfd_create(name.c_str(), 0);
    return ftruncate(file, off_t(size)) == 0 ? CUDA_SUCCESS : CUDA_ERROR_UNKNOWN;
}
