"""Turns samples into figures, and sets them against the targets."""

import contextlib
import operator
import statistics
from dataclasses import dataclass, replace
from typing import Any

NAMES = {
    "embedded": "Statehouse, embedded",
    "postgres": "Statehouse, Postgres and S3",
    "s3": "S3 server alone",
    "mlflow": "MLflow",
    "mlflow_s3": "MLflow on S3",
    "nginx": "nginx",
    "pytorch": "PyTorch script",
    "zipnn": "ZipNN",
}
HOLDS = {"≤": operator.le, "<": operator.lt, "≥": operator.ge}


class Figures(dict[str, float]):
    """Each measurement by `who.what`: the median of its samples, or the largest for a peak or a worst case.
    `script` has the least among the scripts that do the same."""

    def __init__(self, results: dict[str, Any]) -> None:
        for section in results.values():
            for key, samples in section["samples"].items():
                self[key] = max(samples) if "_peak_" in key or "_worst_" in key else statistics.median(samples)
        for key, value in list(self.items()):
            who, _, what = key.partition(".")
            if who in SCRIPTS:
                self[f"script.{what}"] = min(value, self.get(f"script.{what}", value))


@dataclass
class Target:
    """A figure, or its ratio to another. A key without a dot is that of the back end in question, and
    `peer` is the MLflow that has the same kind of store."""

    title: str
    sign: str
    limit: float
    unit: str
    key: str
    over: str | None = None
    s3_limit: float | None = None

    def goal(self) -> str:
        on_s3 = f"; on S3, {self.s3_limit:g}{self.unit}" if self.s3_limit else ""
        return f"{self.sign} {self.limit:g}{self.unit}{on_s3}"

    def cell(self, figures: Figures, backend: str) -> str:
        def get(key: str) -> float:
            key = key.replace("peer.", "mlflow." if backend == "embedded" else "mlflow_s3.")
            return figures[key if "." in key else f"{backend}.{key}"]

        with contextlib.suppress(KeyError):
            value = get(self.key) / (get(self.over) if self.over else 1)
            text = number(value) + self.unit
            limit = self.s3_limit if self.s3_limit and backend == "postgres" else self.limit
            return text if HOLDS[self.sign](value, limit) else f"**{text}, missed**"
        return "not measured"


def _faster(title: str, limit: float, peer: str, key: str, s3_limit: float | None = None) -> Target:
    return Target(title, "≥", limit, "×", f"{peer}.{key}", key, s3_limit)


def _growth(title: str, limit: float, key: str, small: int) -> Target:
    return Target(title, "≤", limit, "×", key.format(10 * small), key.format(small))


TARGETS = [
    Target("SmolLM2 child, bytes on disk over bytes uploaded", "≤", 0.5, "", "smollm2_ratio"),
    Target("DistilBERT child, the same", "≤", 0.565, "", "distilbert_ratio"),
    Target("Training run of eight checkpoints, the same", "≤", 0.78, "", "run_ratio"),
    Target("GPT-2 alone, the same", "≤", 0.845, "", "gpt2_ratio"),
    Target("GPT-2 with a new last block adds", "≤", 30, " MB", "lastblock_mb"),
    _faster("Publish GPT-2, speed over MLflow's", 2.5, "peer", "gpt2_upload_s", 1),
    _faster("Download GPT-2, speed over MLflow's", 10, "peer", "gpt2_download_s", 5),
    Target("Download GPT-2, time over nginx's", "≤", 2.5, "×", "gpt2_download_s", "nginx.gpt2_download_s"),
    Target("Download it as fp16, time over the original's", "≤", 1.25, "×", "gpt2_fp16_download_s", "gpt2_download_s"),
    _faster("Publish the DistilBERT child, speed over MLflow's", 1, "peer", "distilbert_upload_s"),
    _faster("Download the DistilBERT child, speed over MLflow's", 1, "peer", "distilbert_download_s"),
    Target("Download the run's deepest delta, time over its first", "≤", 5, "×", "run_deepest_s", "run_first_s"),
    Target("Version lookups, rate over MLflow's", "≥", 50, "×", "lookups_per_s", "mlflow.lookups_per_s"),
    _faster("Stored fp16 cast of GPT-2, speed over the script's work", 1, "pytorch", "cast_s"),
    _faster("First diff of the GPT-2 pair, speed over PyTorch's", 10, "pytorch", "diff_s"),
    Target("Rank 10,000 versions by a metric", "<", 100, " ms", "rank_ms"),
    Target("Read for a 64 KiB tensor of a 5 GiB version", "≤", 1024, " KiB", "sized_5120_small_read_kib"),
    _growth("Ten times the bytes: publish time", 12, "sized_{}_upload_s", 512),
    _growth("Ten times the bytes: download time", 12, "sized_{}_download_s", 512),
    _growth("Ten times the bytes: peak memory", 1.25, "sized_{}_peak_mib", 512),
    _growth("Ten times the bytes: a cast job's peak memory", 1.25, "sized_{}_cast_peak_mib", 512),
    _growth("Ten times the tensors: publish time", 12, "tensors_{}_upload_s", 10_000),
    _growth("Ten times the tensors: download time", 12, "tensors_{}_download_s", 10_000),
    _growth("Ten times the tensors: first byte of one, cold", 2, "one_of_{}_cold_ms", 50_000),
    _growth("Ten times the chunks: a collection's time", 2, "collection_{}_ms", 200_000),
    Target(
        "Publish without the forecast, time over with",
        "≥",
        1.2,
        "×",
        "forecast_off_loopback_s",
        "forecast_on_loopback_s",
    ),
    Target("The same at 1 Gbit/s", "≥", 1.2, "×", "forecast_off_gigabit_s", "forecast_on_gigabit_s"),
    Target("Peak memory through everything on GPT-2", "<", 256, " MiB", "gpt2_peak_mib"),
    Target("Peak memory on 5 GiB", "<", 256, " MiB", "sized_5120_peak_mib"),
    Target("Peak memory under eight publishes at once", "<", 512, " MiB", "eight_peak_mib"),
    Target("Cores that the server keeps busy in a publish", "≥", 1.25, "", "publish_cores"),
    Target("Slowest health check during a publish", "<", 100, " ms", "healthz_worst_ms"),
    Target("Publish at 50 ms a request, time over that without", "≤", 1.5, "×", "far_upload_s", "near_upload_s"),
    Target("Download at 50 ms a request, the same", "≤", 1.5, "×", "far_download_s", "near_download_s"),
    Target("Times that 32 readers fetch a version's bytes", "<", 2, "", "rollout_worst_fetches"),
]

LOADS = {
    "slow_200_rollout": "200 readers at 64 KiB/s",
    "slow_200_apart": "The same, each at its own offset",
    "slow_1000_rollout": "1,000 readers at 64 KiB/s",
    "slow_1000_apart": "The same, each at its own offset",
    "diffs": "32 identical cold diffs of 24 MiB versions",
    "casts": "32 fp16 downloads of a delta",
    "heads": "12 cold `HEAD`s of 500,000 tensors",
    "gzip": "Two gzip uploads",
    "idle_upload": "A publish beside one that states the whole disk",
}
UNDER_LOAD = [
    Target("Peak, MiB", "<", 512, "", "peak_mib"),
    Target("Ten seconds later, MiB", "<", 256, "", "after_mib"),
    Target("Slowest 1 KB download, ms", "<", 1000, "", "small_worst_ms"),
    Target("Failed `/readyz`", "<", 1, "", "unready"),
]

LAYOUTS = {"rows": "DCP, by row", "columns": "DCP, by column", "zero": "ZeRO stage 3"}
CONVERSION = [
    Target("`convert`, speed over the framework's command", "≥", 3, "×", "pytorch.{}_convert_s", "{}_convert_s"),
    Target("The same, without Python's imports", "≥", 3, "×", "pytorch.{}_convert_work_s", "{}_convert_s"),
    Target("Peak memory of `convert`", "<", 256, " MiB", "{}_convert_peak_mib"),
]
JOINED_DOWNLOAD = Target("Download, time over the whole model's", "≤", 1.5, "×", "{}_download_s", "{}_whole_download_s")
CONVERSION_FIGURES = {
    "`convert`, s": "embedded.{}_convert_s",
    "The framework's command, s": "pytorch.{}_convert_s",
    "Its peak memory, MiB": "pytorch.{}_convert_peak_mib",
    "Download, embedded, s": "embedded.{}_download_s",
    "The server's peak memory in it, MiB": "embedded.{}_download_peak_mib",
}

# The most bytes, as a share of the file, and the least speed over curl's.
TRANSFERS = {
    "push_gpt2": ("First push of GPT-2", 0.85, 1),
    "push_first": ("First push of a policy", 0.68, 1.25),
    "pull_first": ("First pull of a policy", 0.68, 1.25),
    "push_lastblock": ("Push GPT-2 with a new last block", 0.06, 3),
    "push_step": ("Push one step, with `--base`", 0.003, 3),
    "pull_step": ("Pull one step", 0.003, 3),
    "pull_ten": ("Pull ten steps at once", 0.012, 3),
    "push_same": ("Push the same policy again", 0.001, 3),
    "pull_same": ("Pull the same policy again", 0.001, 3),
}
AROUND_TRANSFERS = [
    Target("A step's bytes on disk, over the file's", "≤", 0.004, "", "step_ratio"),
    Target("Plain download after eleven steps, time over the first's", "≤", 2, "×", "step_last_s", "step_first_s"),
    Target(
        "Loopback: first push, time over curl's", "≤", 1.25, "×", "loopback_push_first_s", "curl.loopback_push_first_s"
    ),
    Target("Loopback: first pull, the same", "≤", 1.25, "×", "loopback_pull_first_s", "curl.loopback_pull_first_s"),
    Target("Peak memory of `push` and `pull`", "<", 256, " MiB", "client_peak_mib"),
]
CODINGS = {"embedded": "Statehouse, on the wire", "index": "Index and value", "xor": "XOR, then zstd"}

DERIVATIONS = {"fp8": "fp8", "int8": "int8", "int4": "int4", "merge": "Merge", "average": "Average"}
DERIVATION_TARGETS = [
    Target("Job, speed over the fastest script's", "≥", 2, "×", "script.{}_5g_s", "{}_5g_s"),
    Target("Local command, the same", "≥", 2, "×", "script.{}_5g_s", "local.{}_5g_s"),
    Target("The worker's peak memory", "<", 512, " MiB", "{}_5g_peak_mib"),
    Target("Two one-core workers, speed over one's", "≥", 1.6, "×", "{}_5g_on_1_s", "{}_5g_on_2_s"),
]
DERIVATION_FIGURES = {
    "Job, s": "embedded.{}_5g_s",
    "Job on Postgres and S3, s": "postgres.{}_5g_s",
    "Its worker's peak memory, MiB": "postgres.{}_5g_peak_mib",
    "Local command, s": "local.{}_5g_s",
    "Its peak memory, MiB": "local.{}_5g_peak_mib",
    "llm-compressor's `oneshot`, s": "oneshot.{}_5g_s",
    "llm-compressor's `model_free_ptq`, s": "model_free.{}_5g_s",
    "peft or PyTorch, s": "pytorch.{}_5g_s",
    "The least peak memory of those, MiB": "script.{}_5g_peak_mib",
}
SCRIPTS = ("oneshot", "model_free", "pytorch")
SCHEMES = {"source": "bf16", "fp8": "fp8", "int8": "int8", "int4": "int4, groups of 64"}
QUALITY_FIGURES = {
    "Relative error": "embedded.quality_{}_relative_l2",
    "llm-compressor's": "compressor.quality_{}_relative_l2",
    "Perplexity": "embedded.quality_{}_perplexity",
    "llm-compressor's perplexity": "compressor.quality_{}_perplexity",
}
KERNELS = {"cast": "Cast", **DERIVATIONS}
KERNEL_TARGET = Target(
    "Torch back end, over plain PyTorch", "≥", 0.5, "×", "tch.kernel_{}_gb_per_s", "pytorch.kernel_{}_gb_per_s"
)
KERNEL_FIGURES = {
    "Native, GB/s": "native.kernel_{}_gb_per_s",
    "Torch back end, GB/s": "tch.kernel_{}_gb_per_s",
    "Plain PyTorch, GB/s": "pytorch.kernel_{}_gb_per_s",
}

ABSOLUTE = {
    "smollm2_ratio": "SmolLM2 child, stored over uploaded",
    "distilbert_ratio": "DistilBERT child, stored over uploaded",
    "run_ratio": "Training run, stored over uploaded",
    "gpt2_upload_s": "Publish GPT-2, s",
    "gpt2_download_s": "Download GPT-2, s",
    "gpt2_fp16_download_s": "Download GPT-2 as fp16, s",
    "distilbert_upload_s": "Publish the DistilBERT child, s",
    "distilbert_download_s": "Download the DistilBERT child, s",
    "run_first_s": "Download the run's first checkpoint, s",
    "run_deepest_s": "Download its deepest delta, s",
    "lookups_per_s": "Version lookups per second",
    "cast_s": "Cast GPT-2 to fp16, s",
    "diff_s": "Diff the GPT-2 pair, s",
    "sized_5120_upload_s": "Publish 5 GiB, s",
    "sized_5120_download_s": "Download 5 GiB, s",
    "sized_5120_cast_s": "Cast 5 GiB to fp16, s",
    "sized_5120_cast_peak_mib": "Peak memory of that cast, MiB",
    "tensors_100000_upload_s": "Publish 100,000 tensors, s",
    "tensors_100000_download_s": "Download 100,000 tensors, s",
    "tensors_100000_peak_mib": "Peak memory on 100,000 tensors, MiB",
    "one_of_500000_cold_ms": "First byte of one of 500,000 tensors, cold, ms",
    "one_of_500000_warm_ms": "The same, warm, ms",
    "collection_2000000_ms": "Collect a little garbage among 2,000,000 chunks, ms",
}


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 or value == 0 else f"{value:#.3g}".rstrip(".")


def _markdown(header: list[str], rows: list[list[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])


def _load_table(figures: Figures) -> str:
    """Each cell has the embedded figure, and then that on Postgres and S3."""
    rows = []
    for load, title in LOADS.items():
        backends = [backend for backend in ("embedded", "postgres") if f"{backend}.{load}_peak_mib" in figures]
        targets = [replace(target, key=f"{load}_{target.key}") for target in UNDER_LOAD]
        cells = [[target.cell(figures, backend) for backend in backends] for target in targets]
        served = [f"{figures[key]:,.0f}" for backend in backends if (key := f"{backend}.{load}_served") in figures]
        rows.append([title, *map(" / ".join, [*cells, served])])
    return _markdown(["", *(f"{target.title} ({target.goal()})" for target in UNDER_LOAD), "Served at full rate"], rows)


def _target_row(figures: Figures, columns: dict[str, str], target: Target, backend: str = "embedded") -> list[str]:
    """The target's keys have a place for each column's name."""
    each = [replace(target, key=target.key.format(it), over=target.over and target.over.format(it)) for it in columns]
    return [target.title, target.goal(), *(one.cell(figures, backend) for one in each)]


def _grid(figures: Figures, columns: dict[str, str], targets: list[list[str]], plain: dict[str, str]) -> str:
    rows = [
        [title, "", *(number(figures[key.format(it)]) if key.format(it) in figures else "" for it in columns)]
        for title, key in plain.items()
    ]
    return _markdown(["", "Target", *columns.values()], targets + rows)


def _distributed_table(figures: Figures) -> str:
    on_s3 = replace(JOINED_DOWNLOAD, title=JOINED_DOWNLOAD.title + ", on Postgres and S3")
    rows = [_target_row(figures, LAYOUTS, target) for target in [*CONVERSION, JOINED_DOWNLOAD]]
    return _grid(figures, LAYOUTS, [*rows, _target_row(figures, LAYOUTS, on_s3, "postgres")], CONVERSION_FIGURES)


def _conversion_tables(figures: Figures) -> list[str]:
    speeds = [_target_row(figures, DERIVATIONS, target) for target in DERIVATION_TARGETS]
    quality = [
        [title, *(f"{figures[key.format(it)]:.4g}" if key.format(it) in figures else "" for it in SCHEMES)]
        for title, key in QUALITY_FIGURES.items()
    ]
    return [
        _grid(figures, DERIVATIONS, speeds, DERIVATION_FIGURES),
        _markdown(["", *SCHEMES.values()], quality),
        _grid(figures, KERNELS, [_target_row(figures, KERNELS, KERNEL_TARGET)], KERNEL_FIGURES),
    ]


def _link_tables(figures: Figures) -> list[str]:
    def plain(key: str) -> str:
        return number(figures[key]) if key in figures else ""

    rows = []
    for key, (title, share, speed) in TRANSFERS.items():
        time = f"gigabit_{key}_s"
        targets = [Target("", "≤", share, "", f"gigabit_{key}_share"), _faster("", speed, "curl", time)]
        cells = [text for target in targets for text in (target.goal(), target.cell(figures, "embedded"))]
        rows.append([title, *cells, plain(f"embedded.{time}"), plain(f"curl.{time}")])
    around = [[t.title, t.goal(), t.cell(figures, "embedded"), t.cell(figures, "postgres")] for t in AROUND_TRANSFERS]
    codings = [
        [title, *(plain(f"{who}.gigabit_pull_{it}_share") for it in ("step", "ten"))] for who, title in CODINGS.items()
    ]
    return [
        _markdown(["", "Target", "Bytes over the file's", "Target", "Speed over curl's", "Time, s", "curl, s"], rows),
        _markdown(["", "Target", "Embedded", "Postgres and S3"], around),
        _markdown(["Bytes over the file's", "One step", "Ten steps"], codings),
    ]


def table(figures: Figures) -> str:
    backends = ("embedded", "postgres")
    targets = [[t.title, t.goal(), *(t.cell(figures, b) for b in backends)] for t in TARGETS]
    absolute = [
        [title, *(number(figures[f"{who}.{key}"]) if f"{who}.{key}" in figures else "" for who in NAMES)]
        for key, title in ABSOLUTE.items()
    ]
    against = _markdown(["", "Target", "Embedded", "Postgres and S3"], targets)
    behind = _markdown(["", *NAMES.values()], [row for row in absolute if any(row[1:])])
    return "\n".join(
        [
            against,
            behind,
            _load_table(figures),
            _distributed_table(figures),
            *_link_tables(figures),
            *_conversion_tables(figures),
        ]
    )
