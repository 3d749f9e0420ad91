"""The program that runs an agent's episodes, in a sandbox pod or beside the coordinator.

It travels to the user's image as a zip, so it keeps to the standard library of Python 3.9.
"""
