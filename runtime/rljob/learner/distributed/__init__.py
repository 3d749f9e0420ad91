"""A learner of several ranks: a driver, and the ranks that it calls."""
