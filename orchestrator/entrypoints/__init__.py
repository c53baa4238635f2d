"""The command line and the Python API, in one process or under a launcher."""
