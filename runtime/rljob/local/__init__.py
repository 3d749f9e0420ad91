"""Runs a job's processes on this computer, as the operator does on a cluster."""
