"""Bus bandwidth by size, beside the wire's limit."""

from pathlib import Path
from statistics import median

from matplotlib.figure import Figure

from bench.collectives.cases import SWEEP, wire_seconds
from bench.collectives.results import Samples, sweep
from paceline.collectives.plan import format_bytes
from paceline.collectives.survey import bus_factor

_TITLES = {"even": "Four links at 1 Gbit/s", "slow": "Three links at 2 Gbit/s, one at 400 Mbit/s"}
_LIBRARIES = {"gloo": ("Gloo", "#0072b2"), "openmpi": ("Open MPI", "#d55e00")}


def draw(samples: Samples, path: Path) -> None:
    figure = Figure(figsize=(11, 4.2), layout="constrained")
    for axes, (shape, title) in zip(figure.subplots(1, 2), _TITLES.items(), strict=True):
        limit = _megabits(1, wire_seconds(shape, 1))
        axes.axhline(limit, color="0.3", linestyle=":", label="The wire's limit")
        for library, (name, colour) in _LIBRARIES.items():
            tasks = sweep(samples, f"{shape}-{library}")
            for side, label, style in (
                ("paceline", f"Paceline over {name}", "o-"),
                ("library", f"{name}'s own call", "x--"),
            ):
                rates = [_megabits(n, median(found[side])) for n, found in tasks.items()]
                axes.plot(list(tasks), rates, style, color=colour, label=label, markersize=5)
        axes.set(title=title, xscale="log", xlabel="float32 allreduce, four ranks")
        axes.set(ylabel="Bus bandwidth, Mbit/s", ylim=(0, None))
        axes.set_xticks(SWEEP, [format_bytes(size) for size in SWEEP], fontsize=9)
        axes.minorticks_off()
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=5)
    figure.savefig(path, dpi=110)


def _megabits(nbytes: int, seconds: float) -> float:
    return nbytes * bus_factor("all_reduce", 4) / seconds * 8e-6
