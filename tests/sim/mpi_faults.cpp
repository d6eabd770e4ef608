// Preloaded in front of a real MPI. It plants faults in what collectives on floats receive, and
// in p2p_perf's data, and counts the program's allocations. busbw's own messages are never floats.

#define OMPI_SKIP_MPICXX
#define MPICH_SKIP_MPICXX
#include <mpi.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <vector>

#include "settings.h"

namespace {

// From the end of a collective on floats to the next call into MPI.
thread_local bool counting = false;
long allocations = 0;
std::atomic<long> all_allocations = 0;
void *first_receive = nullptr;
int first_receive_count = 0;

void count_allocation() {
    allocations += long(counting);
    all_allocations++;
}

// For a message of p2p_perf's data.
bool has_fault(const char *name, MPI_Datatype type, int tag) {
    static const std::string fault = sim::text("SIM_FAULT");
    int rank = 0;
    return fault == name && type == MPI_UINT8_T && tag == 0 &&
           PMPI_Comm_rank(MPI_COMM_WORLD, &rank) == 0 && sim::fault(name, rank);
}

// Runs `call`, which leaves `count` elements at `output`.
template <typename Call> int intercept(MPI_Datatype type, void *output, int count, Call call) {
    counting = false;
    if (type != MPI_FLOAT) {
        return call();
    }
    int rank = 0;
    PMPI_Comm_rank(MPI_COMM_WORLD, &rank);
    while (sim::fault("hang", rank)) {
        pause();
    }
    if (sim::fault("stop", rank)) {
        raise(SIGSTOP);
    }
    int status = sim::fault("call-error", rank) ? MPI_ERR_OTHER : MPI_SUCCESS;
    if (status == MPI_SUCCESS && !sim::fault("drop", rank)) {
        status = call();
    }
    if (sim::fault("flip", rank) && output != MPI_IN_PLACE &&
        size_t(count) > sim::FLIPPED_ELEMENT) {
        static_cast<char *>(output)[sim::FLIPPED_ELEMENT * sizeof(float)] ^= sim::FLIPPED_BIT;
    }
    if (sim::fault("slow", rank)) {
        usleep(sim::number("SIM_DELAY_US", 0));
    }
    counting = true;
    return status;
}

} // namespace

extern "C" {

// NOLINTBEGIN(bugprone-reserved-identifier): glibc's own names.
void *__libc_malloc(size_t size);
void *__libc_calloc(size_t nmemb, size_t size);
void *__libc_realloc(void *ptr, size_t size);
// NOLINTEND(bugprone-reserved-identifier)

void *malloc(size_t size) noexcept {
    count_allocation();
    return __libc_malloc(size);
}

void *calloc(size_t nmemb, size_t size) noexcept {
    count_allocation();
    return __libc_calloc(nmemb, size);
}

void *realloc(void *ptr, size_t size) noexcept {
    count_allocation();
    return __libc_realloc(ptr, size);
}

int MPI_Finalize() {
    int rank = 0;
    PMPI_Comm_rank(MPI_COMM_WORLD, &rank);
    while (sim::fault("hang-at-end", rank)) {
        pause();
    }
    sim::trace("allocations " + std::to_string(allocations));
    sim::trace("all allocations " + std::to_string(all_allocations));
    return PMPI_Finalize();
}

int MPI_Barrier(MPI_Comm comm) {
    return intercept(MPI_BYTE, nullptr, 0, [&] { return PMPI_Barrier(comm); });
}

int MPI_Allreduce(const void *sendbuf, void *recvbuf, int count, MPI_Datatype datatype, MPI_Op op,
                  MPI_Comm comm) {
    return intercept(datatype, recvbuf, count,
                     [&] { return PMPI_Allreduce(sendbuf, recvbuf, count, datatype, op, comm); });
}

int MPI_Reduce(const void *sendbuf, void *recvbuf, int count, MPI_Datatype datatype, MPI_Op op,
               int root, MPI_Comm comm) {
    return intercept(datatype, recvbuf, count, [&] {
        return PMPI_Reduce(sendbuf, recvbuf, count, datatype, op, root, comm);
    });
}

int MPI_Reduce_scatter_block(const void *sendbuf, void *recvbuf, int recvcount,
                             MPI_Datatype datatype, MPI_Op op, MPI_Comm comm) {
    return intercept(datatype, recvbuf, recvcount, [&] {
        return PMPI_Reduce_scatter_block(sendbuf, recvbuf, recvcount, datatype, op, comm);
    });
}

// Only dispatch_combine_perf calls it. Its counts come first, and are left alone.
int MPI_Alltoallv(const void *sendbuf, const int sendcounts[], const int sdispls[],
                  MPI_Datatype sendtype, void *recvbuf, const int recvcounts[], const int rdispls[],
                  MPI_Datatype recvtype, MPI_Comm comm) {
    const int status = PMPI_Alltoallv(sendbuf, sendcounts, sdispls, sendtype, recvbuf, recvcounts,
                                      rdispls, recvtype, comm);
    int rank = 0;
    PMPI_Comm_rank(MPI_COMM_WORLD, &rank);
    if (sim::fault("flip", rank) && recvcounts[0] > 2) {
        static_cast<char *>(recvbuf)[1] ^= sim::FLIPPED_BIT;
    }
    return status;
}

int MPI_Bcast(void *buffer, int count, MPI_Datatype datatype, int root, MPI_Comm comm) {
    return intercept(datatype, buffer, count,
                     [&] { return PMPI_Bcast(buffer, count, datatype, root, comm); });
}

#define BLOCKS(NAME, ROOT_PARAMETER, ROOT_ARGUMENT)                                                \
    int NAME(const void *sendbuf, int sendcount, MPI_Datatype sendtype, void *recvbuf,             \
             int recvcount, MPI_Datatype recvtype, ROOT_PARAMETER MPI_Comm comm) {                 \
        return intercept(recvtype, recvbuf, recvcount, [&] {                                       \
            return P##NAME(sendbuf, sendcount, sendtype, recvbuf, recvcount, recvtype,             \
                           ROOT_ARGUMENT comm);                                                    \
        });                                                                                        \
    }
#define ROOT(TYPE) TYPE root,
BLOCKS(MPI_Allgather, , )
BLOCKS(MPI_Alltoall, , )
BLOCKS(MPI_Gather, ROOT(int), ROOT())
BLOCKS(MPI_Scatter, ROOT(int), ROOT())

int MPI_Send(const void *buf, int count, MPI_Datatype datatype, int dest, int tag, MPI_Comm comm) {
    if (has_fault("slow-send", datatype, tag)) {
        usleep(sim::number("SIM_DELAY_US", 0));
    }
    return PMPI_Send(buf, count, datatype, dest, tag, comm);
}

int MPI_Isend(const void *buf, int count, MPI_Datatype datatype, int dest, int tag, MPI_Comm comm,
              MPI_Request *request) {
    if (has_fault("slow-send", datatype, tag)) {
        usleep(sim::number("SIM_DELAY_US", 0));
    }
    return PMPI_Isend(buf, count, datatype, dest, tag, comm, request);
}

int MPI_Irecv(void *buf, int count, MPI_Datatype datatype, int source, int tag, MPI_Comm comm,
              MPI_Request *request) {
    if (has_fault("lose", datatype, tag)) {
        static std::vector<char> elsewhere(count);
        buf = elsewhere.data();
    }
    tag += has_fault("deaf", datatype, tag) ? 99 : 0;
    if (first_receive == nullptr && datatype == MPI_FLOAT) {
        first_receive = buf;
        first_receive_count = count;
    }
    return intercept(MPI_BYTE, nullptr, 0,
                     [&] { return PMPI_Irecv(buf, count, datatype, source, tag, comm, request); });
}

int MPI_Waitall(int count, MPI_Request array_of_requests[], MPI_Status *array_of_statuses) {
    const int status = intercept(
        first_receive != nullptr ? MPI_FLOAT : MPI_BYTE, first_receive, first_receive_count,
        [&] { return PMPI_Waitall(count, array_of_requests, array_of_statuses); });
    first_receive = nullptr;
    return status;
}
}
