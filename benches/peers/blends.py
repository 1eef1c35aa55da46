"""The scripts that people write: `merge BASE ADAPTER OUT` and `average A B OUT`. Prints the seconds of their work,
without the imports."""

import sys
import time
from pathlib import Path

from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import LlamaForCausalLM


def merge(base: Path, adapter: Path, out: Path) -> None:
    model = LlamaForCausalLM.from_pretrained(base, dtype="auto")
    PeftModel.from_pretrained(model, adapter).merge_and_unload().save_pretrained(out)


def average(first: Path, second: Path, out: Path) -> None:
    out.mkdir()
    for shard in sorted(first.glob("*.safetensors")):
        a, b = load_file(shard), load_file(second / shard.name)
        mean = {name: ((a[name].float() + b[name].float()) / 2).to(a[name].dtype) for name in a}
        save_file(mean, out / shard.name)


if __name__ == "__main__":
    start = time.perf_counter()
    {"merge": merge, "average": average}[sys.argv[1]](*map(Path, sys.argv[2:]))
    print(f"\n{time.perf_counter() - start}")
