"""Composes and validates the job's config, once, in the driver process."""
