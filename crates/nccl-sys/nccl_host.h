// What the bindings are made from.
#define NCCL_OS_LINUX
#include <nccl.h>
#include <nccl_device/host.h>
