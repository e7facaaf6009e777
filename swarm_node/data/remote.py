"""Download prepared shards over HTTP. Volunteers do this, so it needs only the standard library."""

import http.client
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from swarm_node.blobs import Blob, describe_file
from swarm_node.errors import BadData

TIMEOUT_SECONDS = 30.0
SLOWEST_BYTES_PER_SECOND = 16_000


def download_shard(url: str, blob: Blob, to: Path) -> None:
    """Saves `url/<digest>` as `to`, whole and verified or not at all. Blocks. Raises BadData or OSError."""
    with tempfile.TemporaryDirectory(dir=to.parent, prefix=".download-") as folder:
        partial = Path(folder) / "shard"
        with partial.open("wb") as file:
            file.writelines(fetch(f"{url.rstrip('/')}/{blob.digest}", blob.size))
        if describe_file(partial) != blob:
            raise BadData(f"shard {blob.digest} from {url} does not match its digest")
        partial.replace(to)


def fetch(url: str, limit: int) -> Iterator[bytes]:
    """The body at `url`. Raises BadData if it exceeds `limit` bytes, and OSError if it fails, stalls or trickles."""
    if not url.lower().startswith(("http://", "https://")):
        raise BadData(f"{url} is not an http or https URL")
    start = time.monotonic()
    received = 0
    try:
        request = urllib.request.Request(url, headers={"User-Agent": "swarm-node"})
        with _opener().open(request, timeout=TIMEOUT_SECONDS) as response:
            while chunk := response.read1(1 << 16):
                received += len(chunk)
                if received > limit:
                    raise BadData(f"{url} is longer than {limit:,} bytes")
                if time.monotonic() - start > TIMEOUT_SECONDS + received / SLOWEST_BYTES_PER_SECOND:
                    raise TimeoutError(f"{url} is too slow")
                yield chunk
    except (http.client.HTTPException, ValueError) as error:
        raise OSError(f"{url}: {error!r}") from error


class _Redirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, req: Any, fp: Any, *args: Any, **kwargs: Any) -> urllib.request.Request | None:
        fp.close()  # else urllib reads the redirect's own body, with no bound
        return super().redirect_request(req, fp, *args, **kwargs)


def _opener() -> urllib.request.OpenerDirector:
    """urllib's default opener would also follow a redirect to FTP."""
    opener = urllib.request.OpenerDirector()
    for handler in (
        urllib.request.ProxyHandler(),
        urllib.request.UnknownHandler(),
        urllib.request.HTTPHandler(),
        urllib.request.HTTPSHandler(),
        _Redirects(),
        urllib.request.HTTPDefaultErrorHandler(),
        urllib.request.HTTPErrorProcessor(),
    ):
        opener.add_handler(handler)
    return opener
