"""The manual's plots."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from common import Json

_OURS, _OTHERS = "#7db8ee", "#d3d7dc"


def _bars(axes: Axes, values: Mapping[str, float], ours: set[str], digits: int) -> None:
    colours = [_OURS if name in ours else _OTHERS for name in values]
    bars = axes.barh(list(values), list(values.values()), color=colours)
    axes.bar_label(bars, fmt=f"%.{digits}f", label_type="center")
    axes.invert_yaxis()
    axes.margins(x=0.05)
    axes.spines[["top", "right"]].set_visible(False)


def _save(figure: Figure, path: Path) -> None:
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "specdecode"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def plot_tuning(results: Mapping[int, Json], path: Path) -> None:
    figure = Figure((4 * len(results), 3.4), layout="constrained")
    [row] = figure.subplots(1, len(results), squeeze=False)
    for axes, (streams, result) in zip(row, results.items(), strict=True):
        estimates = result["estimates"]
        overall = {name: each["overall"] for name, each in result["speedups"].items()}
        _bars(axes, overall, set(estimates), 2)
        axes.plot(list(estimates.values()), list(estimates), "k|", ms=16, label="its own estimate")
        axes.axvline(1, color="black", linewidth=0.6, linestyle=":")
        axes.set(title=f"{streams} stream{'s' * (streams > 1)}", xlabel="times plain decoding")
    figure.legend(*row[0].get_legend_handles_labels(), loc="outside lower right", frameon=False)
    _save(figure, path)


def plot_peers(rates: Mapping[str, float], path: Path) -> None:
    figure = Figure((7, 3.4), layout="constrained")
    axes = figure.subplots()
    _bars(axes, rates, {name for name in rates if name.startswith("specdecode")}, 1)
    axes.set(xlabel="tokens a second, one stream")
    _save(figure, path)
