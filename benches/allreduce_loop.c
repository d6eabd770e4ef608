// The least that an all-reduce benchmark can do: the yardstick for busbw's own overhead.
// Prints the mean time over the ranks, in microseconds. Usage: allreduce_loop BYTES ITERATIONS

#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

// In huge pages, as busbw's buffers are.
static float *buffer(int count) {
    const size_t bytes = count * sizeof(float);
    float *data = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    madvise(data, bytes, MADV_HUGEPAGE);
    for (int i = 0; i < count; i++) {
        data[i] = (float)i;
    }
    return data;
}

int main(int argc, char **argv) {
    if (argc != 3) {
        return 2;
    }
    const int count = (int)(strtol(argv[1], NULL, 10) / sizeof(float));
    const int iterations = (int)strtol(argv[2], NULL, 10);
    int rank = 0;
    int ranks = 0;
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    float *send = buffer(count);
    float *receive = buffer(count);

    for (int i = 0; i < 2; i++) {
        MPI_Allreduce(send, receive, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    }
    MPI_Barrier(MPI_COMM_WORLD);
    const double start = MPI_Wtime();
    for (int i = 0; i < iterations; i++) {
        MPI_Allreduce(send, receive, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    }
    const double seconds = MPI_Wtime() - start;

    double total = 0;
    MPI_Reduce(&seconds, &total, 1, MPI_DOUBLE, MPI_SUM, 0, MPI_COMM_WORLD);
    if (rank == 0) {
        printf("%.4f\n", total / ranks / iterations * 1e6);
    }
    MPI_Finalize();
    return 0;
}
