"""What quantizing costs SmolLM2, beside llm-compressor without calibration."""

import math
import os
import shutil
from pathlib import Path
from pydoc_data.topics import topics

import torch
from huggingface_hub import HfApi, snapshot_download
from support.client import ok
from transformers import AutoModelForCausalLM, AutoTokenizer

from .. import measure
from ..bench import Bench
from ..workloads import PAIRS

COMPRESSOR = Path(__file__).parents[1] / "peers/compressor.py"
GROUP = 64
WINDOWS, WINDOW = 16, 512


def _judge(
    bench: Bench, who: str, scheme: str, folder: str | Path, source: torch.nn.Module, tokens: torch.Tensor
) -> None:
    """The model is loaded as it is. Its unpacked weights then go into an fp32 one, which a CPU runs faster."""
    loaded = AutoModelForCausalLM.from_pretrained(folder)
    loaded(tokens[:1, :2])
    wide = AutoModelForCausalLM.from_config(source.config, dtype=torch.float32).eval()
    wide.load_state_dict({name: loaded.state_dict()[name] for name in source.state_dict()})
    pairs = [(old.float(), wide.get_parameter(name)) for name, old in source.named_parameters() if "_proj" in name]
    error = sum((new - old).square().sum() for old, new in pairs) / sum(old.square().sum() for old, _ in pairs)
    bench.record(who, f"quality_{scheme}_relative_l2", math.sqrt(error))
    losses = [wide(window[None], labels=window[None]).loss.item() for window in tokens]
    bench.record(who, f"quality_{scheme}_perplexity", math.exp(sum(losses) / len(losses)))


@torch.no_grad()
def run(bench: Bench) -> None:
    folder = snapshot_download(PAIRS["smollm2"][1], allow_patterns=["*.json", "*.txt", "model.safetensors"])
    source = AutoModelForCausalLM.from_pretrained(folder)
    text = "\n".join(topics[name] for name in sorted(topics))
    windows = AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt").input_ids[0].unfold(0, WINDOW, WINDOW)
    tokens = windows[:: len(windows) // WINDOWS][:WINDOWS]
    _judge(bench, "embedded", "source", folder, source, tokens)
    with bench.registry("embedded") as registry:
        registry.push("llm", Path(folder))
        hub = HfApi(endpoint=f"{registry.server.url}/hf", token=False)
        for scheme in ("fp8", "int8", "int4"):
            request = {
                "op": "quantize",
                "from": ["llm"],
                "scheme": scheme,
                "group_size": GROUP if scheme == "int4" else None,
            }
            ok(registry.server.post(f"/v1/models/{scheme}/derivations", json=request), 201)
            _judge(
                bench,
                "embedded",
                scheme,
                hub.snapshot_download(scheme, cache_dir=bench.scratch / "hub"),
                source,
                tokens,
            )
            theirs = bench.scratch / "compressed"
            python = os.environ["COMPRESSOR_PYTHON"]
            measure.command([python, COMPRESSOR, "oneshot", scheme, str(GROUP), folder, theirs], bench.scratch)
            _judge(bench, "compressor", scheme, theirs, source, tokens)
            shutil.rmtree(theirs)
