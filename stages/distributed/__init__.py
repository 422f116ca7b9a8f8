"""Ranks, collectives, FSDP and tensor parallelism."""
