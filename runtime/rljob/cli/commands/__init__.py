"""What each command does, with a file for each."""
