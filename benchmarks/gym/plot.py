"""Draws the learning curves that bench.py measured. Runs in the peers' environment."""

import json
import sys

import matplotlib.pyplot as plt

COLOURS = {"Headrace": "#0b6fb8", "Stable-Baselines3": "#d9730d"}


def main(tasks, path):
    figure, axes = plt.subplots(
        2, len(tasks), figsize=(11, 5.6), sharey="col", layout="constrained"
    )
    for column, (title, task) in zip(axes.T, tasks.items(), strict=True):
        column[0].set_title(title)
        labels = "thousands of environment steps", "seconds of training"
        for axis, field, scale, label in zip(column, (1, 0), (1e-3, 1), labels, strict=True):
            axis.axhline(task["target"], color="grey", linestyle=":", linewidth=1)
            for name, colour in COLOURS.items():
                for seed, curve in enumerate(task[name]):
                    points = [(p[field] * scale, p[2]) for p in curve if p[2] is not None]
                    style = {"color": colour, "linewidth": 1, "alpha": 0.8}
                    axis.plot(*zip(*points, strict=True), label=None if seed else name, **style)
            axis.set_xlabel(label)
            axis.spines[["top", "right"]].set_visible(False)
    for axis in axes[:, 0]:
        axis.set_ylabel("mean return, last 100 episodes")
    axes[0, 0].legend(frameon=False, loc="lower right")
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    main(json.load(sys.stdin), sys.argv[1])
