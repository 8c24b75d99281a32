"""The cache's second level: a Redis server that a team shares.

A value is an HMAC of the entry's name and contents, and then the contents. So the server is not trusted.
"""

import functools
import hmac
import os
import threading
import time
from concurrent.futures import Future
from typing import Any

from foregrad.native import trouble

PREFIX = "foregrad:cache:"
LIFETIME = 30 * 24 * 3600  # seconds
PATIENCE = 2.0  # seconds of delay, in one request or added up over several, after which the server is given up
PROMPT = 0.2  # seconds: a request that is quicker than building a kernel is no delay

_SIGNATURE_BYTES = 32


class Unavailable(Exception):
    """Redis cannot be used. The text never quotes the URL or redis-py's errors, which may hold the password."""


class Refused(Unavailable):
    """The server works, but does not allow the command."""


def read(name: str) -> bytes | None:
    if not (server := configured()) or not server.readable:
        return None
    try:
        value = server.request("get", team_prefix() + name)
    except Unavailable as error:
        server.give_up(error)
        return None
    if not isinstance(value, bytes):
        return None
    signature, data = value[:_SIGNATURE_BYTES], value[_SIGNATURE_BYTES:]
    if hmac.compare_digest(signature, _sign(name, data)):
        return data
    trouble.report(f"The Redis entry {name} is damaged or was not signed with FOREGRAD_REDIS_KEY, and is ignored.")
    return None


def write(name: str, data: bytes) -> None:
    if not (server := configured()) or not server.writable:
        return
    try:
        server.request("set", team_prefix() + name, _sign(name, data) + data, ex=LIFETIME)
    except Refused as error:  # a replica, a full server or a user who may only read
        server.writable = False
        trouble.report(f"{error} foregrad stores nothing more there.")
    except Unavailable as error:
        server.give_up(error)


def configured() -> "Server | None":
    url = os.environ.get("FOREGRAD_REDIS_URL")
    return _servers.setdefault(url, Server(url)) if url else None


def team_prefix() -> str:
    """Each secret has its own names, so that a process with a mistyped one cannot overwrite the team's entries."""
    return f"{PREFIX}{_sign('', b'').hex()[:16]}:"


def _sign(name: str, data: bytes) -> bytes:
    if not (secret := os.environ.get("FOREGRAD_REDIS_KEY")):
        raise Unavailable(
            "FOREGRAD_REDIS_URL is set but FOREGRAD_REDIS_KEY is not. Cache entries hold code, so set it to a secret "
            "that your team shares, such as the output of `openssl rand -hex 32`."
        )
    return hmac.digest(os.fsencode(secret), name.encode() + b"\0" + data, "sha256")


class Server:
    """A client whose requests end in time, and what this process has learnt about its server."""

    def __init__(self, url: str) -> None:
        self.readable = self.writable = True
        self._url = url
        self._delay = 0.0
        self._last_reply = 0.0

    def request(self, command: str, *args: Any, **kwargs: Any) -> Any:
        """Calls the client's method named `command`. Raises `Unavailable` for whatever goes wrong."""
        method = getattr(self._client, command)
        reply: Future[Any] = Future()

        def run() -> None:
            try:
                reply.set_result(method(*args, **kwargs))
            except Exception as error:
                reply.set_exception(error)

        start = time.monotonic()
        try:
            # A socket's timeout covers neither name lookup nor a reply that drips, and exit must not wait for either.
            threading.Thread(target=run, name="foregrad-redis", daemon=True).start()
            result = reply.result(timeout=PATIENCE + PROMPT - self._delay)
        except Exception as error:
            raise _explain(error) from None
        now = time.monotonic()
        waited = now - max(start, self._last_reply)  # requests that overlap wait together
        self._delay, self._last_reply = min(max(self._delay + waited - PROMPT, 0), PATIENCE), now
        return result

    def give_up(self, error: Unavailable) -> None:
        self.readable = self.writable = False
        trouble.report(f"{error} foregrad goes on without Redis.")

    def keys(self, prefix: str) -> list[bytes]:
        """Asks page by page, as a large server needs longer than one request may take."""
        found: set[bytes] = set()
        cursor = 0
        while True:
            cursor, page = self.request("scan", cursor, match=f"{prefix}*", count=1000)
            found.update(page)
            if not cursor:
                return list(found)

    def clear(self) -> int:
        keys = self.keys(PREFIX)
        for start in range(0, len(keys), 1000):
            self.request("unlink", *keys[start : start + 1000])
        return len(keys)

    @functools.cached_property
    def _client(self) -> Any:
        try:
            import redis

            return redis.Redis.from_url(self._url, socket_timeout=PATIENCE + PROMPT)
        except ImportError:
            raise Unavailable("FOREGRAD_REDIS_URL needs the redis package: pip install 'foregrad[redis]'.") from None
        except Exception:
            raise Unavailable("FOREGRAD_REDIS_URL is not of the form redis://[user:password@]host:port/db.") from None


def _explain(error: Exception) -> Unavailable:
    import redis

    server = "The server at FOREGRAD_REDIS_URL"
    if isinstance(error, TimeoutError | redis.TimeoutError):
        return Unavailable(f"{server} answers too slowly or not at all.")
    if isinstance(error, redis.AuthenticationError):
        return Unavailable(f"{server} wants another user name or password.")
    if isinstance(error, redis.ResponseError):
        return Refused(f"{server} refused a command ({type(error).__name__}).")
    return Unavailable(f"{server} cannot be reached ({type(error).__name__}).")


_servers: dict[str, Server] = {}
