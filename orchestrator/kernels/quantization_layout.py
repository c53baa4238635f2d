"""The sizes of an int8 matrix, shared by the kernels, the planner and the export format."""

HADAMARD_BLOCK_SIZE = 64
"""Number of consecutive input features that one Hadamard transform mixes."""

INT8_MAX = 127

OUTLIER_COLUMN_COUNT = 16
"""Number of input columns that a transformer layer's int8 matrix also holds in bfloat16."""

OUTLIER_ENERGY_FRACTION = 0.5
"""A token uses the bfloat16 columns if they hold more than this fraction of its squared L2 norm."""


def pad_in_features(in_features: int) -> int:
    """Round `in_features` up to whole Hadamard blocks."""
    return -(-in_features // HADAMARD_BLOCK_SIZE) * HADAMARD_BLOCK_SIZE


def count_scale_groups(in_features: int, group_size: int | None) -> int:
    """Return the number of scales per output feature."""
    return -(-pad_in_features(in_features) // group_size) if group_size else 1


def count_outlier_columns(in_features: int) -> int:
    return OUTLIER_COLUMN_COUNT if in_features >= HADAMARD_BLOCK_SIZE else 0
