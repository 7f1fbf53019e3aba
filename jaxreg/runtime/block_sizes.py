"""How many rows a block holds on each platform."""

from jaxreg.runtime.platform import is_cpu

MAX_SMALL_ELEMENTS = 2**19  # beyond this, zero-copy reads and threads outweigh their overhead
LONG_BLOCK_FACTOR = 8  # the most by which a pass may lengthen its blocks
PREDICTION_BLOCK_FACTOR = 4  # predictions are a third slower at 8
GPU_BLOCK_ELEMENTS = 2**25
TRANSFER_BLOCK_ELEMENTS = 2**23


def get_block_rows(row_count: int, feature_count: int) -> int:
    if not is_cpu():
        return _get_gpu_block_rows(row_count, feature_count)
    if row_count <= 1024 or feature_count < 8 or feature_count > 400:
        return 1024
    return 256 if feature_count < 100 else 128


def lengthen_block(block_rows: int, row_count: int, feature_count: int, factor: int) -> int:
    """The block length for a pass that does much work for each block, or little for each row."""
    if not is_cpu():
        return _get_gpu_block_rows(row_count, 2 * feature_count // factor)
    max_factor = MAX_SMALL_ELEMENTS // (block_rows * max(feature_count, 1))
    return block_rows * max(1, min(factor, max_factor))


def limit_block_memory(block_rows: int, row_count: int, elements_per_row: int) -> int:
    """The block length for a pass that holds `elements_per_row` temporary values."""
    return block_rows if is_cpu() else _get_gpu_block_rows(row_count, elements_per_row)


def get_transfer_block_rows(feature_count: int) -> int:
    """At least twice the column count, since a QR factors each block with a p × p triangle."""
    row_count = max(TRANSFER_BLOCK_ELEMENTS // feature_count, 2 * feature_count)
    return 1024 * -(-row_count // 1024)


def _get_gpu_block_rows(row_count: int, elements_per_row: int) -> int:
    """Blocks divide the rows evenly, since the last one costs as much as any other."""
    block_count = max(1, -(-row_count * max(elements_per_row, 1) // GPU_BLOCK_ELEMENTS))
    return 1024 * max(1, -(-row_count // (1024 * block_count)))
