import functools
import os
import signal

os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["WANDB_MODE"] = "offline"
os.environ["WANDB_ERROR_REPORTING"] = "false"
os.environ["OPENAI_AGENTS_DISABLE_TRACING"] = "1"
os.environ["LANGSMITH_TRACING"] = "false"
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"  # idle threads would spin on the other tests' core
os.environ["TUNE_DISABLE_SIGINT_HANDLER"] = "1"  # Tune would leave its handler to later tests

import pytest
from hypothesis import settings

# A shell starts a background job with Ctrl-C ignored, and the runs under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Under xdist, keep tests that share fixtures in one process: a file, or all of `with_ray`."""
    for item in items:
        group = "with_ray" if "with_ray" in item.path.parts else item.nodeid.partition("::")[0]
        item.add_marker(pytest.mark.xdist_group(group))


# The fixtures import torch only when they are used, so that a test without it starts at once.
@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    import tiny

    @functools.cache
    def folder(architecture="llama"):
        if architecture == "qwen3.5-hybrid":  # the oldest supported transformers lacks it
            pytest.importorskip("transformers.models.qwen3_5")
        return tiny.save_model(architecture, tmp_path_factory.mktemp(architecture))

    return folder


@pytest.fixture(scope="session")
def family_folder(tmp_path_factory):
    import families

    return functools.cache(lambda family: families.save(family, tmp_path_factory.mktemp(family)))


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    import tiny

    rows = [{"prompt": f"{n}+{n}=?", "answer": str(2 * n), "n": n} for n in range(10)]
    return tiny.write_rows(tmp_path_factory.mktemp("data") / "train.jsonl", rows)


@pytest.fixture
def config(model_folder, data):
    import tiny

    return functools.partial(tiny.make_config, model_folder(), data)
