"""The policy as a learner holds it, with a file for each value of `training.weights`."""
