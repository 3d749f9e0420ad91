"""The projects that `init` writes: a folder of files for each, and the making of its rows."""
