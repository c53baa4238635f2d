"""Rendezvous and coordination of ranks that a launcher started."""
