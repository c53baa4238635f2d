"""The timeout that is passed to torch.distributed."""

from datetime import timedelta

COLLECTIVE_TIMEOUT = timedelta(days=365)
"""Effectively infinite: the driver detects stalled ranks with heartbeats and the `timeout` key."""
