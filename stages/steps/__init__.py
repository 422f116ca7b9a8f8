"""The entry point of each stage: `run(spec, directory)`."""
