"""The model architectures.

Each has three modules: `NAME` defines the `nn.Module`, `NAME_families` declares how its model families differ, and
`NAME_architecture` implements `interface.Architecture`. `registry` selects an architecture for a configuration.
"""
