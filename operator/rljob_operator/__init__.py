"""The Kubernetes operator for RLJobs."""
