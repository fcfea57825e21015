"""Lets an agent find its coordinator, and has each prove to the other that it belongs to the job."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import os
import socket
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from autolaunch import __version__, console, home
from autolaunch.errors import ClusterError
from autolaunch.launch import network
from autolaunch.launch.protocol.connection import TRUSTED_BYTES, Closed, ControlConnection
from autolaunch.launch.protocol.messages import Challenge, Hello, Proof, Refused, Welcome

if TYPE_CHECKING:
    from autolaunch.launch.protocol.credentials import Credentials

M = TypeVar("M")
HANDSHAKE_SECONDS = 20
SET_A_SECRET = "give every launcher the same AUTOLAUNCH_SECRET"
STUCK_HOME = "stuck home"  # the key in Hello.job for a directory that does not answer on that node
_ANOTHER_SECRET = "it has another job id or secret (--rdzv-id, AUTOLAUNCH_SECRET)"
_NOT_AUTOLAUNCH = "what listens there is not autolaunch"
_STATUS_SECONDS = 15
_STALE_SECONDS = 35  # Kubernetes' DNS keeps an answer for 30


class Invitation(NamedTuple):
    """Where the coordinator is, and what it takes to be let in."""

    hosts: tuple[str, ...]
    ports: tuple[int, ...]
    job: str
    secret: str
    timeout: float
    listening: bool  # the coordinator was started first, so waiting for it to appear is of no use
    credentials: Any = None  # the Credentials of a launcher without a `secret`; they never leave its machine


class Applicant(NamedTuple):
    """What an agent says about itself. The fields are those of Hello."""

    name: str
    node_rank: int | None = None
    nnodes: tuple[int, int] | None = None
    address: str | None = None


class Stranger(Exception):
    """The peer does not belong to this job. The text says why, and `name` is what the peer calls itself."""

    def __init__(self, reason: str, fix: str = "", name: str = "") -> None:
        super().__init__(reason)
        self.fix, self.name = fix, name


class Accepted(NamedTuple):
    hello: Hello
    is_proved: bool  # False if there is only the peer's word for its user, script and job id


def _proof(invitation: Invitation, role: str, *nonces: str) -> str:
    import hmac  # imported late because it loads OpenSSL, which a job on one machine does not need

    text = "\0".join([role, invitation.job, *nonces]).encode(errors="backslashreplace")
    return hmac.new(os.fsencode(invitation.secret), text, "sha256").hexdigest()


def _matches(proof: str, expected: str) -> bool:
    import hmac

    return hmac.compare_digest(proof.encode(errors="replace"), expected.encode())


async def _expect(connection: ControlConnection, kind: type[M]) -> M:
    if isinstance(message := (await connection.receive())[0], Refused):
        raise ClusterError(f"this node cannot join: {message.reason}", message.fix)
    if not isinstance(message, kind):
        raise Closed(_NOT_AUTOLAUNCH)
    return message


def _settled(invitation: Invitation) -> tuple[Invitation, Credentials | None]:
    """Return the invitation, and the credentials to use in place of a secret, if any.

    A slow home directory may have given the user's secret by now, and then that is used instead.
    """
    credentials: Credentials | None = invitation.credentials
    if credentials and credentials.secrets.stated:
        return invitation._replace(secret=credentials.secrets.stated), None
    return invitation, credentials


async def challenge(connection: ControlConnection, invitation: Invitation) -> Accepted | None:
    """Carry out the coordinator's side of the handshake.

    Raises Stranger for a launcher that is refused, and returns None for a peer that is not a launcher at all.
    """
    with contextlib.suppress(Closed, ClusterError, asyncio.TimeoutError):
        if connection.is_socket_pair:  # nobody else can reach a socket pair
            connection.limit = TRUSTED_BYTES
            return Accepted(await _expect(connection, Hello), True)
        connection.send(Challenge(nonce := os.urandom(16).hex()))
        hello = await asyncio.wait_for(_expect(connection, Hello), HANDSHAKE_SECONDS)
        try:
            secret, is_proved = await _common_secret(connection, invitation, hello, nonce)
        except Stranger as stranger:
            connection.send(Refused(str(stranger), stranger.fix))
            raise Stranger(str(stranger), name=hello.name) from None
        connection.limit = TRUSTED_BYTES
        connection.send(Proof(_proof(invitation._replace(secret=secret), "coordinator", nonce, hello.nonce)))
        return Accepted(hello, is_proved)
    return None


async def _common_secret(
    connection: ControlConnection, invitation: Invitation, hello: Hello, nonce: str
) -> tuple[str, bool]:
    """Return the secret that the peer has proved, which may be "", and whether its user is beyond doubt.

    Raises Stranger if the peer does not belong to this job.
    """
    invitation, credentials = _settled(invitation)

    def proves(proof: str, secret: str) -> bool:
        return _matches(proof, _proof(invitation._replace(secret=secret), "agent", nonce, hello.nonce))

    if not credentials:
        if not proves(hello.proof, invitation.secret):
            raise Stranger(_ANOTHER_SECRET)
        return invitation.secret, True
    from autolaunch.launch.protocol.credentials import is_own_user

    was_given_secret = "job id" not in hello.job
    if (was_given_secret or hello.job.get("requires")) and await credentials.reread_home():
        return await _common_secret(connection, invitation, hello, nonce)
    if was_given_secret:
        if hello.version != __version__:
            raise Stranger(f"it has autolaunch {hello.version:.20}, but the coordinator has {__version__}")
        why = "has none" if credentials.home_answered else "cannot read one, as its home directory does not answer"
        raise Stranger(f"it was given a secret, and the coordinator {why}", f"To make them one job, {SET_A_SECRET}.")
    secret = credentials.secrets.generated
    if not (secret and proves(hello.job.get("home", ""), secret)):
        secret = await credentials.open(hello.job.get("munge", ""))
        secret = secret if proves(hello.proof, secret) else ""
    is_own = bool(secret) or is_own_user(connection)
    differences = await credentials.differences(hello.job, nonce)
    if differences := list(dict.fromkeys(["user"] * (is_own is False) + differences)):
        raise Stranger(
            f"its {' and '.join(differences)} differ{'s' * (len(differences) == 1)} from the coordinator's",
            "Give each job its own port. Launchers of one job need the same --rdzv-id; if their users or scripts are "
            f"meant to differ, {SET_A_SECRET}.",
        )
    if not is_own and (required := credentials.proof_required()):
        raise Stranger(f"it did not prove {required}", f"If it belongs to this job, {SET_A_SECRET}.")
    return secret, bool(is_own)


def _hello(nonce: str, proof: str, applicant: Applicant, job: dict[str, str]) -> Hello:
    stuck = {STUCK_HOME: home.given_up()[0][:200]} if home.given_up() else {}
    return Hello(__version__, nonce, proof, *applicant, job | stuck)


async def _exchange_proofs(connection: ControlConnection, invitation: Invitation, applicant: Applicant) -> None:
    """Prove to the coordinator that this agent belongs to its job, and check its proof in return.

    Raises Stranger if either side refuses the other.
    """
    invitation, credentials = _settled(invitation)
    theirs, ours = (await _expect(connection, Challenge)).nonce, os.urandom(16).hex()

    def proof(role: str, secret: str) -> str:
        return _proof(invitation._replace(secret=secret), role, theirs, ours)

    secrets, job = [invitation.secret], {}
    if credentials:
        key, generated = os.urandom(32).hex(), credentials.secrets.generated
        secrets = [key, generated]
        job = credentials.digests(theirs) | {"munge": await credentials.seal(key), "home": proof("agent", generated)}
        job["requires"] = credentials.proof_required()
    connection.send(_hello(ours, proof("agent", secrets[0]), applicant, job))
    if isinstance(reply := (await connection.receive())[0], Refused):  # our coordinator may be on the next port
        raise Stranger(f"this launcher was refused, because {reply.reason:.300}", reply.fix[:300])
    if not isinstance(reply, Proof):
        raise Closed(_NOT_AUTOLAUNCH)
    if any(_matches(reply.proof, proof("coordinator", secret)) for secret in secrets if secret):
        return
    if not (credentials and _matches(reply.proof, proof("coordinator", ""))):
        raise Stranger(_ANOTHER_SECRET)
    from autolaunch.launch.protocol.credentials import is_own_user

    if (is_own := is_own_user(connection)) is False:
        raise Stranger("it belongs to another user", "Give each job its own port.")
    if not is_own and (required := credentials.proof_required()):
        raise Stranger(f"it did not prove {required}", f"If it belongs to this job, {SET_A_SECRET}.")


async def introduce(connection: ControlConnection, invitation: Invitation, applicant: Applicant) -> Welcome:
    """Carry out the agent's side of the handshake, and return the coordinator's welcome."""
    if connection.is_socket_pair:
        connection.send(_hello("", "", applicant, {}))
    else:
        await _exchange_proofs(connection, invitation, applicant)
    connection.limit = TRUSTED_BYTES
    return await _expect(connection, Welcome)


async def join(invitation: Invitation, applicant: Applicant) -> tuple[ControlConnection, Welcome]:
    """Try the coordinator's addresses until one lets us in."""
    joined = await _search(invitation, lambda connection: introduce(connection, invitation, applicant))
    assert joined
    return joined


async def listen_or_find_coordinator(invitation: Invitation, is_host: bool) -> socket.socket | None:
    """Return the coordinator's socket if this launcher gets the port, or None if another launcher is to coordinate.

    It may have the port if the coordinator's name leads to this machine, or with `is_host`. It then tries until the
    job's coordinator answers, since whatever holds the port may be something else, and let go of it.
    """
    listener = None

    def take_port(host: str, addresses: list[str]) -> bool:
        nonlocal listener
        if is_host or network.is_this_machine(host, addresses):
            listener = network.listen("", invitation.ports)
        return listener is not None

    host = invitation.hosts[0]
    if not (is_host or network.is_name(host) or network.is_this_machine(host, [host])):
        return None
    if found := await _search(invitation, lambda line: _exchange_proofs(line, invitation, Applicant("")), take_port):
        found[0].close()
        await found[0].gone
    return listener


async def _search(
    invitation: Invitation,
    greet: Callable[[ControlConnection], Awaitable[M]],
    take_port: Callable[[str, list[str]], bool] | None = None,
) -> tuple[ControlConnection, M] | None:
    """Try the coordinator's addresses until `greet` succeeds, and return the connection and the result of `greet`.

    Returns None as soon as `take_port` succeeds, which is given the coordinator's name and addresses. Names are
    resolved afresh in each turn, because they may appear late or be stale.
    """
    loop = asyncio.get_running_loop()
    began = told = loop.time()
    where = f"{invitation.hosts[0]}:{invitation.ports[0]}"
    may_be_stale = network.is_name(invitation.hosts[0]) and not network.is_loopback(invitation.hosts[0])
    for turn in itertools.count():
        problems: list[Exception] = []
        patience = min(2 + 2 * turn, 10)
        for host in invitation.hosts:
            addresses = await network.look_up(host, 3 * patience)
            if take_port and take_port(host, addresses):
                return None
            if not addresses:
                problems.append(Closed(network.UNRESOLVED))
            for port, address in itertools.product(invitation.ports, addresses):
                connection = None
                try:
                    connecting = loop.create_connection(ControlConnection, address, port)
                    connection = (await asyncio.wait_for(connecting, patience))[1]
                    return connection, await asyncio.wait_for(greet(connection), HANDSHAKE_SECONDS)
                except (OSError, asyncio.TimeoutError, Closed, Stranger) as problem:
                    problems.append(problem)
                    if connection:
                        connection.close()
        strangers = [problem for problem in problems if isinstance(problem, Stranger)]
        if strangers and invitation.credentials and await invitation.credentials.reread_home():
            continue
        first = (strangers or problems)[0]
        why = str(first) if isinstance(first, Stranger | Closed) else network.explain(first)
        waited = loop.time() - began
        departed = invitation.listening and turn and isinstance(problems[0], ConnectionRefusedError)
        taken = len(strangers) >= len(invitation.hosts) * len(invitation.ports)  # every port, by another job
        if waited >= invitation.timeout or ((departed or taken) and (waited >= _STALE_SECONDS or not may_be_stale)):
            break
        if loop.time() - told >= _STATUS_SECONDS or (told == began and (waited > 5 or taken)):
            told = loop.time()
            console.note(f"waiting for the coordinator at {where}, {waited:.0f} s so far: {why}")
        await asyncio.sleep(min(0.05 * 1.5 ** min(turn, 10), 1))
    fix = "Check that the first node's launcher runs, with the same options, and that no firewall is in between."
    if why == network.UNRESOLVED:
        fix = "Check its spelling, or give an address. To wait longer, give --rdzv-conf join_timeout=SECONDS."
    if isinstance(first, Stranger):
        fix = first.fix or fix
        if invitation.credentials and not invitation.credentials.home_answered:
            why += "; this node's home directory does not answer, so no secret could be read there"
    raise ClusterError(f"could not join the coordinator at {where} in {waited:.0f} s: {why}", fix)
