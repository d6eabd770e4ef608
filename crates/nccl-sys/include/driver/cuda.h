// All that NCCL's device headers use of it on the host.
typedef int CUmemLocationType;
