"""A list of records in memory that the agent owns, shared by all of its ranks and their children.

A record has a kind, a key and some bytes, and the first record of a kind and a key stands for good.
Any process may be killed or frozen at any time, so there is no lock. Each record is appended with
one write as a line of its own, and a line that lacks its last character is ignored.
"""

from __future__ import annotations

import binascii
import os

# Set by the agent. See worker/agent/kept_sources.h.
VARIABLE = "ROLLCALL_KEPT_SOURCES"
# Processes that append at the same moment can pass it by one record each.
MOST_BYTES = 64 << 20
END = b"."


class Store:
    def __init__(self, path: str, most_bytes: int | None = None) -> None:
        """The file is opened anew for each use, since a program may close any descriptor."""
        self._path, self._most_bytes = path, most_bytes
        # Where each record's encoded bytes are: their offset and their length.
        self._index: dict[tuple[str, str], tuple[int, int]] = {}
        # The index covers the file up to here.
        self._indexed = 0
        self.refresh()

    def refresh(self) -> None:
        """Takes in what other processes have added."""
        offset = self._indexed
        if os.stat(self._path).st_size == offset:
            return
        with open(self._path, "rb") as file:
            file.seek(offset)
            for line in file:
                record = line.rstrip(b"\n")
                if record.endswith(END):
                    kind, key, data, _ = record.split(b" ")
                    name = kind.decode(), os.fsdecode(binascii.unhexlify(key))
                    self._index.setdefault(name, (offset + len(kind) + len(key) + 2, len(data)))
                elif record == line:
                    # Its writer may still be at work.
                    break
                offset += len(line)
        self._indexed = offset

    @property
    def size(self) -> int:
        return self._indexed

    def has(self, kind: str, key: str) -> bool:
        return (kind, key) in self._index

    def get(self, kind: str, key: str) -> bytes | None:
        if not self.has(kind, key):
            return None
        offset, length = self._index[kind, key]
        with open(self._path, "rb", buffering=0) as file:
            return binascii.a2b_base64(os.pread(file.fileno(), length, offset))

    def add(self, kind: str, key: str, data: bytes = b"") -> bool:
        """Does nothing if there is such a record. False if there is none, and no room for it."""
        self.refresh()
        if self.has(kind, key):
            return True
        name = binascii.hexlify(os.fsencode(key))
        line = b" ".join((b"\n" + kind.encode(), name, binascii.b2a_base64(data)[:-1], END))
        if self.size + len(line) > (self._most_bytes or MOST_BYTES):
            return False
        with open(self._path, "ab", buffering=0) as file:
            file.write(line)
        self.refresh()
        return self.has(kind, key)

    def claim(self, kind: str, key: str) -> bool:
        """True for only one of all the calls with this kind and key, unless the store is full."""
        token = os.urandom(8)
        return not self.add(kind, key, token) or self.get(kind, key) == token
