"""Train a tiny classifier, and save two checkpoints of it as a DDP job would: the README's example files."""

from pathlib import Path

import torch

torch.manual_seed(0)
points = torch.randn(512, 2)
labels = (points.norm(dim=1) > 1.1).long()
net = torch.nn.Sequential(torch.nn.Linear(2, 16), torch.nn.ReLU(), torch.nn.Linear(16, 2))
optimizer = torch.optim.Adam(net.parameters(), lr=0.02)
for step in range(1, 101):
    loss = torch.nn.functional.cross_entropy(net(points), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if name := {50: "tiny.pt", 100: "tiny-tuned.pt"}.get(step):
        weights = {f"module.{key}": value for key, value in net.state_dict().items()}
        state = {"global_step": step, "loss": loss.item(), "state_dict": weights, "optimizer": optimizer.state_dict()}
        torch.save(state, Path(__file__).with_name(name))
