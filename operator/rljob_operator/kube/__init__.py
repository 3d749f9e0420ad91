"""The parts of any Kubernetes controller. They know nothing of RLJobs."""
