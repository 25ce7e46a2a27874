from headrace.config.llm import LLMConfig
from headrace.llm.envs.server import EnvRequest, EnvServer, StepResult, plan_episodes
from headrace.llm.types import RewardResult


def test_an_environment_gets_the_defaults_of_its_config():
    llm = LLMConfig(model="m", data="d", env="skyrl:search", env_config={"topk": 1})
    server = EnvServer(plan_episodes(llm, for_other_processes=False))
    row = {"prompt": "?", "reward_spec": {"ground_truth": {"target": ["Paris"]}}}
    assert isinstance(server(EnvRequest(0, row)), StepResult)
    # A final answer ends the episode with no request to a search server.
    reply = {"role": "assistant", "content": "<answer>Paris</answer>"}
    assert server(EnvRequest(0, message=reply)) == StepResult([], RewardResult(1.0), done=True)
