"""The user's code: how it is recorded, installed and imported, and where it runs."""
