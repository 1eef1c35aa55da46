"""The scripts that people write: `cast IN OUT` and `diff A B`. Prints the seconds of work, without the imports."""

import json
import sys
import time

import torch
from safetensors.torch import save_file


def load(path: str) -> dict[str, torch.Tensor]:
    state = torch.load(path, map_location="cpu", weights_only=True)["model_state_dict"]
    return {name.removeprefix("module."): tensor for name, tensor in state.items()}


def cast(source: str, target: str) -> None:
    save_file({name: tensor.half() for name, tensor in load(source).items()}, target)


def diff(old: str, new: str) -> dict[str, float]:
    """The L2 distance of each tensor that differs."""
    a, b = load(old), load(new)
    return {name: torch.dist(a[name].double(), b[name].double()).item() for name in a if not a[name].equal(b[name])}


if __name__ == "__main__":
    start = time.perf_counter()
    result = {"cast": cast, "diff": diff}[sys.argv[1]](*sys.argv[2:])
    print(json.dumps({"seconds": time.perf_counter() - start, "result": result}))
