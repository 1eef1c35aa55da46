"""Each kernel on both back ends, beside the same operation in plain PyTorch. A GPU is used if there is one."""

import json
import os
import subprocess
import sys
from pathlib import Path

from ..bench import Bench

PLAIN = Path(__file__).parents[1] / "peers/operations.py"


def run(bench: Bench) -> None:
    for _ in range(bench.repeat):
        checked = json.loads(subprocess.check_output([os.environ["STATEHOUSE_TORCH_BIN"], "check-device", "--json"]))
        for row in checked["kernels"]:
            bench.record("native", f"kernel_{row['kernel']}_gb_per_s", row["native_gb_per_s"])
            bench.record("tch", f"kernel_{row['kernel']}_gb_per_s", row["torch_gb_per_s"])
        for kernel, rate in json.loads(subprocess.check_output([sys.executable, PLAIN, checked["device"]])).items():
            bench.record("pytorch", f"kernel_{kernel}_gb_per_s", rate)
