"""Datasets: from a source to rows on the local disk."""
