"""Each suite measures one performance claim, and formats its saved records as a table."""
