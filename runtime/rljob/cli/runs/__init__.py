"""The commands for many runs: to list, compare, copy and remove them."""
