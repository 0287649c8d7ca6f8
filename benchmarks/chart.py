"""Draw what `compare.py --json FILE` measured.

python benchmarks/chart.py FILE docs/speed.png
"""

import json
import sys

import matplotlib.pyplot as plt

BACK_ENDS = {"gradfuse-native": ("native", "#2563c9"), "gradfuse-numpy": ("NumPy", "#e08a3c")}


def fastest_peer(row):
    peers = {name: found["call"] for name, found in row.items() if "call" in found}
    return min((name for name in peers if not name.startswith(("gradfuse", "forward"))), key=peers.get)


def main(results, picture):
    with open(results) as file:
        rows = json.load(file)
    peers = {workload: fastest_peer(row) for workload, row in rows.items()}

    def speed_up(workload, system):
        return rows[workload][peers[workload]]["call"] / rows[workload][system]["call"]

    order = sorted(rows, key=lambda workload: speed_up(workload, "gradfuse-native"))
    figure, axes = plt.subplots(figsize=(7.5, 5), layout="constrained")
    for offset, (system, (label, colour)) in zip((0.2, -0.2), BACK_ENDS.items()):
        ratios = [speed_up(workload, system) for workload in order]
        places = [i + offset for i in range(len(order))]
        bars = axes.barh(places, [ratio - 1 for ratio in ratios], 0.4, left=1, color=colour, label=f"{label} back end")
        axes.bar_label(bars, [f"{ratio:.2f}x" for ratio in ratios], padding=3, fontsize=8)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xscale("log")
    axes.set_xlim(0.1, 70)
    axes.set_xticks([0.25, 0.5, 1, 2, 4, 8, 16, 32], ["0.25", "0.5", "1", "2", "4", "8", "16", "32"])
    axes.minorticks_off()
    axes.set_yticks(range(len(order)), [f"{workload} ({peers[workload]})" for workload in order])
    axes.set_xlabel("Speed of value and gradient, against the fastest peer (in brackets)")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(picture, dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:])
