"""A file that can be read repeatedly, and that detects any change to its content between reads."""

import hashlib
import io
import os
import zlib
from array import array
from typing import IO, Any

from orchestrator.errors import JobError

_BLOCK_BYTES = 1 << 16


class ChecksummedFile:
    """Verifies each block's checksum on every read, so no row can come from a later version of the file.

    Modification times would miss an edit within their resolution, and would abort a job after a `touch`.
    """

    def __init__(self, file: IO[bytes], name: str) -> None:
        self.name = name
        self.size_bytes = 0
        self._file = file
        self._block_checksums = array("I")
        content_hash = hashlib.sha256()
        file.seek(0)
        while block := file.read(_BLOCK_BYTES):
            content_hash.update(block)
            self._block_checksums.append(zlib.crc32(block))
            self.size_bytes += len(block)
        self.sha256 = content_hash.hexdigest()

    def open_stream(self) -> io.BufferedReader:
        """Return a new stream with an independent position."""
        return io.BufferedReader(_ChecksummedStream(self), _BLOCK_BYTES)

    def read_block(self, offset: int) -> bytes:
        """Return the bytes from `offset` to the end of the block that contains it."""
        if offset >= self.size_bytes:
            return b""
        block_index, block_offset = divmod(offset, _BLOCK_BYTES)
        descriptor = self._file.fileno()
        block = os.pread(descriptor, _BLOCK_BYTES, offset - block_offset)
        if zlib.crc32(block) != self._block_checksums[block_index] or os.fstat(descriptor).st_size != self.size_bytes:
            raise JobError(
                f"{self.name} changed while the job was reading it. Restore its content and run the job again "
                "to resume, or run the new content in another output.dir."
            )
        return block[block_offset:]


class _ChecksummedStream(io.RawIOBase):
    def __init__(self, file: ChecksummedFile) -> None:
        self._file = file
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._file.size_bytes}
        self._position = origins[whence] + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = self._file.read_block(self._position)[: len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
