"""The files that the benchmark publishes, each built on first use."""

import gzip
import json
import os
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download

from .measure import MIB

PAIRS = {
    "smollm2": ("HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"),
    "distilbert": ("distilbert/distilbert-base-uncased", "distilbert/distilbert-base-uncased-finetuned-sst-2-english"),
}
# DeepSpeed looks for its build tools on the path.
RANKS_ENVIRONMENT = {
    "DS_ACCELERATOR": "cpu",
    "GLOO_SOCKET_IFNAME": "lo",
    "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
}
SMALL_TENSOR, SMALL_TENSOR_BYTES = "norm.weight", 64 << 10


def _wrapped(state: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {"module." + name: tensor for name, tensor in state.items()}


def _noise(size: int) -> torch.Tensor:
    return torch.empty(size // 4).normal_(std=0.02)


def _safetensors(header: bytes, values: bytes) -> bytes:
    return len(header).to_bytes(8, "little") + header + values


@dataclass
class Workloads:
    folder: Path

    def _files(self, names: list[str], build: Callable[[list[Path]], None]) -> list[Path]:
        """Builds in a side folder, so that an interrupted build is never taken for a finished one."""
        files = [self.folder / name for name in names]
        if not all(file.exists() for file in files):
            print(f"building {', '.join(names)}", flush=True)
            staged = [self.folder / "partial" / name for name in names]
            staged[0].parent.mkdir(parents=True, exist_ok=True)
            torch.manual_seed(0)
            build(staged)
            for source, file in zip(staged, files, strict=True):
                source.rename(file)
        return files

    def pair(self, name: str) -> list[Path]:
        """A public base model and its fine-tuned child."""

        def build(files: list[Path]) -> None:
            for repository, file in zip(PAIRS[name], files, strict=True):
                shutil.copyfile(hf_hub_download(repository, "model.safetensors"), file)

        return self._files([f"{name}_base.safetensors", f"{name}_tuned.safetensors"], build)

    def gpt2(self) -> list[Path]:
        """GPT-2 as a DDP job saves it, and the same with noise added to its last block."""

        def build(files: list[Path]) -> None:
            from transformers import GPT2LMHeadModel

            state = _wrapped(GPT2LMHeadModel.from_pretrained("openai-community/gpt2").state_dict())
            torch.save({"epoch": 1, "model_state_dict": state, "val_loss": 3.4}, files[0])
            for name, tensor in state.items():
                if ".h.11." in name:
                    tensor.add_(torch.randn_like(tensor), alpha=1e-3)
            torch.save({"epoch": 2, "model_state_dict": state, "val_loss": 3.3}, files[1])

        return self._files(["gpt2_ddp.pt", "gpt2_ddp_lastblock.pt"], build)

    def gzipped(self) -> list[Path]:
        """The GPT-2 pair, compressed."""

        def build(files: list[Path]) -> None:
            for source, file in zip(self.gpt2(), files, strict=True):
                file.write_bytes(gzip.compress(source.read_bytes(), 1))

        return self._files(["gpt2_ddp.pt.gz", "gpt2_ddp_lastblock.pt.gz"], build)

    def training_run(self) -> list[Path]:
        """Eight checkpoints with AdamW state, 25 steps apart, of a small GPT-2 that learns the bytes of Python code."""

        def build(files: list[Path]) -> None:
            from transformers import GPT2Config, GPT2LMHeadModel

            code = b"".join(map(Path.read_bytes, sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))))
            windows = torch.frombuffer(bytearray(code), dtype=torch.uint8).unfold(0, 64, 1)
            config = GPT2Config(vocab_size=256, n_positions=64, n_embd=256, n_layer=4, n_head=4)
            config.bos_token_id = config.eos_token_id = 0
            model = GPT2LMHeadModel(config)
            adamw = torch.optim.AdamW(model.parameters(), lr=1e-4)
            for number, file in enumerate(files, 1):
                for _ in range(25):
                    tokens = windows[torch.randint(len(windows), (4,))].long()
                    adamw.zero_grad()
                    loss = model(tokens, labels=tokens).loss
                    loss.backward()
                    adamw.step()
                state = {"state_dict": _wrapped(model.state_dict()), "optimizer": adamw.state_dict()}
                torch.save({"global_step": 25 * number, "loss": loss.item()} | state, file)

        return self._files([f"run_{index}.pt" for index in range(8)], build)

    def policies(self) -> list[Path]:
        """SmolLM2 in bf16 after each of twelve AdamW steps at 1e-6, as reinforcement learning publishes it."""

        def build(files: list[Path]) -> None:
            from safetensors.torch import save_file
            from transformers import AutoModelForCausalLM, AutoTokenizer

            repository = PAIRS["smollm2"][1]
            model = AutoModelForCausalLM.from_pretrained(repository, dtype=torch.float32)
            code = Path(sysconfig.get_path("stdlib"), "argparse.py").read_text()[:20_000]
            tokens = AutoTokenizer.from_pretrained(repository)(code, return_tensors="pt").input_ids
            # The public weights are bf16 values, which master weights in mid-run are not.
            for weight in model.parameters():
                spacing = torch.exp2(torch.frexp(weight.data).exponent - 8.0)
                weight.data += spacing * (torch.rand_like(weight) - 0.5)
            adamw = torch.optim.AdamW(model.parameters(), lr=1e-6, weight_decay=0)
            warm_up = [None] * 4
            for file, batch in zip([*warm_up, *files], tokens.split(96, dim=1), strict=False):
                adamw.zero_grad()
                model(batch, labels=batch).loss.backward()
                adamw.step()
                if file:
                    save_file({name: weight.data.bfloat16() for name, weight in model.named_parameters()}, file)

        return self._files([f"policy_{step}.safetensors" for step in range(12)], build)

    def sized(self, mib: int) -> Path:
        """Gaussian fp32 weights: half of the bytes in one tensor, the rest in 32, and a small one among those."""

        def build(files: list[Path]) -> None:
            layers = [(f"layers.{index}.weight", mib * MIB // 64) for index in range(32)]
            sizes = [("embedding.weight", mib * MIB // 2), *layers[:28], (SMALL_TENSOR, SMALL_TENSOR_BYTES)]
            state = {name: _noise(size) for name, size in sizes + layers[28:]}
            torch.save({"model_state_dict": _wrapped(state)}, files[0])

        return self._files([f"sized_{mib}.pt"], build)[0]

    def llama(self) -> list[Path]:
        """A 5 GiB Llama of Gaussian bf16 weights, the same a little later in training, and an adapter of rank 16 for
        all its linear layers."""

        def build(folders: list[Path]) -> None:
            from peft import LoraConfig, get_peft_model
            from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

            config = LlamaConfig(vocab_size=128_256, hidden_size=3072, intermediate_size=8192, tie_word_embeddings=True)
            config.update(
                {"num_hidden_layers": 23, "num_attention_heads": 24, "num_key_value_heads": 8, "head_dim": 128}
            )
            with torch.device("meta"):
                model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
            model.to_empty(device="cpu").tie_weights()
            for weight in model.parameters():
                weight.data.zero_()
            for folder, spread in zip(folders, (1, 0.02), strict=False):
                for weight in model.parameters():
                    weight.data += _noise(4 * weight.numel()).view_as(weight).mul_(spread)
                model.save_pretrained(folder, max_shard_size="2GB")
                AutoTokenizer.from_pretrained(PAIRS["smollm2"][1]).save_pretrained(folder)
            adapter = LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
            get_peft_model(model, adapter).save_pretrained(str(folders[2]))

        return self._files(["llama_first", "llama_second", "llama_adapter"], build)

    def ranks(self) -> dict[str, Path]:
        """One model's folders as eight ranks save them, by layout."""

        def build(folders: list[Path]) -> None:
            torchrun = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1", "--nproc-per-node=8"]
            script = ["--module", "benches.ranks", *map(str, folders)]
            subprocess.run([*torchrun, *script], env=os.environ | RANKS_ENVIRONMENT, check=True)

        layouts = ["rows", "columns", "zero"]
        return dict(zip(layouts, self._files([f"ranks_{layout}" for layout in layouts], build), strict=True))

    def many_tensors(self, count: int) -> Path:
        """Tensors of 1 KiB, each with a storage of its own."""

        def build(files: list[Path]) -> None:
            state = {f"experts.{index}.weight": _noise(1024) for index in range(count)}
            torch.save({"model_state_dict": _wrapped(state)}, files[0])

        return self._files([f"tensors_{count}.pt"], build)[0]

    def small_tensors(self, count: int) -> Path:
        """A safetensors file in which each tensor is its own index."""

        def build(files: list[Path]) -> None:
            tensors = {
                f"experts.{index}.weight": {"dtype": "I32", "shape": [1], "data_offsets": [4 * index, 4 * index + 4]}
                for index in range(count)
            }
            values = torch.arange(count, dtype=torch.int32).numpy().tobytes()
            files[0].write_bytes(_safetensors(json.dumps(tensors).encode(), values))

        return self._files([f"small_{count}.safetensors"], build)[0]

    def padded(self) -> Path:
        """The DistilBERT base, with spaces after its header up to 6 MiB."""

        def build(files: list[Path]) -> None:
            file = self.pair("distilbert")[0].read_bytes()
            end = 8 + int.from_bytes(file[:8], "little")
            files[0].write_bytes(_safetensors(file[8:end].ljust(6 * MIB), file[end:]))

        return self._files(["distilbert_padded.safetensors"], build)[0]

    def unrelated_pairs(self) -> tuple[list[Path], list[Path]]:
        """Eight checkpoints of 160 MiB that share nothing, and a slightly changed child of each."""

        def build(files: list[Path]) -> None:
            for base, child in zip(files[:8], files[8:], strict=True):
                state = {f"layers.{index}.weight": _noise(16 * MIB) for index in range(10)}
                torch.save(state, base)
                torch.save({name: tensor + 0.01 * _noise(16 * MIB) for name, tensor in state.items()}, child)

        files = self._files([f"team_{index}_{kind}.pt" for kind in ("base", "child") for index in range(8)], build)
        return files[:8], files[8:]
