"""How the coordinator compares what the replicas compute with what the learner does."""
