"""A verifiers task set with a tool, laid out as `vf-init --add-tool` does."""

from .taskset import DoublingTaskset

__all__ = ["DoublingTaskset"]
