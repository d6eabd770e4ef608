// A stand-in for libibverbs.so.1 and libmlx5.so.1, with two ConnectX-8 NICs. It carries small
// writes and control messages between processes through FIFOs, and notes its calls in `calls`.

#include <fcntl.h>
#include <infiniband/mlx5dv.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <filesystem>
#include <fstream>
#include <map>
#include <string>
#include <thread>

#undef ibv_query_port
#undef ibv_reg_mr

// As in rdma-core 54. With a header that new, the compiler compares the declarations.
extern "C" {
int mlx5dv_get_data_direct_sysfs_path(ibv_context *context, char *buf, size_t buf_len);
ibv_mr *mlx5dv_reg_dmabuf_mr(ibv_pd *pd, uint64_t offset, size_t length, uint64_t iova, int fd,
                             int access, int mlx5_access);
}

namespace {

// A queue pair's number is its process's id, and then this many bits.
constexpr int SERIAL_BITS = 9;

struct Write {
    uint32_t sender;
    uint32_t bytes;
    uint64_t address;
    char data[64];
};

struct Pair : ibv_qp {
    uint32_t peer = 0;
    size_t arrived = 0;
    std::deque<uint64_t> receives;
    std::deque<uint64_t> sent;
};

std::map<uint32_t, Pair> pairs;

void note(const std::string &line) { std::ofstream("calls", std::ios::app) << line + "\n"; }

// It stays open, because a FIFO that nobody has open loses its contents.
int fifo(const char *kind, uint32_t process, int flags = 0) {
    thread_local std::map<std::string, int> files;
    const std::string name = kind + std::to_string(process);
    if (!files.contains(name)) {
        mkfifo(name.c_str(), 0600);
        files[name] = open(name.c_str(), O_RDWR | flags);
    }
    return files[name];
}

// A write arrives whether or not its target polls.
void serve_writes() {
    for (Write work; read(fifo("writes", getpid()), &work, sizeof work) > 0;) {
        std::memcpy(reinterpret_cast<void *>(work.address), work.data, work.bytes);
        if (write(fifo("acks", work.sender), "", 1) < 0) {
            return;
        }
    }
}

int post_receive(ibv_qp *qp, ibv_recv_wr *work, ibv_recv_wr ** /*bad*/) {
    pairs[qp->qp_num].receives.push_back(work->wr_id);
    return 0;
}

int post_send(ibv_qp *qp, ibv_send_wr *work, ibv_send_wr ** /*bad*/) {
    Pair &pair = pairs[qp->qp_num];
    const ibv_sge &part = *work->sg_list;
    Write packet{uint32_t(getpid()), part.length, work->wr.rdma.remote_addr, {}};
    if (part.length > sizeof packet.data || part.lkey != 1 || work->wr.rdma.rkey != 2) {
        return EINVAL;
    }
    std::memcpy(packet.data, reinterpret_cast<void *>(part.addr), part.length);
    if ((work->send_flags & IBV_SEND_SIGNALED) != 0) {
        pair.sent.push_back(work->wr_id);
    }
    const uint32_t peer = pair.peer >> SERIAL_BITS;
    if (work->opcode != IBV_WR_RDMA_WRITE) {
        return write(fifo("sends", peer), &pair.peer, sizeof pair.peer) < 0 ? errno : 0;
    }
    const bool has_arrived = write(fifo("writes", peer), &packet, sizeof packet) > 0 &&
                             read(fifo("acks", getpid()), packet.data, 1) > 0;
    return has_arrived ? 0 : errno;
}

int poll(ibv_cq *queue, int /*room*/, ibv_wc *completion) {
    for (uint32_t number; read(fifo("sends", getpid(), O_NONBLOCK), &number, sizeof number) > 0;) {
        pairs[number].arrived++;
    }
    for (auto &[number, pair] : pairs) {
        const bool is_receive = pair.arrived > 0 && !pair.receives.empty();
        auto &ids = is_receive ? pair.receives : pair.sent;
        if (pair.send_cq == queue && !ids.empty()) {
            *completion = {};
            completion->wr_id = ids.front();
            ids.pop_front();
            pair.arrived -= is_receive ? 1 : 0;
            return 1;
        }
    }
    return 0;
}

// The stand-in driver names each file after its GPU and its mapping.
ibv_mr *region(const std::string &how, ibv_pd *pd, size_t bytes, int file) {
    const std::string path = "/proc/self/fd/" + std::to_string(file);
    const std::string name = file < 0 ? "" : std::filesystem::read_symlink(path).string();
    note("register " + std::string(pd->context->device->name) + " " + how + name);
    return new ibv_mr{pd->context, pd, nullptr, bytes, 0, 1, 2};
}

template <typename Object> int destroy(Object *object) {
    delete object;
    return 0;
}

} // namespace

// Each device's path is in the variable of its name.
int mlx5dv_get_data_direct_sysfs_path(ibv_context *context, char *buf, size_t buf_len) {
    const char *path = std::getenv(context->device->name);
    if (path == nullptr) {
        return ENODEV;
    }
    return size_t(std::snprintf(buf, buf_len, "%s", path)) < buf_len ? 0 : ENOSPC;
}

ibv_mr *mlx5dv_reg_dmabuf_mr(ibv_pd *pd, uint64_t offset, size_t length, uint64_t iova, int fd,
                             int access, int mlx5_access) {
    constexpr int ACCESS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE |
                           IBV_ACCESS_REMOTE_READ | IBV_ACCESS_RELAXED_ORDERING;
    struct stat file {};
    const bool is_valid = fstat(fd, &file) == 0 && size_t(file.st_size) == length && offset == 0 &&
                          iova != 0 && iova % getpagesize() == 0 && access == ACCESS;
    if (!is_valid || mlx5_access != 1 || std::getenv("NIC_REFUSES") != nullptr) {
        errno = EINVAL;
        return nullptr;
    }
    return region("direct ", pd, length, fd);
}

ibv_mr *ibv_reg_dmabuf_mr(ibv_pd *pd, uint64_t, size_t length, uint64_t, int fd, int) {
    return region("plain ", pd, length, fd);
}

ibv_mr *ibv_reg_mr_iova2(ibv_pd *pd, void *, size_t length, uint64_t, unsigned) {
    return region("host", pd, length, -1);
}

ibv_mr *ibv_reg_mr(ibv_pd *pd, void *, size_t length, int) {
    return region("host", pd, length, -1);
}

int ibv_dereg_mr(ibv_mr *mr) {
    note("release");
    return destroy(mr);
}

ibv_device **ibv_get_device_list(int *num_devices) {
    static ibv_device devices[2];
    static ibv_device *list[] = {&devices[0], &devices[1], nullptr};
    std::strcpy(devices[0].name, "mlx5_0");
    std::strcpy(devices[1].name, "mlx5_1");
    *num_devices = 2;
    return list;
}

void ibv_free_device_list(ibv_device **) {}
const char *ibv_get_device_name(ibv_device *device) { return device->name; }

ibv_context *ibv_open_device(ibv_device *device) {
    auto *context = new ibv_context();
    context->device = device;
    context->ops.post_recv = post_receive;
    context->ops.post_send = post_send;
    context->ops.poll_cq = poll;
    return context;
}

int ibv_close_device(ibv_context *context) { return destroy(context); }

int ibv_query_device(ibv_context *, ibv_device_attr *device_attr) {
    *device_attr = {};
    return 0;
}

int ibv_query_port(ibv_context *, uint8_t, _compat_ibv_port_attr *port_attr) {
    auto &port = *reinterpret_cast<ibv_port_attr *>(port_attr);
    port.active_mtu = IBV_MTU_2048;
    port.lid = 1;
    return 0;
}

int ibv_query_pkey(ibv_context *, uint8_t, int index, __be16 *pkey) {
    const uint16_t table[] = {0xffff, 0x0080, 0x8000};
    if (index > 2) {
        return -1;
    }
    *pkey = htobe16(table[index]);
    return 0;
}

ibv_pd *ibv_alloc_pd(ibv_context *context) { return new ibv_pd{context, 1}; }
int ibv_dealloc_pd(ibv_pd *pd) { return destroy(pd); }

ibv_cq *ibv_create_cq(ibv_context *context, int, void *, ibv_comp_channel *, int) {
    auto *queue = new ibv_cq();
    queue->context = context;
    return queue;
}

int ibv_destroy_cq(ibv_cq *cq) { return destroy(cq); }

ibv_qp *ibv_create_qp(ibv_pd *pd, ibv_qp_init_attr *qp_init_attr) {
    static uint32_t serial = 0;
    if (serial == 0) {
        std::thread(serve_writes).detach();
    }
    const uint32_t number = uint32_t(getpid()) << SERIAL_BITS | ++serial;
    Pair &pair = pairs[number];
    pair.context = pd->context;
    pair.send_cq = qp_init_attr->send_cq;
    pair.qp_num = number;
    return &pair;
}

int ibv_modify_qp(ibv_qp *qp, ibv_qp_attr *attr, int attr_mask) {
    if ((attr_mask & IBV_QP_PKEY_INDEX) != 0) {
        note("partition " + std::to_string(attr->pkey_index));
    }
    if ((attr_mask & IBV_QP_PATH_MTU) != 0) {
        note("mtu " + std::to_string(128 << attr->path_mtu));
        pairs[qp->qp_num].peer = attr->dest_qp_num;
    }
    return 0;
}

int ibv_destroy_qp(ibv_qp *qp) {
    pairs.erase(uint32_t{qp->qp_num});
    return 0;
}
