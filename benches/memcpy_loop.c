// The yardstick for host_to_host_memcpy: libc's memcpy, in huge pages like ours. It prints GB/s.
//
//   memcpy_loop BYTES COPIES

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

// NOLINTBEGIN(clang-analyzer-security.insecureAPI.DeprecatedOrUnsafeBufferHandling)
static char *buffer(size_t bytes, int fill) {
    char *data = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    madvise(data, bytes, MADV_HUGEPAGE);
    return memset(data, fill, bytes);
}

static double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

int main(int argc, char **argv) {
    if (argc != 3) {
        return 2;
    }
    const size_t bytes = strtoull(argv[1], NULL, 10);
    const long copies = strtol(argv[2], NULL, 10);
    const char *from = buffer(bytes, 1);
    char *volatile to = buffer(bytes, 2);
    memcpy(to, from, bytes);
    const double start = seconds();
    for (long copy = 0; copy < copies; copy++) {
        memcpy(to, from, bytes);
    }
    printf("%f\n", (double)bytes * (double)copies / (seconds() - start) / 1e9);
    return 0;
}
// NOLINTEND(clang-analyzer-security.insecureAPI.DeprecatedOrUnsafeBufferHandling)
