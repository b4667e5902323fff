"""Draws time against size from the output of `gdr-window copylat --json`.

Usage: python3 docs/chart.py docs/copylat.json docs/copylat.png (needs matplotlib)
"""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt

# Colour and line for each row; the baseline is black.
STYLES: dict[str, tuple[str, str]] = {
    "cuda-pageable": ("black", "-"),
    "auto": ("#0072b2", "-"),
    "auto-cold": ("#56b4e9", "--"),
    "window": ("#d55e00", ":"),
    "window-flushed": ("#e69f00", ":"),
}
TICKS: dict[int, str] = {
    8: "8 B",
    512: "512 B",
    32 << 10: "32 KiB",
    2 << 20: "2 MiB",
    128 << 20: "128 MiB",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path)
    parser.add_argument("chart", type=Path)
    arguments = parser.parse_args()
    report = json.loads(arguments.report.read_text())

    figure, panels = plt.subplots(1, 2, figsize=(10, 4), sharey=True, layout="constrained")
    for panel, direction in zip(panels, ("write", "read"), strict=True):
        for name, (colour, line) in STYLES.items():
            rows = [
                row
                for row in report["results"]
                if (row["name"], row["direction"]) == (name, direction)
            ]
            if rows:
                sizes, times = [row["bytes"] for row in rows], [row["micros"] for row in rows]
                panel.loglog(sizes, times, line, color=colour, marker=".", label=name)
        panel.set_xticks(list(TICKS), list(TICKS.values()))
        panel.minorticks_off()
        panel.set_title(direction)
        panel.grid(alpha=0.3)
    panels[0].set_ylabel("microseconds a copy (lower is better)")
    panels[0].legend()
    figure.suptitle(report["device"] + (" (simulated figures)" if report["simulated"] else ""))
    figure.savefig(arguments.chart, dpi=100)


if __name__ == "__main__":
    main()
