// In front of the real libfabric, it makes a provider into one that takes GPU memory and has the
// strictest modes: a region belongs to an endpoint, and the provider uses each call's context.

#include <dlfcn.h>
#include <rdma/fabric.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>

#include <cstring>

#include "driver.h"

using sim::require;

namespace {

template <typename Function> Function *real(Function * /*ours*/, const char *name) {
    static void *library = dlopen(SIM_REAL_LIBFABRIC, RTLD_NOW | RTLD_DEEPBIND);
    return reinterpret_cast<Function *>(dlsym(library, name));
}

// An object's table of operations, with some of them replaced. All objects of a kind have the same.
template <typename Table> struct Patch {
    Table theirs, ours;

    Table &of(Table *&table) {
        ours = theirs = *table;
        table = &ours;
        return ours;
    }
};

Patch<fi_ops_fabric> fabrics;
Patch<fi_ops_domain> domains;
Patch<fi_ops_mr> registrations;
Patch<fi_ops> regions;
Patch<fi_ops_msg> messages;
int regions_not_enabled = 0;

int register_memory(fid *domain, const fi_mr_attr *attr, uint64_t flags, fid_mr **region) {
    const std::string place = sim::place_of(reinterpret_cast<CUdeviceptr>(attr->mr_iov->iov_base));
    const std::string claimed = attr->iface == FI_HMEM_CUDA
                                    ? "gpu" + std::to_string(sim::gpu_of(attr->device.cuda))
                                    : "pageable";
    require(place == claimed, "a region says which memory it is");
    sim::trace("fi_mr_regattr " + place);
    fi_mr_attr plain = *attr;
    plain.iface = FI_HMEM_SYSTEM;
    plain.device.reserved = 0;
    const int status = registrations.theirs.regattr(domain, &plain, flags, region);
    regions_not_enabled++;
    fi_ops &ops = regions.of((*region)->fid.ops);
    ops.bind = [](fid *, fid *endpoint, uint64_t) {
        return endpoint->fclass == FI_CLASS_EP ? 0 : -1;
    };
    ops.control = [](fid *, int command, void *) {
        return command == FI_ENABLE && regions_not_enabled-- > 0 ? 0 : -1;
    };
    return status;
}

int open_endpoint(fid_domain *domain, fi_info *info, fid_ep **endpoint, void *context) {
    const int status = domains.theirs.endpoint(domain, info, endpoint, context);
    fi_ops_msg &ops = messages.of((*endpoint)->msg);
    ops.send = [](fid_ep *own, const void *buffer, size_t bytes, void *descriptor, fi_addr_t to,
                  void *context) {
        require(regions_not_enabled == 0 && descriptor != nullptr, "a send names a live region");
        std::memset(context, 0xff, sizeof(fi_context2));
        return messages.theirs.send(own, buffer, bytes, descriptor, to, context);
    };
    ops.inject = [](fid_ep *own, const void *buffer, size_t bytes, fi_addr_t to) {
        require(sim::place_of(reinterpret_cast<CUdeviceptr>(buffer)) == "pageable",
                "only host memory is injected");
        return messages.theirs.inject(own, buffer, bytes, to);
    };
    return status;
}

int open_domain(fid_fabric *fabric, fi_info *info, fid_domain **domain, void *context) {
    const int status = fabrics.theirs.domain(fabric, info, domain, context);
    registrations.of((*domain)->mr).regattr = register_memory;
    domains.of((*domain)->ops).endpoint = open_endpoint;
    info->domain_attr->mr_mode |= FI_MR_ENDPOINT;
    return status;
}

} // namespace

int fi_getinfo(uint32_t version, const char *node, const char *service, uint64_t flags,
               const fi_info *hints, fi_info **info) {
    const int modes = FI_MR_LOCAL | FI_MR_HMEM | FI_MR_ENDPOINT;
    require((hints->mode & FI_CONTEXT2) != 0 && (hints->domain_attr->mr_mode & modes) == modes,
            "the program can follow the provider's modes");
    fi_info plain = *hints;
    plain.caps &= ~FI_HMEM;
    return real(fi_getinfo, "fi_getinfo")(version, node, service, flags, &plain, info);
}

int fi_fabric(fi_fabric_attr *attr, fid_fabric **fabric, void *context) {
    const int status = real(fi_fabric, "fi_fabric")(attr, fabric, context);
    fabrics.of((*fabric)->ops).domain = open_domain;
    return status;
}

fi_info *fi_dupinfo(const fi_info *info) { return real(fi_dupinfo, "fi_dupinfo")(info); }
void fi_freeinfo(fi_info *info) { real(fi_freeinfo, "fi_freeinfo")(info); }
const char *fi_strerror(int errnum) { return real(fi_strerror, "fi_strerror")(errnum); }
uint32_t fi_version() { return real(fi_version, "fi_version")(); }
