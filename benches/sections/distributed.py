"""Checkpoints of eight ranks: `convert` beside the frameworks' converters, and downloads beside the whole model."""

import os
import shutil
import sys
from pathlib import Path

import safetensors.torch
import torch

from .. import measure, verify
from ..bench import Bench
from ..workloads import RANKS_ENVIRONMENT

MERGERS = Path(__file__).parents[1] / "peers/mergers.py"


def _run(bench: Bench, who: str, layout: str, folder: Path, *command: str | Path) -> str:
    """Records a command's time and its peak memory, and gives its output."""
    measure.warm(*filter(Path.is_file, folder.rglob("*")))
    done = measure.command(command, bench.scratch, RANKS_ENVIRONMENT)
    bench.record(who, f"{layout}_convert_s", done.seconds)
    bench.record(who, f"{layout}_convert_peak_mib", done.peak_mib)
    return done.output


def _convert(bench: Bench, layout: str, folder: Path, whole: Path) -> None:
    merged = bench.scratch / "merged"
    merger = "zero" if layout == "zero" else "dcp"
    for _ in range(min(bench.repeat, 3)):
        shutil.rmtree(merged, ignore_errors=True)
        merged.mkdir()
        output = _run(bench, "pytorch", layout, folder, sys.executable, MERGERS, merger, folder, merged)
        bench.record("pytorch", f"{layout}_convert_work_s", float(output.split()[-1]))
        whole.unlink(missing_ok=True)
        _run(bench, "embedded", layout, folder, os.environ["STATEHOUSE_BIN"], "convert", folder, whole)
    expected = torch.load(merged / "pytorch_model.bin", weights_only=True, mmap=True)
    verify.same_tensors(safetensors.torch.load_file(whole), expected, str(whole))
    shutil.rmtree(merged)


def _download(bench: Bench, backend: str, layout: str, folder: Path, whole: Path) -> None:
    with bench.registry(backend) as pieces, bench.registry(backend) as one_file:
        files = filter(Path.is_file, sorted(folder.rglob("*")))
        parts = [f"file=@{file};filename={file.relative_to(folder)}" for file in files]
        measure.curl(*(word for part in parts for word in ("--form", part)), pieces.publish_url(layout))
        one_file.publish(layout, whole)
        pieces.restart()
        one_file.restart()
        for _ in range(bench.repeat):
            bench.record(backend, f"{layout}_download_s", measure.download(pieces.download_url(layout)))
            bench.record(backend, f"{layout}_whole_download_s", measure.download(one_file.download_url(layout)))
        bench.record(backend, f"{layout}_download_peak_mib", measure.peak_mib(pieces.pid))
        verify.same_bytes(pieces.download_url(layout), whole)


def run(bench: Bench) -> None:
    whole = bench.scratch / "whole.safetensors"
    for layout, folder in bench.workloads.ranks().items():
        _convert(bench, layout, folder, whole)
        for backend in bench.backends:
            _download(bench, backend, layout, folder, whole)
        whole.unlink()
