"""Communication between ranks: all-reduce, point-to-point channels and the pipeline runner."""
