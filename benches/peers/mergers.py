"""The frameworks' own converters: `dcp FOLDER OUT` and `zero FOLDER OUT`. Each writes `OUT/pytorch_model.bin`, and
prints the seconds of its work, without the imports."""

import runpy
import sys
import time
from collections.abc import Callable
from pathlib import Path


def dcp(folder: Path, out: Path) -> Callable[[], None]:
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    return lambda: dcp_to_torch_save(folder, out / "pytorch_model.bin")


def zero(folder: Path, out: Path) -> Callable[[], None]:
    convert = runpy.run_path(str(folder / "zero_to_fp32.py"))["convert_zero_checkpoint_to_fp32_state_dict"]
    return lambda: convert(str(folder), str(out))


if __name__ == "__main__":
    merge = {"dcp": dcp, "zero": zero}[sys.argv[1]](*map(Path, sys.argv[2:]))
    start = time.perf_counter()
    merge()
    print(f"\n{time.perf_counter() - start}")
