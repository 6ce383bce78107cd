"""How sim's ranks, all on one machine, exchange data and find out that they disagree.

Two processes share one connection for all their groups, and each sends its collectives in launch order.
So the next message from a peer is either for the collective that this process is at, or proof of a mistake.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import os
import secrets
import threading
import time
from multiprocessing import AuthenticationError, connection
from typing import Any, NamedTuple

import torch.distributed as dist

from offload_sim import _native

_PROBE_SECONDS = 0.2


class Members(NamedTuple):
    key: str  # the same on all ranks, and never used again
    addresses: list[str]
    ranks: list[int]  # in the default group


@dataclasses.dataclass(frozen=True)
class Header:
    group_key: str
    sequence_number: int
    description: str


class ClosedError(RuntimeError):
    """These groups cannot go on. A rank that meets this error closes them all, and so passes it on."""

    def __init__(self, reason: str, *group_keys: str) -> None:
        super().__init__(reason)
        self.group_keys = group_keys


class _Probe(NamedTuple):
    """Passed along from each process to those that it waits for. If it comes back, they are deadlocked."""

    origin: Header
    awaited: Header
    path: dict[str, tuple[str, Header]]  # by address: who waits, and in what


class Mirror:
    """For hollow sim: peers that need not exist, because they do just what this process does."""

    def join(self, store: dist.Store, rank: int, ranks: list[int], timeout: float) -> Members:
        return Members("", [], ranks)

    def exchange(self, members: Members, header: Header, payload: Any, timeout: float) -> list[Any]:
        return [payload] * len(members.ranks)

    def check_open(self, group_key: str) -> None:
        pass

    def close(self, reason: str, *group_keys: str) -> None:
        pass


class Peers:
    def __init__(self) -> None:
        self.address = f"\0offload-sim-{secrets.token_hex(16)}"
        self._authkey = secrets.token_bytes(16)
        self._listener = connection.Listener(self.address, backlog=64, authkey=self._authkey)
        self._changed = threading.Condition()
        self._links: dict[str, tuple[connection.Connection, threading.Lock]] = {}
        self._inbox: dict[str, collections.deque[tuple[Header, Any]]] = collections.defaultdict(
            collections.deque
        )
        self._probes: collections.deque[_Probe] = collections.deque(maxlen=64)
        self._sent: dict[str, int] = {}
        self._dead: set[str] = set()
        # Why a process closed a group, as the arguments of a ClosedError, by its address and the group's key.
        self._closed: dict[tuple[str, str], tuple[str, ...]] = {}
        threading.Thread(target=self._accept, name="sim listener", daemon=True).start()
        os.register_at_fork(after_in_child=self._disown)

    def join(self, store: dist.Store, rank: int, ranks: list[int], timeout: float) -> Members:
        # torchrun's store outlives a default group, and the next one gets the same prefix.
        generation = store.add(f"joined/{rank}", 1)
        store.set(f"{generation}/{rank}", f"{self.address[1:]} {self._authkey.hex()} {secrets.token_hex(16)}")
        cards = [store.get(f"{generation}/{peer}").decode().split() for peer in range(len(ranks))]
        addresses = [f"\0{address}" for address, _, _ in cards]
        # Only now may the rank that hosts the store go on, and perhaps exit.
        store.set(f"{generation}/{rank}/read", "")
        if rank == 0:
            store.wait([f"{generation}/{peer}/read" for peer in range(len(ranks))])
        for address, (_, authkey, _) in zip(addresses[:rank], cards, strict=False):
            if address not in self._links:
                link = connection.Client(address, authkey=bytes.fromhex(authkey))
                link.send(self.address)
                self._add_link(address, link)
        with self._changed:
            if not self._changed.wait_for(lambda: {self.address, *self._links} >= set(addresses), timeout):
                raise RuntimeError("sim: the other ranks did not connect; they must all run on one machine")
        return Members(cards[0][2], addresses, ranks)

    def exchange(self, members: Members, header: Header, payload: Any, timeout: float) -> list[Any]:
        """Every member's payload. One thread calls this, in launch order."""
        self.check_open(members.key, *members.addresses)
        received = {self.address: payload}
        self._sent[members.key] = header.sequence_number
        for address in members.addresses:
            self._send(address, "data", (header, payload))
        rank_of = dict(zip(members.addresses, members.ranks, strict=True))
        me = f"rank {rank_of[self.address]}"
        began = probed = time.monotonic()
        while True:
            with self._changed:
                for address in rank_of.keys() - received.keys():
                    if message := self._take(address, header, me, f"rank {rank_of[address]}"):
                        received[address] = message[1]
                missing = [address for address in rank_of if address not in received]
                if not missing:
                    return [received[address] for address in members.addresses]
                self.check_open(members.key)
                if time.monotonic() - began > timeout:
                    raise RuntimeError(
                        f"{me} timed out after {timeout:g} s: "
                        f"ranks {[rank_of[address] for address in missing]} did not launch {header.description}"
                    )
                probes = [self._probes.popleft() for _ in range(len(self._probes))]
                if not probes:
                    self._changed.wait(_PROBE_SECONDS)
            if time.monotonic() - probed >= _PROBE_SECONDS:
                probed = time.monotonic()
                self._pass_on(_Probe(header, header, {}), header, me, missing)
            for probe in probes:
                if self._sent.get(probe.awaited.group_key, 0) < probe.awaited.sequence_number:
                    self._pass_on(probe, header, me, missing)

    def _take(self, address: str, header: Header, me: str, peer: str) -> tuple[Header, Any] | None:
        inbox = self._inbox[address]
        while inbox:
            if inbox[0][0] == header:
                return inbox.popleft()
            key = inbox[0][0].group_key
            if (self.address, key) not in self._closed and (address, key) not in self._closed:
                break
            inbox.popleft()
        self.check_open(header.group_key, address)
        if inbox:
            theirs = inbox[0][0]
            fault = "do not match" if theirs.group_key == header.group_key else "are in different orders"
            reason = (
                f"the ranks' collectives {fault}: {me} launched {header.description}, "
                f"but {peer} launched {theirs.description}"
            )
            raise ClosedError(reason, header.group_key, theirs.group_key)
        if address in self._dead:
            raise RuntimeError(f"{peer} exited without launching {header.description}")
        return None

    def _pass_on(self, probe: _Probe, header: Header, me: str, missing: list[str]) -> None:
        if self.address not in probe.path:
            path = {**probe.path, self.address: (me, header)}
            for address in missing:
                self._send(address, "probe", _Probe(probe.origin, header, path))
        elif next(iter(probe.path)) == self.address and probe.origin == header:
            waits = "; ".join(f"{who} waits in {what.description}" for who, what in probe.path.values())
            keys = [what.group_key for _, what in probe.path.values()]
            raise ClosedError(f"the ranks' collectives are in different orders: {waits}", *keys)

    def check_open(self, group_key: str, *elsewhere: str) -> None:
        for address in (self.address, *elsewhere):
            if why := self._closed.get((address, group_key)):
                raise ClosedError(*why)

    def close(self, reason: str, *group_keys: str) -> None:
        """Fail whatever needs this process in those groups, here and on the other ranks."""
        if not all((self.address, key) in self._closed for key in group_keys):
            self._note_closed(self.address, reason, *group_keys)
            for address in list(self._links):
                self._send(address, "closed", (reason, *group_keys))

    def _note_closed(self, address: str, reason: str, *group_keys: str) -> None:
        with self._changed:
            for key in group_keys:
                self._closed.setdefault((address, key), (reason, *group_keys))
            self._changed.notify_all()

    def _send(self, address: str, kind: str, body: Any) -> None:
        if address != self.address:
            link, lock = self._links[address]
            # The reader reports a dead peer.
            with lock, contextlib.suppress(OSError):
                link.send((kind, body))

    def _accept(self) -> None:
        while True:
            with contextlib.suppress(AuthenticationError, ConnectionError, EOFError):
                link = self._listener.accept()
                self._add_link(link.recv(), link)

    def _add_link(self, address: str, link: connection.Connection) -> None:
        with self._changed:
            self._links[address] = link, threading.Lock()
            self._changed.notify_all()
        threading.Thread(target=self._read, args=(address, link), name="sim reader", daemon=True).start()

    def _read(self, address: str, link: connection.Connection) -> None:
        _native.never_block()
        while address not in self._dead:
            try:
                kind, body = link.recv()
            except (EOFError, OSError):
                kind, body = "dead", None
            with self._changed:
                if kind == "data":
                    self._inbox[address].append(body)
                elif kind == "probe":
                    self._probes.append(body)
                elif kind == "closed":
                    self._note_closed(address, *body)
                else:
                    self._dead.add(address)
                self._changed.notify_all()

    def _disown(self) -> None:
        """Or a data loader's worker would hide its parent's death."""
        for link, _ in self._links.values():
            link.close()
