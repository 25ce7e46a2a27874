"""A run's agent, in a form that can be sent to other processes."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from headrace.llm import limits
from headrace.llm.agents.certificates import defer_certificates
from headrace.llm.agents.command import CommandAgent
from headrace.llm.agents.function import FunctionAgent
from headrace.sandbox.child import Service, in_child
from headrace.sandbox.user_code import Spec, serialize

if TYPE_CHECKING:
    from headrace.config.llm import LLMConfig


@dataclass(frozen=True)
class AgentPlan:
    """The function or the command that runs each episode."""

    function: Spec | None
    command: tuple[str, ...]
    longest_answer: int
    """The most characters that an answer may have."""
    shares_process: bool = True
    """False for a function that keeps its episode's key in a global."""
    reuses_process: bool = True
    """False for a function that goes on using the first key that it was given."""

    @property
    def setting(self) -> str:
        return "llm.agent_command" if self.command else "llm.agent"

    @property
    def service(self) -> Service:
        return Service("the agent", self.setting, self.load)

    def load(self) -> FunctionAgent | CommandAgent:
        if self.function:
            if in_child():
                defer_certificates()
            return FunctionAgent(
                self.function, self.longest_answer, shares_process=self.shares_process
            )
        return CommandAgent(self.command, self.longest_answer)


def plan_agent(llm: "LLMConfig", *, for_other_processes: bool) -> AgentPlan:
    function = llm.agent and serialize(
        llm.agent, "llm.agent", for_other_processes=for_other_processes
    )
    longest = limits.longest_text(llm.max_episode_tokens)
    return AgentPlan(function, tuple(llm.agent_command), longest)
