import json
from contextlib import closing

import psutil
import pytest

from headrace import InputError
from headrace.config import Config
from headrace.config.root import user_code
from headrace.llm.agents.command import CommandAgent
from headrace.llm.agents.function import agent_variables
from headrace.llm.agents.plan import AgentPlan, plan_agent
from headrace.llm.agents.processes import Agents
from headrace.llm.types import RewardResult
from headrace.sandbox.code_upload import frozen
from running_agents import an_endpoint, result_of, wait_until

# Runs the shell script in the row's first field, without reading the rest of the row.
SHELL = ("sh", "-c", 'eval "$(head -c 400 | cut -d \'"\' -f 4)"')


@pytest.fixture(scope="module")
def start():
    with closing(Agents(AgentPlan(None, SHELL, 100), 0, 600, 300)) as agents:
        yield lambda script, **row: agents.start({"script": script, **row}, an_endpoint())


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    ("printed", "expected"),
    [
        ("thinking\n0.5\n\n \n", RewardResult(0.5)),
        ('{"score": 1, "correct": true}\r\n', RewardResult(1, True)),
        ('"12"', "12"),
        ('{"answer": 12}', '{"answer": 12}'),
        ("[1, 2]", "[1, 2]"),
        ("x" * 300_000 + "\nthe answer" + "\n" * 300_000, "the answer"),
        ("null", None),
        ("", None),
    ],
    ids=range(8),
)
def test_the_last_line_is_the_result(start, tmp_path, printed, expected):
    (tmp_path / "out").write_bytes(printed.encode())
    assert result_of(start(f"cat {tmp_path}/out")) == expected


def test_an_endless_line_is_refused(start):
    assert "more than 100 characters" in result_of(start("head -c 9000000 /dev/zero")).message


def test_the_variables_and_a_large_row_that_is_not_read(start):
    script = "echo $OPENAI_BASE_URL $OPENAI_API_KEY $ANTHROPIC_BASE_URL $ANTHROPIC_API_KEY"
    result = result_of(start(script, document="x" * 5_000_000))
    assert result.split() == [
        an_endpoint().base_url,
        an_endpoint().api_key,
        "http://127.0.0.1:9",
        an_endpoint().api_key,
    ]


def test_proxies_and_tracing():
    variables = agent_variables({"no_proxy": "corp", "NO_PROXY": "localhost, lab"})
    assert variables["no_proxy"] == variables["NO_PROXY"] == "corp,localhost,lab,127.0.0.1"
    assert variables["OPENAI_AGENTS_DISABLE_TRACING"] == "1"
    chosen = {"NO_PROXY": "*", "no_proxy": "*", "OPENAI_AGENTS_DISABLE_TRACING": "0"}
    assert agent_variables(chosen) == chosen


def test_a_failure_has_the_end_of_stderr(start):
    cause = result_of(start("seq 99999 >&2; echo bad $OPENAI_API_KEY >&2; echo 1; exit 3"))
    assert cause.message == "the agent's program exited with status 3: bad [redacted]"
    assert cause.traceback.endswith("99999\nbad [redacted]")
    assert result_of(start("kill -s KILL $$")).type == "SIGKILL"


@pytest.mark.parametrize("ending", ["wait", "exit 0"])
def test_what_it_started_ends_with_the_episode(start, tmp_path, ending):
    file = tmp_path / "pids"
    script = f"env -i sleep 600 & a=$!; setsid sleep 600 & echo $a $! > {file}; {ending}"
    running = start(script)
    wait_until(lambda: file.exists() and file.read_text())
    if ending == "wait":
        running.stop("too slow")
    assert str(result_of(running)) == ("TimeoutError: too slow" if ending == "wait" else "None")
    wait_until(lambda: all(has_ended(int(pid)) for pid in file.read_text().split()))


def test_it_dies_when_the_process_that_started_it_is_killed(start, tmp_path):
    file = tmp_path / "pids"
    running = start(f"sleep 600 & echo $PPID $$ $! > {file}; wait")
    wait_until(lambda: file.exists() and file.read_text())
    parent, *pids = map(int, file.read_text().split())
    psutil.Process(parent).kill()
    assert result_of(running).type == "SIGKILL"
    wait_until(lambda: all(map(has_ended, pids)))


def test_a_script_beside_the_config_runs_as_it_was_at_the_start(tmp_path, monkeypatch):
    (tmp_path / "agent.py").write_text("import helper\nprint(helper.answer())")
    (tmp_path / "helper.py").write_text(
        "import pathlib\n"
        "def answer(): return input() + (pathlib.Path(__file__).parent / 'data').read_text()"
    )
    (tmp_path / "data").write_text("!")
    (tmp_path / "run.toml").write_text(
        '[llm]\nmodel = "m"\ndata = "d.jsonl"\nagent_command = ["python", "agent.py", "data"]'
    )
    monkeypatch.setenv("PATH", "/nowhere")
    config = Config.load(tmp_path / "run.toml")
    assert config.llm.agent_command == ["python", str(tmp_path / "agent.py"), "data"]
    with frozen(user_code(config)):
        (tmp_path / "agent.py").unlink()
        (tmp_path / "helper.py").write_text("broken")
        plan = plan_agent(config.llm, for_other_processes=True)
        with closing(Agents(plan, 1, 600, 300)) as agents:
            row = {"question": "naïve"}
            assert result_of(agents.start(row, an_endpoint())) == json.dumps(row) + "!"


@pytest.mark.parametrize(
    ("command", "said"),
    [
        (["no-such-agent"], "install it"),
        (["python agent.py"], "each argument as an item"),
        ([__file__], "is not executable"),
        (["python", "/nowhere/agent.py"], "there is no file"),
    ],
)
def test_a_command_that_cannot_run(command, said):
    with pytest.raises(InputError, match=said):
        CommandAgent(command, 100)
