"""Reading, tokenizing, sharding and batching data."""
