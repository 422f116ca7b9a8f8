"""The workdir: step directories, locks, permissions, releases and cleanup."""
