"""Where the dashboard listens. It imports nothing heavy, so that a bad port is reported at once."""

import errno
import re
import socket
from dataclasses import dataclass

from swarm_node.errors import UserError
from swarm_node.text import printable

_FORM = re.compile(r"(?:(?:\[(?P<v6>[0-9a-fA-F:.]+)\]|(?P<host>[\w.-]+)):)?(?P<port>\d{1,5})", re.ASCII)


@dataclass(frozen=True)
class Endpoint:
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Endpoint":
        match = _FORM.fullmatch(text.strip())
        if not match or not 0 < int(match["port"]) < 1 << 16:
            raise UserError(
                f"--dashboard {printable(text)!r} is not [HOST:]PORT. "
                "Give a port from 1 to 65535, such as 8080, or 0.0.0.0:8080 to let others see it."
            )
        return cls(match["v6"] or match["host"] or "127.0.0.1", int(match["port"]))

    @property
    def url(self) -> str:
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)
        return f"http://{f'[{host}]' if ':' in host else host}:{self.port}/"

    def listen(self) -> socket.socket:
        family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
        try:
            return socket.create_server((self.host, self.port), family=family)
        except (OSError, TypeError) as error:  # TypeError: a name that IDNA cannot encode
            code = getattr(error, "errno", None)
            if code == errno.EADDRINUSE:
                problem = f"port {self.port} is in use. Stop what uses it, or choose another"
            elif code == errno.EACCES:
                problem = f"this user may not open port {self.port}. Choose one above 1023"
            else:
                problem = f"{self.host} is not an address of this machine. Give one that is, or only the port"
            raise UserError(f"Cannot serve the dashboard: {problem}.") from error
