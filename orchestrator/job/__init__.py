"""A job in the driver process: read rows, plan, start the workers, store results and report."""
