"""Draws the figures that `compare.py --json` saved. Needs matplotlib.

Usage: python -m benchmarks.plot FIGURES.json docs/performance.png
"""

import json
import sys
from pathlib import Path

from matplotlib import pyplot

COLOURS = {"pytorch": "#999999", "deepspeed": "#e69f00", "ours": "#0072b2"}
LABELS = {"pytorch": "PyTorch in memory", "deepspeed": "DeepSpeed NVMe", "ours": "offload-core"}


def main():
    figures = json.loads(Path(sys.argv[1]).read_text())
    titles = [title for title, summary in figures.items() if "deepspeed" in summary["systems"]]
    picture, panels = pyplot.subplots(1, 2, figsize=(10, 3.6), sharey=True, layout="constrained")
    for panel, (key, axis_label) in zip(
        panels, {"seconds": "Seconds", "peak_mib": "Peak MiB"}.items(), strict=True
    ):
        for offset, (system, colour) in enumerate(COLOURS.items(), start=-1):
            places = [row + offset * 0.27 for row in range(len(titles))]
            values = [figures[title]["systems"][system][key] for title in titles]
            panel.barh(places, values, height=0.27, color=colour, label=LABELS[system])
        panel.set_xlabel(axis_label)
    panels[0].set_yticks(range(len(titles)), titles)
    panels[0].invert_yaxis()
    panels[0].legend()
    picture.savefig(sys.argv[2], dpi=90)


if __name__ == "__main__":
    main()
