"""Computes each sampled token's seed: BLAKE2b (RFC 7693) of a sequence's prefix and the token's decimal position.

hashlib gives the same digests, but costs over a microsecond for each, which would limit a GPU.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from orchestrator.kernels.cpu.compiler import jit_entry_point, jit_inline
from orchestrator.kernels.cpu.pointers import Pointer, allocate_on_stack, cast_pointer

_BLOCK_WORDS = 16
_ROUND_COUNT = 12
_WORD_TAG = np.uint64(0)
_BYTE_TAG = np.uint8(0)
_PARAMETER_WORD = np.uint64(0x01010008)  # sequential mode, no key, and an 8-byte digest
_INITIAL_STATE = np.array(
    [
        *(0x6A09E667F3BCC908, 0xBB67AE8584CAA73B, 0x3C6EF372FE94F82B, 0xA54FF53A5F1D36F1),
        *(0x510E527FADE682D1, 0x9B05688C2B3E6C1F, 0x1F83D9ABFB41BD6B, 0x5BE0CD19137E2179),
    ],
    np.uint64,
)
_SCHEDULE_DIGITS = (
    "0123456789abcdef ea489fd61c02b753 b8c052fdae367194 7931dcbe265a40f8 905724afe1bc683d "
    "2c6a0b834d75fe19 c51fed4a0763928b db7ec13950f4862a 6fe9b308c2d714a5 a2847615fb9e3cd0"
)
_MESSAGE_SCHEDULE = np.array([[int(digit, 16) for digit in row] for row in _SCHEDULE_DIGITS.split()])


@jit_inline
def _rotate_right(word: Any, bit_count: int) -> Any:
    return word >> np.uint64(bit_count) | word << np.uint64(64 - bit_count)


@jit_inline
def _mix_words(state: Pointer, a: int, b: int, c: int, d: int, first_word: Any, second_word: Any) -> None:
    state[a] += state[b] + first_word
    state[d] = _rotate_right(state[d] ^ state[a], 32)
    state[c] += state[d]
    state[b] = _rotate_right(state[b] ^ state[c], 24)
    state[a] += state[b] + second_word
    state[d] = _rotate_right(state[d] ^ state[a], 16)
    state[c] += state[d]
    state[b] = _rotate_right(state[b] ^ state[c], 63)


@jit_inline
def _hash_block(message: Pointer, byte_count: int) -> Any:
    """Return the first word of the digest of a message that fits in one block."""
    state = allocate_on_stack(_BLOCK_WORDS, _WORD_TAG)
    for index in range(_BLOCK_WORDS):
        state[index] = _INITIAL_STATE[index % 8]
    state[0] ^= _PARAMETER_WORD
    state[12] ^= np.uint64(byte_count)
    state[14] = ~state[14]
    for round_index in range(_ROUND_COUNT):
        for step in range(8):  # four columns, then four diagonals
            column = step % 4
            shift = step // 4
            first_word = message[_MESSAGE_SCHEDULE[round_index % 10, 2 * step]]
            second_word = message[_MESSAGE_SCHEDULE[round_index % 10, 2 * step + 1]]
            b = 4 + (column + shift) % 4
            c = 8 + (column + 2 * shift) % 4
            d = 12 + (column + 3 * shift) % 4
            _mix_words(state, column, b, c, d, first_word, second_word)
    return _INITIAL_STATE[0] ^ _PARAMETER_WORD ^ state[0] ^ state[8]


@jit_entry_point
def hash_positions(prefixes: Any, prefix_lens: Any, indices: Any, positions: Any, digests: Any) -> None:
    """Fill `digests` [rows] for the rows `indices` of `prefixes`, which is uint64 [sequences, 16], zero-padded text."""
    message = allocate_on_stack(_BLOCK_WORDS, _WORD_TAG)
    text = cast_pointer(message, _BYTE_TAG)
    for row in range(len(indices)):
        for word_index in range(_BLOCK_WORDS):
            message[word_index] = prefixes[indices[row], word_index]
        byte_count = prefix_lens[indices[row]]
        divisor = 1
        while divisor * 10 <= positions[row]:
            divisor *= 10
        while divisor:
            text[byte_count] = np.uint8(48 + positions[row] // divisor % 10)
            byte_count += 1
            divisor //= 10
        digests[row] = _hash_block(message, byte_count)
