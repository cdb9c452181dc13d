"""torch._grouped_mm with its gradients: peer_grouped_mm.py DTYPE K N SIZE... Prints the seconds of one call."""

import statistics
import sys
import time

import torch

dtype, (k, n, *sizes) = getattr(torch, sys.argv[1]), map(int, sys.argv[2:])
lhs, rhs = (torch.randn(shape, dtype=dtype, requires_grad=True) for shape in [(sum(sizes), k), (len(sizes), k, n)])
dout, ends = torch.randn(sum(sizes), n, dtype=dtype), torch.tensor(sizes).cumsum(0).int()
times: list[float] = []
while sum(times) < 1:
    start = time.perf_counter()
    torch.autograd.grad(torch._grouped_mm(lhs, rhs, ends), (lhs, rhs), dout)
    times.append(time.perf_counter() - start)
print(statistics.median(times[1:] or times))
