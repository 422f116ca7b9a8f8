"""A project with tiny data and settings, whose steps run in this process or through the real command."""

import copy
import json
import os
import subprocess
import sys
import time
from contextlib import suppress

import pytest
import yaml
from safetensors.torch import load_file

from pipeline import runner
from pipeline.planning.plan import Plan
from stages import worker
from tests.helpers import tiny

TINY_TRAINING_SETTINGS = {"batch_size": 16, "precision": "fp32", "lr": 3e-3}
TINY_PARAMS = {
    "max_length": 32,
    "task": {"train": "train.csv", "test": "test.csv"},
    "goal": {"max_drop": 5},
    "export": {"finish": {**TINY_TRAINING_SETTINGS, "steps": 8, "lr": 2e-4}},
    "teacher": {**TINY_TRAINING_SETTINGS, "steps": 60},
    "distill": [
        {**TINY_TRAINING_SETTINGS, "method": "minilm", "layers": 2, "hidden": 48, "steps": 8, "lr": 2e-4},
        {**TINY_TRAINING_SETTINGS, "method": "ofa", "layers": [2, 1], "hidden": [32, 16], "steps": 24, "lr": 5e-4},
    ],
}


class TinyProject:
    """A directory with data and a params file."""

    def __init__(self, directory, model):
        self.directory = directory
        self.params_path = directory / "job.yaml"
        self.output_directory = directory / "runs" / "job"
        self.params = copy.deepcopy(TINY_PARAMS)
        self.params["teacher"]["model"] = str(model)
        self.launched_steps = []
        directory.mkdir(exist_ok=True)
        tiny.write_csv(directory / "train.csv", tiny.generate_examples(400))
        tiny.write_csv(directory / "test.csv", tiny.generate_examples(60, seed=1))
        (directory / "corpus.txt").write_text("".join(f"{text}\n" for text, _ in tiny.generate_examples(300, seed=2)))

    def create_plan(self, date="2030-01-01"):
        self.params_path.write_text(yaml.safe_dump(self.params))
        return Plan(str(self.params_path), "", date)

    def launch_step(self, step, *_):
        self.launched_steps.append(step.name)
        worker.execute_step(step.spec, step.directory, time.time())

    def run(self, name="evaluate", date="2030-01-01"):
        """Run a step and its dependencies in this process, and return the names of those that were launched."""
        plan = self.create_plan(date)
        self.launched_steps = []
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(runner, "launch_step", self.launch_step)
            if name == "export":
                runner.run_step(plan, plan.steps["evaluate"])
                assert plan.add_export_steps()
            runner.run_step(plan, plan.steps[name])
        with suppress(FileNotFoundError):
            runner.link_shards(plan)
        return self.launched_steps

    def build_luigi_command(self, *arguments):
        self.params_path.write_text(yaml.safe_dump(self.params))
        return [sys.executable, "-m", "luigi", "--module", "pipeline", *arguments, "--params", str(self.params_path)]

    def run_luigi(self, *arguments, **environment):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "timeout": 400}
        return subprocess.run(
            self.build_luigi_command(*arguments), cwd=self.directory, env=os.environ | environment, **options
        )

    def read_json(self, name):
        return json.loads((self.output_directory / name).read_text())

    def load_weights(self, step):
        files = sorted((self.output_directory / step / "model").glob("*.safetensors"))
        assert files
        return {name: tensor for path in files for name, tensor in load_file(path).items()}
