"""Headrace beside Stable-Baselines3, RLlib and Sample Factory. Run nothing else meanwhile."""

import argparse
import itertools
import json
import sys
from functools import partial
from statistics import median

import gymnasium
from runs import HERE, run_headrace, run_peer, timed, train
from tables import heading, show

WARM_UP = 3  # batches, not counted in a speed
TARGETS = {"cartpole": 475, "pendulum": -200, "masked": 0.001}
SAME_WORK = [
    "learner.lr=3e-4",
    "learner.lr_schedule=constant",
    "gym.envs_per_worker=16",
    "gym.batch_size=2048",
    "gym.minibatch_size=512",
    "gym.epochs=4",
    "gym.hidden=[64,64]",
    "gym.gamma=0.99",
    "gym.gae_lambda=0.95",
    "gym.normalize_rewards=false",
    "gym.normalize_observations=false",
    "rollout.workers=0",
    "rollout.max_staleness=0",
]
STALE = ["rollout.workers=1", "rollout.max_staleness=1"]
NORMALIZED = ["gym.normalize_rewards=true", "gym.normalize_observations=true"]
UNSEEN = {
    # Stable-Baselines3's defaults, with the normalisation that its own zoo adds for MuJoCo.
    "Hopper-v5": ["gym.env=Hopper-v5", "gym.minibatch_size=64", "gym.epochs=10", *NORMALIZED],
    "MinAtar Breakout": [
        f"gym.env={HERE / 'tasks.py'}:MinAtarBreakout-v0",
        *("gym.minibatch_size=256", "gym.entropy_coef=0.01", "learner.lr=5e-4"),
    ],
}
MEMORY = [
    f"gym.env={HERE / 'tasks.py'}:CartPoleNoVelocity-v0",
    *("gym.recurrent=lstm", "gym.minibatch_size=256", "learner.lr=1e-3", "steps=300", *NORMALIZED),
]


def rate(run):
    curve, _ = run
    return (curve[-1][1] - curve[WARM_UP][1]) / (curve[-1][0] - curve[WARM_UP][0])


def layouts_for(env, sample_factory):
    """Yield each trainer, the name of one of its layouts, and a function that runs it."""
    work = [*SAME_WORK, f"gym.env={env}"]

    def ours(*overrides):
        return partial(run_headrace, "cartpole", [*work, "steps=150", *overrides])

    def theirs(script, steps, **extra):
        return partial(run_peer, script, "cartpole", [*work, f"steps={steps}"], **extra)

    yield "Headrace", "no workers, synchronous", ours()
    yield "Headrace", "1 worker, overlapped", ours(*STALE)
    two = "rollout.workers=2", "gym.envs_per_worker=8"
    yield "Headrace", "2 workers, overlapped", ours(*STALE, *two)
    for threads in (1, 2):
        yield (
            "Stable-Baselines3",
            f"{threads} thread(s)",
            theirs("sb3_peer.py", 25, threads=threads),
        )
    modes = ["sync", "vector_entry_point"] if gymnasium.spec(env).vector_entry_point else ["sync"]
    for runners, mode in itertools.product((0, 1, 2), modes):
        run = theirs("rllib_peer.py", 10, runners=runners, vectorize=mode)
        yield "RLlib", f"{runners} runner(s), {mode}", run
    for serial, batched in itertools.product((True, False), repeat=2):
        layout = {"serial": serial, "batched": batched, "workers": 1, "splits": 1}
        name = f"{'serial' if serial else 'asynchronous'}{', batched' if batched else ''}"
        run = theirs("sample_factory_peer.py", 25, python=sample_factory, **layout)
        yield "Sample Factory", name, run


def speed(options):
    for env in options.envs:
        layouts = list(layouts_for(env, options.sample_factory))
        rates = [[rate(run())] for _, _, run in layouts]
        fastest = {layouts[n][0]: n for n in sorted(range(len(layouts)), key=rates.__getitem__)}
        # The trainers take turns, so that a slow minute affects all of them. The run that chose a
        # layout is left out, since the fastest of several is likely to have been lucky.
        again = {index: [] for index in fastest.values()}
        for _, index in itertools.product(range(options.repeats), again):
            again[index].append(rate(layouts[index][2]()))
        heading(env, "Trainer", "Layout", "Steps/s")
        for index, (trainer, layout, _) in enumerate(layouts):
            measured = again.get(index) or rates[index]
            spread = f" ({min(measured):,.0f} to {max(measured):,.0f})" if measured[1:] else ""
            show(trainer, layout, f"{median(measured):,.0f}{spread}")
        best = {trainer: median(again[index]) for trainer, index in fastest.items()}
        ours = best.pop("Headrace")
        for peer, theirs in best.items():
            print(f"\nHeadrace is {ours / theirs:.1f}x {peer}'s best.")


def race(task, recipe, overrides, target, seeds):
    """Show the time that each trainer takes to reach a return, and return their curves."""
    runs = {"Headrace": [], "Stable-Baselines3": []}
    for seed in range(seeds):
        seeded = [*overrides, f"seed={seed}"]
        runs["Headrace"].append(run_headrace(recipe, [*seeded, f"stop_at.reward/mean={target}"]))
        runs["Stable-Baselines3"].append(run_peer("sb3_peer.py", recipe, seeded, target=target))
    medians = []
    for trainer, own in runs.items():
        seconds, steps, returns = zip(*(curve[-1] for curve, _ in own), strict=True)
        total = median(spent + rest for spent, (_, rest) in zip(seconds, own, strict=True))
        reached = f"{sum(final >= target for final in returns)} of {seeds}"
        medians.append(median(seconds))
        training = f"{medians[-1]:.2f} ({max(seconds):.2f})"
        show(task, trainer, reached, f"{median(steps):,.0f}", training, f"{total:.1f}")
    show(task, "Ratio", "", "", f"{medians[1] / medians[0]:.1f}x", "")
    return {"target": target} | {name: [curve for curve, _ in own] for name, own in runs.items()}


def race_heading(seeds):
    columns = "Reached", "Steps, median", "Training, s: median (slowest)", "With start-up, s"
    heading(f"To the target, over {seeds} seeds", "Task", "Trainer", *columns)


def learning(options):
    race_heading(seeds := options.seeds or 5)
    curves = {name: race(name, name, options.set, TARGETS[name], seeds) for name in options.recipes}
    timed([sys.executable, HERE / "plot.py", options.plot], input=json.dumps(curves))


def memory(options):
    race_heading(seeds := options.seeds or 3)
    race("CartPole without velocities", "cartpole", [*SAME_WORK, *MEMORY, *options.set], 475, seeds)


def unseen(options):
    heading("The mean return of the last 100 episodes", "Task", "Trainer", "Steps", "By seed")
    for task in options.tasks:
        work = [*SAME_WORK, *UNSEEN[task], "steps=150"]
        for trainer, run, layout in [
            ("Headrace, stale weights", run_headrace, STALE),
            ("Headrace", run_headrace, []),
            ("Stable-Baselines3", partial(run_peer, "sb3_peer.py"), []),
        ]:
            seeds = (f"seed={seed}" for seed in range(options.seeds or 3))
            ends = [run("cartpole", [*work, *layout, seed])[0][-1] for seed in seeds]
            show(task, trainer, f"{ends[0][1]:,}", ", ".join(f"{end[2]:.4g}" for end in ends))


def games(options):
    heading(
        "1,000 games against a random player", "Game", "Seed", "Won", "Drawn", "Lost", "Seconds"
    )
    for recipe, seed in itertools.product(("tictactoe", "connect_four"), range(options.seeds or 3)):
        lines, seconds = train(recipe, [f"seed={seed}"])
        rates = (f"{lines[-1][f'eval/{name}_rate']:.1%}" for name in ("win", "draw", "loss"))
        show(recipe, str(seed), *rates, f"{seconds:.0f}")


def main():
    cases = {case.__name__: case for case in (speed, learning, memory, unseen, games)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sample-factory", required=True, help="a Python that has it")
    parser.add_argument("--cases", nargs="+", choices=cases, default=list(cases))
    parser.add_argument("--envs", nargs="+", default=["CartPole-v1", "Pendulum-v1"])
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--recipes", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--tasks", nargs="+", choices=UNSEEN, default=list(UNSEEN))
    parser.add_argument("--seeds", type=int)
    parser.add_argument("--set", nargs="+", default=[], help="overrides for the races")
    parser.add_argument("--plot", default=HERE.parents[1] / "docs/gym-curves.png")
    options = parser.parse_args()
    for name in options.cases:
        cases[name](options)


if __name__ == "__main__":
    main()
