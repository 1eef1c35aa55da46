"""`/hf`, through the real huggingface_hub and as plain requests."""

import hashlib
import json
from pathlib import Path

import safetensors.torch
from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

from .checkpoints import randn
from .client import ok
from .models import files_in


def hub(server, token=False):
    return HfApi(endpoint=f"{server.url}/hf", token=token)


def snapshot(server, model, cache, **options):
    return files_in(Path(hub(server).snapshot_download(model, cache_dir=cache, **options)))


def resolve(server, model, file, revision="main", method="GET", **options):
    return server.request(method, f"/hf/{model}/resolve/{revision}/{file}", **options)


def weights(server, model, file="model.safetensors", revision="main"):
    return safetensors.torch.load(ok(resolve(server, model, file, revision)).content)


def served_files(server, model, revision):
    """The SHA-256 of each file that a revision lists."""
    siblings = server.json(f"/hf/api/models/{model}/revision/{revision}")["siblings"]
    paths = [sibling["rfilename"] for sibling in siblings]
    return {path: hashlib.sha256(ok(resolve(server, model, path, revision)).content).hexdigest() for path in paths}


def commit(server, model, files, token=False, **options):
    """Commit `{path: bytes}`, in which None deletes."""
    operations = [
        CommitOperationDelete(path) if data is None else CommitOperationAdd(path, data) for path, data in files.items()
    ]
    return hub(server, token).create_commit(model, operations, **{"commit_message": "A change"} | options)


def component(seed):
    return {"conv.weight": randn(4, 3, seed=seed), "conv.bias": randn(4, seed=seed + 100)}


def pipeline(unet=1, vae=2, encoder=3):
    """The files of a diffusers pipeline, whose components have the same names for their weights."""
    index = dict.fromkeys(("unet", "vae", "text_encoder", "scheduler"), ("library", "Class"))
    return {
        "model_index.json": json.dumps(index).encode(),
        "scheduler/scheduler_config.json": b"{}",
        "text_encoder/config.json": b'{"dtype": "float32"}',
        "text_encoder/model.safetensors": safetensors.torch.save(component(encoder)),
        "unet/config.json": b"{}",
        "unet/diffusion_pytorch_model.safetensors": safetensors.torch.save(component(unet)),
        "vae/config.json": b"{}",
        "vae/diffusion_pytorch_model.safetensors": safetensors.torch.save(component(vae)),
    }
