"""The data sets, with each one's teacher, student and schedules."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from stages.config import ModelShape
from stages.core.io import JsonDict


class Case(NamedTuple):
    """One data set of `benchmarks.suite`.

    Attributes:
        student_shape: The same for every contender.
        teacher_settings: How all-MiniLM-L6-v2 is fine-tuned, apart from the defaults.
        schedules: By contender, the keyword arguments of each of its runs.
    """

    student_shape: ModelShape
    teacher_settings: JsonDict
    schedules: Mapping[str, Sequence[JsonDict]]


SYNTHETIC_ROWS = {"transfer_set": True}
REAL_ROWS = {"transfer_set": True, "augment": 0}  # SOAP and the hidden-state loss, without synthetic rows.

CASES = {
    "banking77": Case(
        ModelShape(3, 192),
        {},
        {
            "stillhouse": [
                REAL_ROWS | {"steps": 160, "lr": 5e-4},
                REAL_ROWS | {"steps": 200},
                SYNTHETIC_ROWS | {"steps": 280},
            ],
            "textbrewer": [{"epochs": 3, "lr": 1e-3}, {"epochs": 3, "lr": 2e-3}, {"epochs": 5, "lr": 1e-3}],
            "silverspoon": [{"epochs": 5, "lr": 1e-3}],
        },
    ),
    "sst2": Case(
        ModelShape(3, 192),
        {"steps": 800},
        {
            "stillhouse": [REAL_ROWS | {"steps": 1000, "lr": 2e-4}, REAL_ROWS | {"steps": 1600, "lr": 1.5e-4}],
            "textbrewer": [{"epochs": 2, "lr": 2e-4}, {"epochs": 2, "lr": 3e-4, "hidden_weight": 10}],
            "silverspoon": [{"epochs": 1, "lr": 3e-4}],
        },
    ),
    "uner_ewt": Case(
        ModelShape(6, 256),
        {},
        {
            "stillhouse": [REAL_ROWS | {"steps": 480}, SYNTHETIC_ROWS | {"steps": 800}],
            "textbrewer": [{"epochs": 10, "lr": 5e-4}, {"epochs": 4, "lr": 5e-4, "hidden_weight": 10}],
            "silverspoon": [{"epochs": 3, "lr": 5e-4}],
        },
    ),
}
