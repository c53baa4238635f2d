"""What `-m` adds to single jobs: their output directories, their results, and the summary."""
