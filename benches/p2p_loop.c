// The yardstick for p2p_perf's MPI backend, with OSU's method: blocking round trips, or windows of
// 64 messages that are each answered. Rank 0 prints one way in microseconds, or GB/s.
//
//   p2p_loop latency|bandwidth BYTES MESSAGES

#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { WINDOW = 64 };

static void round_trip(int rank, char *out, char *in, int bytes) {
    for (int turn = 0; turn < 2; turn++) {
        if (turn == rank) {
            MPI_Send(out, bytes, MPI_BYTE, 1 - rank, 0, MPI_COMM_WORLD);
        } else {
            MPI_Recv(in, bytes, MPI_BYTE, 1 - rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        }
    }
}

static void window(int rank, char *out, char *in, int bytes) {
    MPI_Request requests[WINDOW];
    for (int i = 0; i < WINDOW; i++) {
        if (rank == 0) {
            MPI_Isend(out, bytes, MPI_BYTE, 1, 0, MPI_COMM_WORLD, &requests[i]);
        } else {
            MPI_Irecv(in, bytes, MPI_BYTE, 0, 0, MPI_COMM_WORLD, &requests[i]);
        }
    }
    MPI_Waitall(WINDOW, requests, MPI_STATUSES_IGNORE);
    if (rank == 0) {
        MPI_Recv(in, 0, MPI_BYTE, 1, 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    } else {
        MPI_Send(out, 0, MPI_BYTE, 0, 1, MPI_COMM_WORLD);
    }
}

int main(int argc, char **argv) {
    if (argc != 4) {
        return 2;
    }
    const int is_latency = strcmp(argv[1], "latency") == 0;
    const int bytes = (int)strtol(argv[2], NULL, 10);
    const long steps = strtol(argv[3], NULL, 10) / (is_latency ? 1 : WINDOW);
    int rank = 0;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    const size_t room = 2 * (size_t)bytes + (4 << 20);
    char *out = mmap(NULL, room, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    madvise(out, room, MADV_HUGEPAGE);
    for (size_t at = 0; at < room; at++) {
        out[at] = (char)at;
    }

    double start = 0;
    for (long step = -1 - steps / 10; step < steps; step++) {
        start = step == 0 ? MPI_Wtime() : start;
        (is_latency ? round_trip : window)(rank, out, out + room / 2, bytes);
    }
    const double seconds = (MPI_Wtime() - start) / (double)steps;
    if (rank == 0) {
        printf("%f\n", is_latency ? seconds / 2 * 1e6 : (double)bytes * WINDOW / seconds / 1e9);
    }
    return MPI_Finalize();
}
