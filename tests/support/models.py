"""Tiny transformers models, their folders, and versions derived from them."""

import copy
import json
import tempfile
from pathlib import Path

import torch
from huggingface_hub import HfApi

from .checkpoints import randn
from .client import ok

SIZES = {
    "vocab_size": 40,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 16,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
PARTICULAR = {
    "bert": {},
    "distilbert": {"hidden_dim": 64},
    "gpt2": {},
    "gpt_neox": {},
    "opt": {"ffn_dim": 64, "word_embed_proj_dim": 16},
    "roberta": {},
    "t5": {"d_ff": 64, "d_kv": 16},
}
TOKENS = torch.tensor([[1, 5, 6, 7, 3]])


def tiny(architecture="llama", auto_class="AutoModelForCausalLM", seed=0, **settings):
    # Importing it takes seconds, which only these tests should pay.
    import transformers

    sizes = SIZES | PARTICULAR.get(architecture, {"num_key_value_heads": 1, "head_dim": 16})
    config = transformers.AutoConfig.for_model(architecture, **sizes | settings)
    torch.manual_seed(seed)
    return getattr(transformers, auto_class).from_config(config).eval()


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def files_of(network, **options):
    with tempfile.TemporaryDirectory() as folder:
        network.save_pretrained(folder, **options)
        return files_in(folder)


def trained(base, **options):
    """The files of an adapter in which everything that can be trained has moved."""
    import peft

    adapted = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(**{"r": 4, "lora_alpha": 6} | options))
    with torch.no_grad():
        for seed, parameter in enumerate(adapted.parameters()):
            parameter += randn(*parameter.shape, seed=seed) * 0.1 * parameter.requires_grad
    return files_of(adapted)


def write_files(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def with_fields(files, name, **fields):
    """The same files, with some fields of a JSON one changed."""
    return files | {name: json.dumps(json.loads(files[name]) | fields).encode()}


def ask(server, model, body, **query):
    return server.post(f"/v1/models/{model}/derivations", json=body, **query)


def derive(server, model, body, **query):
    return ok(ask(server, model, body, **query), 201).json()


def report_of(server, version):
    return server.json(f"/v1/jobs/{version['derived']['job']}")["report"]


def fetched(server, model, cache):
    """The folder that `/hf` gives for a model's latest version."""
    return Path(HfApi(endpoint=f"{server.url}/hf", token=False).snapshot_download(model, cache_dir=cache))


def load(folder, auto_class="AutoModelForCausalLM", may_lack=(), **options):
    """Load a folder in transformers, which must find a place for every tensor, and a tensor for every place."""
    import transformers

    network, info = getattr(transformers, auto_class).from_pretrained(folder, output_loading_info=True, **options)
    complaints = [key for keys in info.values() for key in keys if not any(word in key for word in may_lack)]
    assert complaints == [], info
    return network.eval()
