"""What is measured and written about a run: its history, bottleneck and metrics."""
