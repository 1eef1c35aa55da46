"""Each kernel's operation in plain PyTorch, from host memory and back: `operations.py DEVICE`. Prints GB/s of input, as
JSON. It needs only torch, and on a GPU its host memory is pinned."""

import json
import statistics
import sys
import time
from collections.abc import Callable

import torch

SHAPE = (8192, 4096)
RANK = 16
GROUP = 128
Outputs = list[torch.Tensor]


def cast(weight: torch.Tensor) -> Outputs:
    return [weight.half()]


def fp8(weight: torch.Tensor) -> Outputs:
    scales = weight.abs().amax(1, keepdim=True) / 448
    return [(weight.float() / scales).clamp(-448, 448).to(torch.float8_e4m3fn), scales]


def int8(weight: torch.Tensor) -> Outputs:
    scales = weight.abs().amax(1, keepdim=True) / 127
    return [(weight.float() / scales).round().clamp(-128, 127).to(torch.int8), scales]


def int4(weight: torch.Tensor) -> Outputs:
    groups = weight.float().view(-1, GROUP)
    largest = groups.abs().amax(1, keepdim=True)
    candidates = [(largest / steps).bfloat16() for steps in (7, 7.5, 8, 8.5)]
    errors = [((groups / it).round().clamp(-8, 7) * it - groups).square().sum(1, keepdim=True) for it in candidates]
    scales = torch.cat(candidates, 1).gather(1, torch.cat(errors, 1).argmin(1, keepdim=True))
    codes = ((groups / scales).round().clamp(-8, 7) + 8).to(torch.uint8)
    return [codes[:, ::2] | codes[:, 1::2] << 4, scales]


def merge(weight: torch.Tensor, b: torch.Tensor, a: torch.Tensor) -> Outputs:
    return [(weight.float() + b @ a).bfloat16()]


def average(first: torch.Tensor, second: torch.Tensor) -> Outputs:
    return [(first.float() * 0.5 + second.float() * 0.5).bfloat16()]


def rate(device: torch.device, kernel: Callable[..., Outputs], *inputs: torch.Tensor) -> float:
    is_gpu = device.type == "cuda"
    on_host = [tensor.pin_memory() if is_gpu else tensor for tensor in inputs]
    seconds = []
    for _ in range(6):
        start = time.perf_counter()
        outputs = kernel(*(tensor.to(device, non_blocking=True) for tensor in on_host))
        outputs = [tensor.to("cpu", non_blocking=True) for tensor in outputs]
        if is_gpu:
            torch.cuda.synchronize(device)
        seconds.append(time.perf_counter() - start)
    return sum(tensor.nbytes for tensor in inputs if tensor.shape == SHAPE) / 1e9 / statistics.median(seconds[1:])


if __name__ == "__main__":
    device = torch.device(sys.argv[1])
    singles = torch.randn(SHAPE) * 0.02
    weight = singles.bfloat16()
    rates = {
        "cast": rate(device, cast, singles),
        **{kernel.__name__: rate(device, kernel, weight) for kernel in (fp8, int8, int4)},
        "merge": rate(device, merge, weight, torch.randn(SHAPE[0], RANK), torch.randn(RANK, SHAPE[1])),
        "average": rate(device, average, weight, weight.flip(0)),
    }
    print(json.dumps(rates))
