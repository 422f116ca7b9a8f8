"""From a params file to content-addressed steps."""
