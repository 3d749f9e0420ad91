"""The learner: turns training data into new weights."""
