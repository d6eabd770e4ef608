// What the bindings are made from.
#include <nccl.h>
#include <nccl_device/host.h>
