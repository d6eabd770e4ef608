// Lets NVIDIA's libnccl.so.2 run where there is no GPU, by changing it in memory as it is loaded.
//
// NCCL has the CUDA runtime linked in, but its symbol table still names the runtime's public
// functions. Each of those gets a jump to the one in cuda_runtime.cpp.

#include <dlfcn.h>
#include <elf.h>
#include <fcntl.h>
#include <link.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cstring>
#include <map>
#include <span>
#include <sstream>
#include <string_view>

#include "machine.h"

extern "C" int pncclGetVersion(int *version);

namespace {

// The proxy thread would wait for a kernel for ever.
int no_proxy_work(void * /*comm*/, void * /*operation*/, bool *is_needed) {
    if (is_needed != nullptr) {
        *is_needed = false;
    }
    return 0;
}

// NCCL takes this in place of what it would find in sysfs. Each GPU shares a PCI switch with its
// share of the NICs, and has NVLinks to an NVSwitch.
std::string topology() {
    const long gpus = sim::number("SIM_GPUS", 8);
    std::vector<std::string> nics = sim::nic_names();
    if (nics.empty()) {
        nics = {"eth1"}; // TCPXO's. NCCL drops a NIC that no network has.
    }
    const char *link = R"(link_speed="32.0 GT/s PCIe" link_width="16")";
    std::ostringstream xml;
    const auto device = [&](long bus, const char *kind, const char *vendor, const char *model) {
        xml << "<pci busid=\"0000:" << std::hex << bus << std::dec << ":00.0\" class=\"" << kind
            << "\" vendor=\"" << vendor << "\" device=\"" << model << "\" subsystem_vendor=\""
            << vendor << R"(" subsystem_device="0x0001" )" << link << ">\n";
    };
    xml << R"(<system version="1"><cpu numaid="0" affinity="ffffffff" arch="x86_64" )"
        << R"(vendor="GenuineIntel" familyid="6" modelid="143" )";
    // For multi-node NVLink, NCCL joins the hosts' topologies. 2.21 does not fill this in.
    std::array<char, 65> host{};
    gethostname(host.data(), host.size() - 1);
    xml << "host_hash=\"0x" << std::hex << std::hash<std::string>()(host.data()) << std::dec
        << "\">";
    // Early releases take few devices below one switch.
    const long switches = std::max(gpus, long(nics.size()) / 8);
    for (long gpu = 0; gpu < switches; gpu++) {
        device(0x10 + gpu, "0x060400", "0x10b5", "0x8796");
        device(0x1a + gpu, "0x030200", "0x10de", "0x2330");
        xml << "<gpu dev=\"" << gpu << "\" sm=\"" << sim::number("SIM_GPU_GENERATION", 9) << "0\">";
        if (sim::number("SIM_NVLINKS", 18) > 0) {
            xml << R"(<nvlink target="0000:05:00.0" tclass="0x068000" count=")"
                << sim::number("SIM_NVLINKS", 18) << "\"/>";
        }
        xml << "</gpu></pci>\n";
        for (size_t nic = gpu; nic < nics.size(); nic += switches) {
            device(0x40 + long(nic), "0x020000", "0x15b3", "0x1021");
            xml << "<nic><net name=\"" << nics[nic] << "\" speed=\"400000\"/></nic></pci>\n";
        }
        xml << "</pci>\n";
    }
    xml << "</cpu></system>\n";
    const int file = memfd_create("topology", MFD_CLOEXEC);
    sim::require(write(file, xml.str().data(), xml.str().size()) > 0, "a file can be made");
    return "/proc/self/fd/" + std::to_string(file);
}

// Only NCCL sees these, so the program's own environment stays as its user made it.
const char *nccl_getenv(const char *name) {
    if (std::strcmp(name, "NCCL_DEBUG_FILE") == 0 && sim::process_fault("silent")) {
        return "/dev/null";
    }
    const char *value = std::getenv(name);
    if (std::strcmp(name, "NCCL_TOPO_FILE") == 0 && value == nullptr) {
        static const std::string &path = *new std::string(topology());
        return path.c_str();
    }
    return value;
}

// The NICs of a machine tree are not in the real sysfs. Soft-RoCE's have no PCI device, and 2.21
// crashes on that, so they get the address that the topology gives them.
char *nccl_realpath(const char *path, char *resolved) {
    const std::vector<std::string> nics = sim::nic_names();
    for (size_t nic = 0; nic < nics.size(); nic++) {
        if (path == "/sys/class/infiniband/" + nics[nic] + "/device") {
            std::ostringstream invented;
            invented << "/sys/devices/0000:" << std::hex << 0x40 + nic << ":00.0";
            char *found = realpath(sim::in_machine(path).c_str(), resolved);
            return found != nullptr ? found : strdup(invented.str().c_str());
        }
    }
    return realpath(path, resolved);
}

// NCCL spins on its sockets, and here many ranks share few cores.
template <typename Call> auto after_a_pause(int socket, short event, Call call) {
    const auto result = call();
    if (result >= 0 || errno != EAGAIN) {
        return result;
    }
    pollfd ready = {socket, event, 0};
    poll(&ready, 1, 1);
    return call();
}

ssize_t nccl_recv(int socket, void *data, size_t bytes, int flags) {
    return after_a_pause(socket, POLLIN, [=] { return recv(socket, data, bytes, flags); });
}

ssize_t nccl_recvmsg(int socket, msghdr *message, int flags) {
    return after_a_pause(socket, POLLIN, [=] { return recvmsg(socket, message, flags); });
}

int nccl_accept(int socket, sockaddr *address, socklen_t *bytes) {
    return after_a_pause(socket, POLLIN, [=] { return accept(socket, address, bytes); });
}

void write_over(char *address, const void *bytes, size_t count, int protection) {
    const size_t before = uintptr_t(address) % getpagesize();
    mprotect(address - before, before + count, protection | PROT_WRITE);
    std::memcpy(address, bytes, count);
    mprotect(address - before, before + count, protection);
    __builtin___clear_cache(address, address + count);
}

void redirect(char *from, void *to) {
#ifdef __x86_64__
    // jmp *0(%rip)
    std::string jump("\xff\x25\0\0\0\0", 6);
#else
    // ldr x16, .+8; br x16
    std::string jump("\x50\x00\x00\x58\x00\x02\x1f\xd6", 8);
#endif
    jump.append(reinterpret_cast<char *>(&to), sizeof to);
    write_over(from, jump.data(), jump.size(), PROT_READ | PROT_EXEC);
}

struct Library {
    char *base;
    const char *image;

    [[nodiscard]] std::span<const Elf64_Shdr> sections() const {
        const auto *header = reinterpret_cast<const Elf64_Ehdr *>(image);
        return {reinterpret_cast<const Elf64_Shdr *>(image + header->e_shoff), header->e_shnum};
    }

    template <typename Entry> std::span<const Entry> entries(const Elf64_Shdr &section) const {
        return {reinterpret_cast<const Entry *>(image + section.sh_offset),
                section.sh_size / sizeof(Entry)};
    }

    [[nodiscard]] std::string_view name(const Elf64_Shdr &table, const Elf64_Sym &symbol) const {
        return image + sections()[table.sh_link].sh_offset + symbol.st_name;
    }
};

void redirect_functions(const Library &nccl, const Elf64_Shdr &table) {
    void *driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    for (const Elf64_Sym &symbol : nccl.entries<Elf64_Sym>(table)) {
        if (ELF64_ST_TYPE(symbol.st_info) != STT_FUNC || symbol.st_value == 0) {
            continue;
        }
        const std::string_view name = nccl.name(table, symbol);
        if (name == "_Z15ncclProxySaveOpP8ncclCommP11ncclProxyOpPb") {
            redirect(nccl.base + symbol.st_value, reinterpret_cast<void *>(no_proxy_work));
        } else if (name.starts_with("cuda") || name.starts_with("__cuda")) {
            if (void *ours = dlsym(driver, name.data())) {
                redirect(nccl.base + symbol.st_value, ours);
            }
        }
    }
}

// NCCL's calls of its own public functions must not come back through the layer in front of it.
void rebind_imports(const Library &nccl, const Elf64_Shdr &relocations) {
    const std::map<std::string_view, void *> ours = {
        {"getenv", reinterpret_cast<void *>(nccl_getenv)},
        {"realpath", reinterpret_cast<void *>(nccl_realpath)},
        {"recv", reinterpret_cast<void *>(nccl_recv)},
        {"recvmsg", reinterpret_cast<void *>(nccl_recvmsg)},
        {"accept", reinterpret_cast<void *>(nccl_accept)},
    };
    const Elf64_Shdr &table = nccl.sections()[relocations.sh_link];
    for (const Elf64_Rela &relocation : nccl.entries<Elf64_Rela>(relocations)) {
        const Elf64_Sym &symbol = nccl.entries<Elf64_Sym>(table)[ELF64_R_SYM(relocation.r_info)];
        const std::string_view name = nccl.name(table, symbol);
        const bool is_own = name.starts_with("nccl") && symbol.st_value != 0;
        if (is_own || ours.contains(name)) {
            const void *target = is_own ? nccl.base + symbol.st_value : ours.at(name);
            write_over(nccl.base + relocation.r_offset, &target, sizeof target,
                       PROT_READ | PROT_WRITE);
        }
    }
}

__attribute__((constructor)) void patch() {
    Dl_info loaded;
    dladdr(reinterpret_cast<void *>(pncclGetVersion), &loaded);
    const int file = open(loaded.dli_fname, O_RDONLY | O_CLOEXEC);
    const size_t bytes = lseek(file, 0, SEEK_END);
    char *image = static_cast<char *>(mmap(nullptr, bytes, PROT_READ, MAP_PRIVATE, file, 0));
    const Library nccl = {static_cast<char *>(loaded.dli_fbase), image};
    bool has_symbols = false;
    for (const Elf64_Shdr &section : nccl.sections()) {
        if (section.sh_type == SHT_SYMTAB) {
            has_symbols = true;
            redirect_functions(nccl, section);
        } else if (section.sh_type == SHT_RELA && (section.sh_flags & SHF_INFO_LINK) != 0) {
            rebind_imports(nccl, section);
        }
    }
    sim::require(has_symbols, "NCCL has its symbol table");
    munmap(image, bytes);
    close(file);
}

} // namespace
