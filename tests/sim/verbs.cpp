// A stand-in for libibverbs.so, the name that only NCCL opens. It has the ports of the machine
// tree, so that NCCL's own code chooses among them, connects and logs. Its queue pairs carry
// nothing.

#include <infiniband/verbs.h>
#include <unistd.h>

#include <atomic>

#include "machine.h"

#undef ibv_query_port
#undef ibv_reg_mr

namespace {

// libmlx5 looks behind a device to see whether it is one of its own.
struct Device {
    ibv_device device;
    char driver_data[256];
};

int post_receive(ibv_qp * /*pair*/, ibv_recv_wr * /*work*/, ibv_recv_wr ** /*bad*/) { return 0; }
int post_send(ibv_qp * /*pair*/, ibv_send_wr * /*work*/, ibv_send_wr ** /*bad*/) { return ENOSYS; }
int poll(ibv_cq * /*queue*/, int /*room*/, ibv_wc * /*completions*/) { return 0; }

template <typename Object> int destroy(Object *object) {
    delete object;
    return 0;
}

ibv_mr *region(ibv_pd *domain, void *data, size_t bytes) {
    errno = ENOMEM;
    return sim::process_fault("memlock")
               ? nullptr
               : new ibv_mr{domain->context, domain, data, bytes, 1, 1, 1};
}

} // namespace

ibv_device **ibv_get_device_list(int *num_devices) {
    const std::vector<std::string> names = sim::usable_nics(false);
    auto **list = new ibv_device *[names.size() + 1]();
    for (size_t index = 0; index < names.size(); index++) {
        list[index] = &(new Device())->device;
        names[index].copy(list[index]->name, IBV_SYSFS_NAME_MAX - 1);
    }
    *num_devices = int(names.size());
    return list;
}

void ibv_free_device_list(ibv_device **list) { delete[] list; }
const char *ibv_get_device_name(ibv_device *device) { return device->name; }
int ibv_fork_init() { return 0; }

ibv_context *ibv_open_device(ibv_device *device) {
    auto *context = new ibv_context();
    context->device = device;
    context->async_fd = -1;
    context->ops.post_recv = post_receive;
    context->ops.post_send = post_send;
    context->ops.poll_cq = poll;
    return context;
}

int ibv_close_device(ibv_context *context) { return destroy(context); }

int ibv_query_device(ibv_context *context, ibv_device_attr *device_attr) {
    *device_attr = {};
    device_attr->sys_image_guid = std::hash<std::string>()(context->device->name);
    device_attr->phys_port_cnt = 1;
    device_attr->max_qp = device_attr->max_qp_wr = device_attr->max_cqe = 65536;
    return 0;
}

int ibv_query_port(ibv_context *context, uint8_t /*port_num*/, _compat_ibv_port_attr *port_attr) {
    const auto attribute = [=](const char *name) {
        return sim::port_attribute(context->device->name, name);
    };
    auto &port = *reinterpret_cast<ibv_port_attr *>(port_attr);
    port.state = ibv_port_state(std::stoi(attribute("state")));
    port.link_layer =
        attribute("link_layer") == "Ethernet" ? IBV_LINK_LAYER_ETHERNET : IBV_LINK_LAYER_INFINIBAND;
    port.max_mtu = port.active_mtu = IBV_MTU_4096;
    port.lid = port.gid_tbl_len = port.pkey_tbl_len = 1;
    // Four lanes of 100 Gb/s.
    port.active_width = 2;
    port.active_speed = 128;
    return 0;
}

int ibv_query_gid(ibv_context * /*context*/, uint8_t /*port_num*/, int /*index*/, ibv_gid *gid) {
    *gid = {{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff, 192, 0, 2, 1}};
    return 0;
}

int ibv_get_async_event(ibv_context * /*context*/, ibv_async_event * /*event*/) {
    for (;;) {
        pause();
    }
}

void ibv_ack_async_event(ibv_async_event * /*event*/) {}
const char *ibv_event_type_str(ibv_event_type /*event*/) { return "simulated event"; }

ibv_pd *ibv_alloc_pd(ibv_context *context) { return new ibv_pd{context, 1}; }
int ibv_dealloc_pd(ibv_pd *pd) { return destroy(pd); }

ibv_mr *ibv_reg_mr(ibv_pd *pd, void *addr, size_t length, int /*access*/) {
    return region(pd, addr, length);
}

ibv_mr *ibv_reg_mr_iova2(ibv_pd *pd, void *addr, size_t length, uint64_t /*iova*/,
                         unsigned /*access*/) {
    return region(pd, addr, length);
}

// NCCL learns that the kernel has DMA-BUF from the error that a bad file gets.
ibv_mr *ibv_reg_dmabuf_mr(ibv_pd *pd, uint64_t /*offset*/, size_t length, uint64_t /*iova*/, int fd,
                          int /*access*/) {
    errno = EBADF;
    return fd < 0 ? nullptr : region(pd, nullptr, length);
}

int ibv_dereg_mr(ibv_mr *mr) { return destroy(mr); }

ibv_cq *ibv_create_cq(ibv_context *context, int /*cqe*/, void * /*cq_context*/,
                      ibv_comp_channel * /*channel*/, int /*comp_vector*/) {
    auto *queue = new ibv_cq();
    queue->context = context;
    return queue;
}

int ibv_destroy_cq(ibv_cq *cq) { return destroy(cq); }

ibv_qp *ibv_create_qp(ibv_pd *pd, ibv_qp_init_attr * /*qp_init_attr*/) {
    static std::atomic<uint32_t> serial = 0;
    auto *pair = new ibv_qp();
    pair->context = pd->context;
    pair->pd = pd;
    pair->qp_num = ++serial;
    return pair;
}

int ibv_modify_qp(ibv_qp * /*qp*/, ibv_qp_attr *attr, int /*attr_mask*/) {
    return attr->qp_state == IBV_QPS_RTR && sim::process_fault("no-route") ? ENETUNREACH : 0;
}

int ibv_query_qp(ibv_qp * /*qp*/, ibv_qp_attr *attr, int /*attr_mask*/,
                 ibv_qp_init_attr *init_attr) {
    *attr = {};
    *init_attr = {};
    return 0;
}

int ibv_destroy_qp(ibv_qp *qp) { return destroy(qp); }

int ibv_query_pkey(ibv_context * /*context*/, uint8_t /*port_num*/, int /*index*/, __be16 *pkey) {
    *pkey = 0xffff;
    return 0;
}
