"""Blobs between peers, in checked chunks. A download resumes where it stopped and draws on several holders."""

import asyncio
import errno
import os
import weakref
from collections import deque
from collections.abc import Sequence

from pydantic import Field

from swarm_node import aio
from swarm_node.blobs import CHUNK_BYTES, Blob, index_file, sha256
from swarm_node.net.rpc import Caller, CallFailed, Calls, Method, Refused
from swarm_node.net.wire import Count, Message
from swarm_node.store.blob_store import BlobStore

_DIGEST_BYTES = 32
_CHUNK_SECONDS = 60
_PIN_SECONDS = 45
# Two chunks fill a 40 Mbit/s link at 100 ms, and leave a microbatch little to queue behind.
_CHUNKS_OUTSTANDING = 2


class Read(Message):
    blob: Blob
    offset: Count = 0
    size: int = Field(0, ge=0, le=CHUNK_BYTES, description="0 asks for the digests of the chunks.")


READ = Method("read", Read, Message, "transfer", rate=2000)
READ_DELTA = Method("read-delta", Read, Message, "averaging", rate=2000)


class Unavailable(Exception):
    """No holder could supply a blob. What was downloaded of it is kept."""


class Transfer:
    def __init__(self, calls: Calls, stores: Sequence[BlobStore]) -> None:
        self.protected: set[str] = set()
        self._calls = calls
        self._stores = stores
        self._pinned: dict[str, float] = {}
        self._fetching: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()
        calls.serve(READ, self._serve)
        calls.serve(READ_DELTA, self._serve_delta)

    def pin(self, blob: Blob) -> None:
        self._pinned[blob.digest] = aio.now() + _PIN_SECONDS

    def in_use(self) -> set[str]:
        """Blobs that someone is downloading, and the `protected` ones, which must outlive their commits."""
        self._pinned = {digest: until for digest, until in self._pinned.items() if until > aio.now()}
        return self._pinned.keys() | self.protected

    async def _serve(self, caller: Caller, request: Read) -> Message:
        reply = await self._serve_delta(caller, request)
        if request.size and request.offset + request.size == request.blob.size:
            self._pinned[request.blob.digest] = aio.now() + _PIN_SECONDS / 4
        else:
            self.pin(request.blob)
        return reply

    async def _serve_delta(self, caller: Caller, request: Read) -> Message:
        store = next((store for store in self._stores if store.has(request.blob)), None)
        if store is None or request.offset + request.size > request.blob.size:
            raise Refused("it does not hold that")
        if request.size == 0:
            return Message(payload=await asyncio.to_thread(store.index, request.blob))
        return Message(payload=store.read(request.blob, request.offset, request.size))

    async def read_range(self, peer: str, blob: Blob, start: int, stop: int) -> bytearray:
        """Part of a delta, straight from its author, whose stream is all that vouches for it."""
        data = bytearray(stop - start)
        offsets = deque(range(start, stop, CHUNK_BYTES))

        async def work() -> None:
            while offsets:
                offset = offsets.popleft()
                size = min(CHUNK_BYTES, stop - offset)
                data[offset - start : offset - start + size] = await self._read(peer, READ_DELTA, blob, offset, size)

        await aio.every(work() for _ in range(min(_CHUNKS_OUTSTANDING, len(offsets))))
        return data

    async def _read(self, peer: str, method: Method[Read, Message], blob: Blob, offset: int, size: int) -> bytes:
        expected = size or blob.chunks * _DIGEST_BYTES
        seconds = _CHUNK_SECONDS + (0 if size else blob.size / 20e6)  # the holder may have to hash the file first
        reply = await self._calls.call(peer, method, Read(blob=blob, offset=offset, size=size), seconds, expected)
        if len(reply.payload) != expected:
            raise CallFailed("a chunk of the wrong size")
        return reply.payload

    async def fetch(
        self,
        store: BlobStore,
        blob: Blob,
        holders: Sequence[str],
        method: Method[Read, Message] = READ,
        spread: int = 4,
    ) -> None:
        """Download from the first `spread` holders at once. Later ones stand in for those that fail."""
        async with self._fetching.setdefault(blob.digest, asyncio.Lock()):
            if store.has(blob):
                return
            spare = deque(holders)
            if blob.chunks <= 1:
                return await self._fetch_small(store, blob, spare, method)
            index = await self._fetch_index(blob, spare, method)
            path = store.partial(blob)
            path.touch()
            have = await asyncio.to_thread(index_file, path)
            missing = deque(i for i in range(blob.chunks) if _digest(have, i) != _digest(index, i))
            with path.open("r+b", buffering=0) as file:

                async def draw_from(peer: str) -> None:
                    while missing:
                        chunk = missing.popleft()
                        offset = chunk * CHUNK_BYTES
                        try:
                            data = await self._read(peer, method, blob, offset, min(CHUNK_BYTES, blob.size - offset))
                            if sha256(data) != _digest(index, chunk):
                                raise CallFailed("a chunk with the wrong hash")
                        except CallFailed:
                            missing.append(chunk)
                            failed.add(peer)
                            return
                        if os.pwrite(file.fileno(), data, offset) != len(data):
                            raise OSError(errno.ENOSPC, "No space left on device")

                failed: set[str] = set()
                while missing:
                    sources = [peer for peer in spare if peer not in failed][:spread]
                    if not sources:
                        raise Unavailable(f"nobody supplied {len(missing)} chunks of {blob.digest[:12]}")
                    await aio.every(draw_from(peer) for _ in range(_CHUNKS_OUTSTANDING) for peer in sources)
                file.truncate(blob.size)
            store.adopt(path, blob, index)

    async def _fetch_small(
        self, store: BlobStore, blob: Blob, holders: Sequence[str], method: Method[Read, Message]
    ) -> None:
        for peer in holders:
            try:
                data = await self._read(peer, method, blob, 0, blob.size)
            except CallFailed:
                continue
            if sha256(sha256(data) if data else b"").hex() == blob.digest:
                store.write([data])
                return
        raise Unavailable(f"nobody supplied {blob.digest[:12]}")

    async def _fetch_index(self, blob: Blob, holders: deque[str], method: Method[Read, Message]) -> bytes:
        while holders:
            try:
                index = await self._read(holders[0], method, blob, 0, 0)
                if sha256(index).hex() == blob.digest:
                    return index
            except CallFailed:
                pass
            holders.popleft()
        raise Unavailable(f"nobody holds {blob.digest[:12]}")


def _digest(index: bytes, chunk: int) -> bytes:
    return index[chunk * _DIGEST_BYTES : (chunk + 1) * _DIGEST_BYTES]
