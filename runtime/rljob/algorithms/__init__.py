"""From a scored group to training data, with a file for each algorithm."""
