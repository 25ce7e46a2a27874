"""Which Ray a run uses, and how long its actors may wait for room there."""

import os

from headrace.config import Config
from headrace.diagnose.ray_internals import is_ray_client, running_ray, started_by_this_process
from headrace.errors import InputError

FIXED_TIMEOUT_S = 120
_GROWING_TIMEOUT_S = 1800  # a GPU node has to boot, and to pull an image of many gigabytes
_SUBMIT = (
    "run Headrace on one of the cluster's nodes, as with `ray job submit --address "
    "http://HEAD:8265 -- headrace train ...`, or set cluster.address=local to train on this machine"
)


def cluster_address(config: Config) -> str | None:
    """Return the address to attach to, from `cluster.address` or `RAY_ADDRESS`, if there is one."""
    address, source = config.cluster.address, "cluster.address"
    inherited = os.environ.get("RAY_ADDRESS", "")
    # An HTTP address is there for the `ray job` commands, and says nothing about this process.
    if inherited and (address == "auto" or not (address or inherited.startswith("http"))):
        address, source = inherited, "RAY_ADDRESS"
    if address and "://" in address and not running_ray():
        what = "Ray's dashboard" if address.startswith("http") else "Ray Client"
        raise InputError(
            f"{source} is {address}, an address of {what}, and a run's driver must be on a node "
            f"of the cluster; {_SUBMIT}"
        )
    return None if address == "local" else address


def uses_other_ray(config: Config) -> bool:
    """Whether the actors would run on a Ray that Headrace does not start."""
    if config.has_actors and is_ray_client():
        raise InputError(
            "this program is connected through Ray Client, and a run's driver must be on a node of "
            "the cluster; submit the program with `ray job submit`, or create the Trainer inside "
            "a Ray task"
        )
    return config.has_actors and bool(running_ray() or cluster_address(config))


def is_on_one_machine(config: Config) -> bool:
    """Whether every worker is sure to run on the driver's machine. Ray need not have started."""
    if not config.has_actors:
        return True
    ray = running_ray()
    return not cluster_address(config) and not (ray and len(ray.nodes()) > 1)


def may_grow(config: Config) -> bool:
    """Whether nodes may join. Ray does not tell a driver whether there is an autoscaler."""
    if not running_ray():
        return False
    return config.cluster.address not in (None, "local") or not started_by_this_process()


def start_timeout_s(config: Config) -> float:
    default = _GROWING_TIMEOUT_S if may_grow(config) else FIXED_TIMEOUT_S
    return config.cluster.start_timeout_s or default
