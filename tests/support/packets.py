"""The packets of push and pull, written and read from their description; and policies that change little."""

import struct
from types import SimpleNamespace

import torch
from blake3 import blake3

from .checkpoints import randn

TYPE = {"Content-Type": "application/vnd.statehouse.packets.v1"}


def digest(data):
    return blake3(data).digest()


def name(text):
    return struct.pack("<BI", 3, len(text.encode())) + text.encode()


def chunk(hash_, size, encoded=None, base=None):
    if encoded is None:
        return struct.pack("<B32sI", 0, hash_, size)
    head = struct.pack("<B32sI", 2 if base else 1, hash_, size) + (base or b"")
    return head + struct.pack("<I", len(encoded)) + encoded


def raw(data):
    return chunk(digest(data), len(data), b"\0" + data)


def push(*chunks, file="a.safetensors"):
    """A publish's whole body."""
    tally = digest(digest(file.encode()) + b"".join(packet[1:33] for packet in chunks))
    return name(file) + b"".join(chunks) + b"\4" + tally


def read(body):
    """The chunks of a pull's answer."""
    chunks, body, end_packet = [], body[:-33], body[-33:]
    while body:
        tag, hash_, size = struct.unpack_from("<B32sI", body)
        base, body = (body[37:69], body[69:]) if tag == 2 else (None, body[37:])
        end = 4 + int.from_bytes(body[:4], "little") if tag else 0
        chunks.append(SimpleNamespace(hash=hash_, size=size, base=base, encoded=body[4:end] if tag else None))
        body = body[end:]
    assert end_packet == b"\4" + digest(b"".join(it.hash for it in chunks))
    return chunks


def policies(count, seed, rows=1200):
    """Weights in bf16 after each of some steps, in which about 0.3% of the values move to their neighbour."""
    weights = {
        "embed.weight": randn(rows, 512, seed=seed, dtype=torch.bfloat16),
        "head.weight": randn(rows // 4, 512, seed=seed + 1, dtype=torch.bfloat16),
        "norm.weight": randn(512, seed=seed + 2, dtype=torch.bfloat16),
    }
    generator = torch.Generator().manual_seed(seed)
    steps = []
    for _ in range(count):
        steps.append({key: tensor.clone() for key, tensor in weights.items()})
        for tensor in weights.values():
            tensor.view(torch.int16).add_(torch.rand(tensor.shape, generator=generator) < 0.003)
    return steps
