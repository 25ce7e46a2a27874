"""Working out where a job's workers would run, and checking those nodes."""

import socket
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import TypeVar

from headrace.checks import host
from headrace.checks.check import Check, Status, plural
from headrace.checks.devices import CUDA, HIP, ROCR, GpuDemand, check_devices, usable_count
from headrace.checks.env_var_hints import current_shell
from headrace.checks.host import Footprint
from headrace.config import Config
from headrace.diagnose.diagnosis import run_with_timeout
from headrace.diagnose.node_info import NodeInfo, inspect_node
from headrace.diagnose.nodes import on_node
from headrace.runtime import placement
from headrace.runtime.address import may_grow, start_timeout_s, uses_other_ray
from headrace.runtime.cpus import cpu_limit
from headrace.runtime.fit import NodeResources, Placement, ResourceRequest, amounts, fit
from headrace.runtime.roles import LEARNER, TEACHER, plan_roles

T = TypeVar("T")

HERE = "here"
_ASKING_A_NODE_S = 15
_ASKING_THOROUGHLY_S = 90


class Plan:
    """A tentative placement of a job's workers on the nodes that are available."""

    def __init__(self, config: Config, *, thorough: bool) -> None:
        """Ray must be connected if `uses_other_ray`. With `thorough`, torch counts GPUs too."""
        self._config, self._thorough = config, thorough
        self._attached = uses_other_ray(config)
        self._own_id = HERE
        self._roles = {name: role for role in plan_roles(config) for name in role.workers}
        self.nodes = {HERE: self._inspect_here()}
        """The driver's node, and the other nodes that could hold a worker and that answered."""
        if self._attached:
            import ray

            self._own_id = ray.get_runtime_context().get_node_id()
            self._totals = placement.node_resources(free=False)
            self._free = placement.node_resources(free=True)
        else:
            own = NodeResources(HERE, socket.gethostname(), cpu_limit(), self.gpus)
            self._totals = self._free = [own]
        self._requests = placement.resource_requests(config, self._totals)
        counted = self._counted(config)
        self._placements = fit(counted, self._free)
        self._fits_now = all(self._placements.values())
        if not self._fits_now:
            self._placements = fit(counted, self._totals)
        kinds = {replace(request, name="") for request in self._requests}
        self._asked = [
            node
            for node in self._totals
            if node.id != self._own_id and any(fit([kind], [node])[""] for kind in kinds)
        ]
        inspected = self.on_other_nodes(partial(inspect_node, ask_torch=thorough, as_raylet=True))
        self.nodes |= {node.id: info for node, info in inspected.items() if info}

    @property
    def gpus(self) -> int:
        """The GPUs for an embedded Ray to offer. Ray's own count trusts CUDA_VISIBLE_DEVICES."""
        return usable_count(self.nodes[HERE])

    def on_other_nodes(self, function: Callable[[], T]) -> dict[NodeResources, T | None]:
        """Run a function on each other node. The result is None where it fails or times out."""
        seconds = _ASKING_THOROUGHLY_S if self._thorough else _ASKING_A_NODE_S

        def ask(node: NodeResources) -> T | None:
            return run_with_timeout(seconds, lambda: on_node(node.id, function, timeout_s=seconds))

        with ThreadPoolExecutor(max(len(self._asked), 1)) as pool:
            return dict(zip(self._asked, pool.map(ask, self._asked), strict=True))

    def lines(self) -> list[str]:
        """Describe where each worker would run, one line each."""
        names = {node.id: node.name for node in self._totals}
        lines = [
            f"{name:<11} in the driver, on the {'GPU' if role.gpus else 'CPU'}"
            for name, role in self._roles.items()
            if not role.count
        ]
        for request in self._requests:
            placed = self._placements[request.name]
            where = f"fits on {names[placed.node]}" if placed else "fits on no node"
            lines.append(f"{request.name:<11} an actor with {request}; {where}")
        return lines

    def check_nodes(self) -> Iterator[Check]:
        config = self._config
        yield from check_devices(self.nodes[HERE], self._demand_here(), current_shell())
        yield from self._placement()
        others = {key: node for key, node in self.nodes.items() if key != HERE}
        for node in self._asked:
            if node.id not in others:
                fix = "see that node's raylet.out; its workers will check themselves as they start"
                yield Check("placement", "warn", f"{node.name} did not answer the checks", fix)
            elif node.gpus:
                checks = check_devices(others[node.id], self._demand(self._requests, node.gpus))
                yield from (check.on(node.name) for check in checks)
        if self._attached:
            yield from self._leaked_mask()
        if config.has_actors:
            for key, info in self.nodes.items():
                yield from (self._named(key, check) for check in host.shared_memory(info))
        packages = ["headrace", "torch", "gymnasium" if config.gym else "transformers"]
        yield from host.versions(self.nodes[HERE], [*others.values()], packages)

    @property
    def cores(self) -> float:
        own = cpu_limit() if not self._attached else sum(node.cpus for node in self._free)
        return placement.reserved_cores() or max(own, 1)

    def max_rollout_workers(self, footprint: Footprint) -> int:
        """Return how many rollout workers would fit, up to four times the current number."""
        config, limit = self._config, self._config.rollout.workers
        memory = sum(node.memory for node in self.nodes.values())
        for count in range(limit + 1, 4 * max(limit, 1) + 1):
            rollout = config.rollout.model_copy(update={"workers": count})
            more = config.model_copy(update={"rollout": rollout})
            fits = all(fit(self._counted(more), self._free).values())
            if count * footprint.host > memory / 2 or not fits:
                break
            limit = count
        return limit

    def nodes_of(self, role: str) -> list[NodeInfo]:
        """Return the nodes on which that role's workers would run."""
        placed = self._workers()
        keys = {placed[name].node for name in placed if self._roles[name].name == role}
        if not (keys or may_grow(self._config)):  # a node that has yet to join cannot be checked
            keys = {HERE}
        return [node for key, node in self.nodes.items() if key in keys]

    def check_memory(
        self, rollout: Footprint, learner: Footprint, teacher: Footprint | None = None
    ) -> Iterator[Check]:
        for key, roles, sharers in self._occupants(rollout, learner, teacher):
            checks = [host.host_memory(self.nodes[key], roles)] if roles else []
            checks += host.gpu_memory(self.nodes[key], sharers) if sharers else []
            yield from (self._named(key, check) for check in checks)

    def shortfall(
        self, rollout: Footprint, learner: Footprint, teacher: Footprint | None = None
    ) -> int:
        """Return the bytes that the nodes lack for workers of these sizes."""
        every = self._occupants(rollout, learner, teacher)
        return sum(host.shortfall(self.nodes[key], roles, sharers) for key, roles, sharers in every)

    def _occupants(
        self, rollout: Footprint, learner: Footprint, teacher: Footprint | None
    ) -> Iterator[tuple[str, host.Roles, list[host.Roles]]]:
        """Yield each node, the workers on it, and the workers on each of its GPUs in use."""
        placed = self._workers()
        own = {LEARNER: learner, TEACHER: teacher}
        sizes = {name: own.get(self._roles[name].name) or rollout for name in placed}
        for key in self.nodes:
            here = {name: where for name, where in placed.items() if where.node == key}
            roles = {name: sizes[name] for name in here}
            sharers = [
                {name: role for name, role in roles.items() if gpu in here[name].gpus}
                for gpu in {gpu for where in here.values() for gpu in where.gpus}
            ]
            yield key, roles, sharers

    def _workers(self) -> dict[str, Placement]:
        """Return where each worker would run, if anywhere. The driver's node has the id `HERE`."""
        driver = self._placements.get("driver") or Placement(HERE, (-1,))
        placed = {}
        for name, role in self._roles.items():
            if not role.count:
                placed[name] = driver if role.gpus else Placement(HERE)
            elif where := self._placements[name]:
                placed[name] = replace(where, node=HERE) if where.node == self._own_id else where
        return placed

    def _inspect_here(self) -> NodeInfo:
        node = inspect_node(ask_torch=self._thorough)
        demand = self._demand_here()
        # Only torch can make a missing GPU certain, and asking it takes seconds.
        if node.torch_sees is None and any(c.status == "fail" for c in check_devices(node, demand)):
            return inspect_node(ask_torch=True)
        return node

    def _counted(self, config: Config) -> list[ResourceRequest]:
        """Return the actors' requests. On an embedded Ray, the driver's GPUs count too."""
        driver = ResourceRequest("driver", 0, placement.local_gpus(config))
        actors = placement.resource_requests(config, self._totals)
        return actors if self._attached else [driver, *actors]

    def _demand_here(self) -> GpuDemand:
        driver = ResourceRequest("driver", 0, placement.local_gpus(self._config))
        actors = [] if self._attached else placement.resource_requests(self._config, [])
        return self._demand([driver, *actors], 1)

    def _demand(self, wanted: list[ResourceRequest], limit: float) -> GpuDemand:
        """Return the GPUs that a node must have, up to `limit`. `_placement` checks the total."""
        names = {request.name for request in wanted}
        settings = dict.fromkeys(
            f"{role.section}.gpus_per_worker"
            for name, role in self._roles.items()
            if role.gpus and (name if role.count else "driver") in names
        )
        return GpuDemand(min(sum(request.gpus for request in wanted), limit), tuple(settings))

    def _placement(self) -> Iterator[Check]:
        if not self._requests:
            yield Check("placement", "ok", "every role runs in the driver, without Ray")
            return
        if placement.reserved_cores():
            yield Check("placement", "ok", "Tune has reserved room for this trial")
            return
        counted = self._counted(self._config)
        cpus, gpus = sum(n.cpus for n in counted), sum(n.gpus for n in counted)
        found = f"{plural(len(self._requests), 'actor')} and the driver need {amounts(cpus, gpus)}"
        have = placement.describe(self._totals, self._free)
        if self._requests[0].cpus < 1:
            cores = self._totals[0].cpus
            sharing = f"{len(self._requests)} workers share {plural(cores, 'core')}"
            fix = "use no more workers than cores, unless they mostly wait, as for a server"
            yield Check("cpus", "warn", sharing, fix)
        if self._fits_now:
            yield Check("placement", "ok", f"{found}\n{have}")
            return
        if not self._attached and not self.gpus:
            return  # the device checks say why there is none
        wait = f"the run waits up to {start_timeout_s(self._config):g} s"
        status: Status = "warn"
        fix = "free some resources, use fewer workers, or raise cluster.start_timeout_s"
        if all(self._placements.values()):
            found += f", and other work holds part of that; {wait}"
        else:
            unplaced = next(request for request in counted if not self._placements[request.name])
            found += f"; {unplaced.name} needs {unplaced} on one node, and none has room"
            fix = "use fewer workers"
            fix += ", or lower gpus_per_worker: fractions share a GPU" if unplaced.gpus else ""
            if may_grow(self._config):
                found += f"; {wait} (cluster.start_timeout_s) for nodes to join"
                fix = f"if the cluster has no autoscaler, add a node or {fix}"
            else:
                status = "fail"
        yield Check("placement", status, f"{found}\n{have}", fix)

    def _leaked_mask(self) -> Iterator[Check]:
        import ray

        given = ray.get_runtime_context().runtime_env.get("env_vars", {})
        for name in (CUDA, HIP, ROCR):
            if name in given and any(request.gpus for request in self._requests):
                found = (
                    f"this job's runtime_env sets {name} to {given[name]!r} for every worker, in "
                    "place of what each node has"
                )
                fix = "remove it: Ray gives each worker its GPUs"
                yield Check("visible_devices", "warn", found, fix)

    def _named(self, key: str, check: Check) -> Check:
        return check if len(self.nodes) == 1 else check.on(self.nodes[key].node)
