import gc
import os

import pytest
import torch
from hypothesis import settings

from stages.core.events import configure_logging
from stages.core.process import GC_THRESHOLD, retain_freed_memory
from stages.distributed.context import init_distributed
from stages.export import latency
from stages.report import plots
from stages.tasks import metrics
from tests.helpers import tiny
from tests.helpers.project import TinyProject

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
configure_logging()
torch.set_num_threads(1)
gc.set_threshold(GC_THRESHOLD)
retain_freed_memory()
TEST_FILES_WITH_PLOTS = ("test_export.py", "test_chain.py")  # Plots take longer than a tiny job's training.
os.environ["OMP_NUM_THREADS"] = "1"  # Tests share the cores, and oversubscribed OpenMP threads are very slow.


@pytest.fixture(autouse=True)
def device(request, monkeypatch):
    """Tests run on the CPU unless they are marked `cuda`."""
    init_distributed.cache_clear()
    monkeypatch.setattr(metrics, "DEFAULT_RESAMPLE_COUNT", 10)
    if "projects" in request.fixturenames:  # Unit tests of the statistics keep the full count.
        monkeypatch.setattr(metrics, "MEAN_RESAMPLE_COUNT", 100)
    monkeypatch.setattr(latency, "MAX_TIMED_BATCHES", 6)
    monkeypatch.setattr(latency, "MAX_TIMED_GENERATION_BATCHES", 2)
    if request.path.name not in TEST_FILES_WITH_PLOTS:
        monkeypatch.setattr(plots, "plot_pareto_frontier", lambda *_: "")
        monkeypatch.setattr(plots, "plot_training_curves", lambda *_: "")
    if request.node.get_closest_marker("cuda"):
        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")
    else:
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture(scope="session")
def base_model(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def projects(tmp_path, base_model):
    return lambda name: TinyProject(tmp_path / name, base_model)


@pytest.fixture
def project(projects):
    return projects("project")
