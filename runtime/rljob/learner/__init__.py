"""Samples in, update, adapter out."""
