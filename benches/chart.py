"""The chart: one panel for each measurement that has a peer."""

from pathlib import Path

from matplotlib.figure import Figure

from .report import ABSOLUTE, NAMES, Figures, number

PANELS = [
    ["smollm2_ratio", "distilbert_ratio", "run_ratio"],
    ["gpt2_upload_s", "gpt2_download_s", "lookups_per_s"],
    ["distilbert_upload_s", "distilbert_download_s", "diff_s"],
]
COLOURS = {"embedded": "#1f5fa8", "postgres": "#7fb0e0"}


def draw(figures: Figures, path: Path) -> None:
    figure = Figure(figsize=(13, 6.5), layout="constrained")
    for axes, key in zip(figure.subplots(3, 3).flat, (key for row in PANELS for key in row), strict=True):
        values = {who: figures[f"{who}.{key}"] for who in NAMES if f"{who}.{key}" in figures}
        colours = [COLOURS.get(who, "#a6a6a6") for who in values]
        labels = [NAMES[who].replace(", ", ",\n") for who in values]
        bars = axes.barh(labels, list(values.values()), color=colours, height=0.7)
        axes.bar_label(bars, [number(value) for value in values.values()], padding=3, fontsize=9)
        better = "higher" if key == "lookups_per_s" else "lower"
        axes.set_title(f"{ABSOLUTE[key]}\n({better} is better)", loc="left", fontsize=10)
        axes.invert_yaxis()
        axes.margins(x=0.18)
        axes.set_xticks([])
        axes.tick_params(length=0, labelsize=8)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=110)
