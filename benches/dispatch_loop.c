// The yardstick for the alltoall path in host memory: route, pack, and exchange counts and rows, in
// huge pages like ours. It prints the slowest rank's mean microseconds. With UNPACKS of 1, it also
// unpacks as we do: untimed, but that decides what the next iteration finds in the cache.
//
//   dispatch_loop TOKENS ROW_BYTES ITERATIONS UNPACKS

#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { EXPERTS = 256, TOPK = 6, WARM_UPS = 5, MAX_RANKS = 64 };

// NOLINTBEGIN(clang-analyzer-security.insecureAPI.DeprecatedOrUnsafeBufferHandling)
static char *buffer(size_t bytes) {
    char *data = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    madvise(data, bytes, MADV_HUGEPAGE);
    return memset(data, 1, bytes);
}

int main(int argc, char **argv) {
    if (argc != 5) {
        return 2;
    }
    const long tokens = strtol(argv[1], NULL, 10);
    const long row = strtol(argv[2], NULL, 10);
    const long iterations = strtol(argv[3], NULL, 10);
    const long unpacks = strtol(argv[4], NULL, 10);
    int rank = 0;
    int ranks = 0;
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    const long region = tokens * row;
    char *rows = buffer(region);
    char *outbox = buffer(ranks * region);
    char *inbox = buffer(ranks * region);
    char *output = buffer(ranks * region);
    srandom(rank + 1);
    for (long choice = 0; choice < tokens * TOPK; choice++) {
        rows[choice / TOPK * row + choice % TOPK] = (char)(random() % EXPERTS);
    }

    double seconds = 0;
    for (long iteration = -WARM_UPS; iteration < iterations; iteration++) {
        int sent[MAX_RANKS] = {0};
        int received[MAX_RANKS];
        int starts[MAX_RANKS];
        MPI_Barrier(MPI_COMM_WORLD);
        const double start = MPI_Wtime();
        for (const char *token = rows; token < rows + region; token += row) {
            unsigned long peers = 0;
            for (int choice = 0; choice < TOPK; choice++) {
                peers |= 1UL << (unsigned char)token[choice] * ranks / EXPERTS;
            }
            for (int peer = 0; peer < ranks; peer++) {
                starts[peer] = (int)(peer * region);
                if (peers >> peer & 1) {
                    memcpy(outbox + starts[peer] + sent[peer], token, row);
                    sent[peer] += (int)row;
                }
            }
        }
        MPI_Alltoall(sent, 1, MPI_INT, received, 1, MPI_INT, MPI_COMM_WORLD);
        MPI_Alltoallv(outbox, sent, starts, MPI_BYTE, inbox, received, starts, MPI_BYTE,
                      MPI_COMM_WORLD);
        seconds += iteration < 0 ? 0 : MPI_Wtime() - start;
        long used = 0;
        for (int peer = 0; unpacks != 0 && peer < ranks; peer++) {
            for (long at = 0; at < received[peer]; at += row, used += row) {
                memcpy(output + used, inbox + peer * region + at, row);
            }
        }
    }
    MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    if (rank == 0) {
        printf("%f\n", 1e6 * seconds / (double)iterations);
    }
    return MPI_Finalize();
}
// NOLINTEND(clang-analyzer-security.insecureAPI.DeprecatedOrUnsafeBufferHandling)
