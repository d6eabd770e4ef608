"""PyTorch's pinned copies of 512 MiB, in GB/s, on lines like those of memcpy_perf."""

import statistics

import torch

BYTES = 512 << 20
COPIES = 16


def rate(source: torch.Tensor, target: torch.Tensor) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    target.copy_(source, non_blocking=True)
    start.record()
    for _ in range(COPIES):
        target.copy_(source, non_blocking=True)
    end.record()
    end.synchronize()
    return float(BYTES * COPIES / start.elapsed_time(end) / 1e6)


host = torch.ones(BYTES, dtype=torch.uint8).pin_memory()
device = host.cuda()
for name, ends in [("torch_to_device", (host, device)), ("torch_to_host", (device, host))]:
    print("SUM", name, statistics.median(rate(*ends) for _ in range(3)))
