"""Output directories: the journal, the manifest and locking."""
