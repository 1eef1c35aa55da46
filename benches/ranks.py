"""Run under torchrun: saves a model of 2.1 GB with Llama's shapes into three folders, as DCP sharded by row, as DCP
sharded by column, and as DeepSpeed's ZeRO stage 3."""

import sys

import deepspeed
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

WIDTH = 2048
HIDDEN = 5632
LAYER = {
    **{name: (WIDTH, WIDTH) for name in ("q", "k", "v", "o")},
    "gate": (HIDDEN, WIDTH),
    "up": (HIDDEN, WIDTH),
    "down": (WIDTH, HIDDEN),
    "norm": (WIDTH,),
}
SHAPES = {"embedding": (32000, WIDTH)} | {f"{name}{layer}": LAYER[name] for layer in range(9) for name in LAYER}


def save_dcp(folder: str, axis: int) -> None:
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))

    def sharded(shape: tuple[int, ...]) -> DTensor:
        cut = axis % len(shape)
        local = [size // dist.get_world_size() if index == cut else size for index, size in enumerate(shape)]
        return DTensor.from_local(torch.empty(local).normal_(std=0.02), mesh, [Shard(cut)])

    dcp.save({name: sharded(shape) for name, shape in SHAPES.items()}, checkpoint_id=folder)


def save_zero(folder: str) -> None:
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    model = torch.nn.Module()
    for name, shape in SHAPES.items():
        model.register_parameter(name, torch.nn.Parameter(torch.zeros(shape, dtype=torch.bfloat16)))
    settings = {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": 3, "reduce_bucket_size": 1000},
    }
    engine = deepspeed.initialize(model=model, optimizer=torch.optim.Adam(model.parameters()), config=settings)[0]
    for masters in engine.optimizer.fp32_partitioned_groups_flat:
        masters.data.normal_(std=0.02)
    engine.save_checkpoint(folder)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    save_dcp(sys.argv[1], axis=0)
    save_dcp(sys.argv[2], axis=-1)
    save_zero(sys.argv[3])
    dist.destroy_process_group()
