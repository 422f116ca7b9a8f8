"""Running a torch model on an evaluation set."""
