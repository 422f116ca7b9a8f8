"""Launch specs and polling for the launcher tests."""

import time

from pipeline.launchers.launch_spec import build_launch_spec


def create_launch_specs(project, **settings):
    project.params["launch"] = settings
    plan = project.create_plan()
    return {name: build_launch_spec(step, plan.params.launch) for name, step in plan.steps.items()}


def wait_until(condition, timeout_seconds=60):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)
