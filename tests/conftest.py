import functools
import os

os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["WANDB_MODE"] = "offline"
os.environ["WANDB_ERROR_REPORTING"] = "false"
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"  # idle threads would spin on the other tests' core
os.environ["TUNE_DISABLE_SIGINT_HANDLER"] = "1"  # Tune would leave its handler to later tests

import pytest
from hypothesis import settings

import families
import tiny

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    @functools.cache
    def folder(architecture="llama"):
        return tiny.save_model(architecture, tmp_path_factory.mktemp(architecture))

    return folder


@pytest.fixture(scope="session")
def family_folder(tmp_path_factory):
    return functools.cache(lambda family: families.save(family, tmp_path_factory.mktemp(family)))


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    rows = [{"prompt": f"{n}+{n}=?", "answer": str(2 * n), "n": n} for n in range(10)]
    return tiny.write_rows(tmp_path_factory.mktemp("data") / "train.jsonl", rows)


@pytest.fixture
def config(model_folder, data):
    return functools.partial(tiny.make_config, model_folder(), data)
