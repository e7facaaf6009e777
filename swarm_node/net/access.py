"""Who may take part: the signed run, the organiser's orders, and invitations. No check needs a server."""

import base64
import functools
import time
from dataclasses import dataclass
from typing import Literal

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from pydantic import Field

from swarm_node.blobs import sha256
from swarm_node.config.amendment import Amendment
from swarm_node.config.run import Run
from swarm_node.errors import BadData, UserError
from swarm_node.net.identity import Identity, Signed
from swarm_node.net.wire import Count, PeerId, Record, pack, unpack

MAX_RUN_BYTES = 64 << 20
MAX_ORDERS_BYTES = MAX_RUN_BYTES  # amendments list the shards that they add


@dataclass(frozen=True)
class Charter:
    """A run with its organiser's signature. The signed bytes are kept as they are, so the id never changes."""

    signed: Signed
    run: Run
    id: str
    organiser: str

    @classmethod
    def sign(cls, run: Run, identity: Identity) -> "Charter":
        return cls.open(identity.sign("run", run.model_dump_json().encode()).pack())

    @classmethod
    def open(cls, data: bytes) -> "Charter":
        signed = Signed.unpack(data)
        organiser = signed.signer("run")
        try:
            run = Run.model_validate_json(signed.body)
        except ValueError as error:
            raise BadData("the run is malformed, or was made by a newer release of swarm-node") from error
        return cls(signed, run, sha256(signed.key + signed.body).hex()[:32], organiser)


class Orders(Record):
    """What the organiser has decided since the start. The highest sequence number holds."""

    format: Literal[1, 2] = Field(description="2 once it has amendments or recoveries, which a reader of 1 would drop.")
    run: str
    sequence: Count = 0
    state: Literal["train", "pause", "stop"] = "train"
    era: Count = Field(0, description="Raised by a rollback. Commits of later eras outrank all earlier ones.")
    rollback_to: str | None = None
    banned: list[PeerId] = []
    revoked: list[str] = []
    amendments: list[Amendment] = []
    recoveries: Count = Field(0, description="The rollbacks that the first seed has ordered by itself.")


class _Invitation(Record):
    format: Literal[1]
    run: str
    expires: int
    key: bytes = Field(min_length=32, max_length=32)


class _Pass(Record):
    """An invitation and the organiser's signature, with its secret (a token) or a proof of it (a credential)."""

    invitation: bytes
    signature: bytes
    secret: bytes = b""
    proof: bytes = b""


def make_token(charter: Charter, identity: Identity, seconds: float) -> str:
    secret = Ed25519PrivateKey.generate()
    key = secret.public_key().public_bytes_raw()
    invitation = pack(_Invitation(format=1, run=charter.id, expires=int(time.time() + seconds), key=key))
    signature = identity.sign("invitation", invitation).signature
    token = _Pass(invitation=invitation, signature=signature, secret=secret.private_bytes_raw())
    return base64.urlsafe_b64encode(pack(token)).decode()


def _open_token(token: str) -> tuple[_Pass, _Invitation, Ed25519PrivateKey]:
    try:
        opened = unpack(_Pass, base64.urlsafe_b64decode("".join(token[:4000].split())))
        return opened, unpack(_Invitation, opened.invitation), Ed25519PrivateKey.from_private_bytes(opened.secret)
    except (ValueError, BadData) as error:
        raise UserError("That is not an invitation. Copy the whole token that `swarm-node invite` printed.") from error


def token_id(token: str) -> str:
    return _open_token(token)[1].key.hex()[:16]


class Access:
    """The gate of every stream. Until it is given the charter it lets everyone in, and serves nothing."""

    def __init__(self, peer: str, run: str | None = None, token: str | None = None) -> None:
        self.run = run or ""
        self.charter: Charter | None = None
        self.orders = Orders(format=1, run="")
        self.signed_orders = b""
        self.credential: bytes | None = None
        self._invitation = functools.lru_cache(4096)(self._verify)
        if token:
            # Peers show a signature of their own id, never the secret, so nobody can reuse another's credential.
            opened, _, secret = _open_token(token)
            proof = secret.sign(peer.encode())
            self.credential = pack(_Pass(invitation=opened.invitation, signature=opened.signature, proof=proof))

    def adopt(self, charter: Charter) -> None:
        self.charter, self.run = charter, charter.id

    def obey(self, data: bytes) -> bool:
        """Take signed orders if they are newer than ours."""
        signed = Signed.unpack(data)
        orders = unpack(Orders, signed.body)
        if not self.charter or signed.signer("orders") != self.charter.organiser or orders.run != self.run:
            raise BadData("the orders are not the organiser's")
        if orders.sequence <= self.orders.sequence:
            return False
        self.orders, self.signed_orders = orders, data
        return True

    def refusal(self, peer: str, credential: bytes | None) -> str | None:
        if self.charter is None or peer == self.charter.organiser:
            return None
        if peer in self.orders.banned:
            return "the organiser has banned this peer"
        if self.charter.run.config.access == "open":
            return None
        if credential is None:
            return "this run is by invitation; ask the organiser for a token and give it with --invite"
        invitation = self._invitation(peer, credential)
        if invitation is None:
            return "the invitation is not for this run; ask the organiser for a new one"
        if invitation.key.hex()[:16] in self.orders.revoked:
            return "the organiser has revoked this invitation"
        if invitation.expires < time.time():
            return "the invitation has expired; ask the organiser for a new one"
        return None

    def _verify(self, peer: str, credential: bytes) -> _Invitation | None:
        assert self.charter
        try:
            shown = unpack(_Pass, credential)
            invitation = unpack(_Invitation, shown.invitation)
            Signed(key=self.charter.signed.key, body=shown.invitation, signature=shown.signature).signer("invitation")
            Ed25519PublicKey.from_public_bytes(invitation.key).verify(shown.proof, peer.encode())
        except (BadData, InvalidSignature, ValueError):
            return None
        return invitation if invitation.run == self.run else None
