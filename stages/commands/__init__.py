"""The implementations of `stillhouse init` and `stillhouse predict`. `pipeline.cli` parses their arguments."""
