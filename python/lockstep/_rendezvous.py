"""Finds the ranks through torch.distributed, and shows them to it.

Only addresses go through its store. The library then makes its own connections, which it can give
a time-out, and break off when another rank fails.
"""

import functools
import ipaddress
import itertools
import json
import os
import socket
import time
import uuid
from collections.abc import Callable
from datetime import timedelta

import torch.distributed as dist

from . import _core, _launch

_LOOPBACK = "127.0.0.1"
_exchanges = itertools.count()
# PyTorch's store serves for as long as its first owner lives.
_served: list[dist.Store] = []


def find_ranks(timeout: float) -> _core.Rendezvous:
    all_gather: Callable[[str], list[str]]
    if _launch.has_store_variables():
        store, rank, size = _connect(timeout)
        all_gather = functools.partial(_all_gather_in_store, store, rank, size, timeout)
        is_one_host = os.environ.get("LOCAL_WORLD_SIZE") == str(size)
        first_host = os.environ["MASTER_ADDR"]
    else:
        rank, size, all_gather = dist.get_rank(), dist.get_world_size(), _all_gather_in_group
        hosts = all_gather(socket.gethostname())
        is_one_host, first_host = len(set(hosts)) == 1, os.environ.get("MASTER_ADDR", hosts[0])
    address, listen_address = _addresses_towards(_LOOPBACK if is_one_host else first_host)
    return _core.Rendezvous(rank, size, address, listen_address, all_gather)


def export_variables(world: _core.World) -> None:
    """Collective. Sets those that torchrun would, with rank 0 serving the store."""
    place = b""
    if world.rank == 0:
        is_one_host = len(world.host_ranks) == world.size
        host = _LOOPBACK if is_one_host else os.environ.get("MASTER_ADDR", socket.gethostname())
        # Listening first leaves no moment in which another job could take the port.
        listener = socket.create_server((_LOOPBACK if is_one_host else "", 0), backlog=world.size)
        port = listener.getsockname()[1]
        _served.append(
            dist.TCPStore(
                host,
                port,
                is_master=True,
                wait_for_workers=False,
                multi_tenant=True,
                master_listen_fd=listener.detach(),
            )
        )
        place = f"{host} {port}".encode()
    os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"] = world.broadcast(place).decode().split()
    hosts = sorted(set(map(int, world.all_gather(b"%d" % world.host_ranks[0]))))
    os.environ.update(
        GROUP_RANK=str(hosts.index(world.host_ranks[0])),
        RANK=str(world.rank),
        WORLD_SIZE=str(world.size),
        LOCAL_RANK=str(world.host_ranks.index(world.rank)),
        LOCAL_WORLD_SIZE=str(len(world.host_ranks)),
    )


def _connect(timeout: float) -> tuple[dist.Store, int, int]:
    try:
        store, rank, size = next(dist.rendezvous("env://", timeout=timedelta(seconds=timeout)))
    except dist.DistError as error:
        raise _core.Error(f"the ranks could not meet at MASTER_ADDR: {error}") from error
    _served.append(store)
    return store, rank, size


def _addresses_towards(host: str) -> tuple[str, str]:
    """Where the other ranks reach this one, and where it listens."""
    if host in (_LOOPBACK, "localhost", "::1"):
        return _LOOPBACK, _LOOPBACK
    family, kind, _, _, target = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(target)  # This sends nothing; it only chooses the route.
        own = probe.getsockname()[0]
    # Debian gives a host's own name a loopback address. The others know its real one.
    return (host, "0.0.0.0") if ipaddress.ip_address(own).is_loopback else (own, own)


def _all_gather_in_group(text: str) -> list[str]:
    texts = [""] * dist.get_world_size()
    dist.all_gather_object(texts, text)
    return texts


def _all_gather_in_store(
    shared: dist.Store, rank: int, size: int, timeout: float, text: str
) -> list[str]:
    """The store outlives torchrun's restarts, so any key in it may be a dead process's.

    Rank 0 therefore asks under a new key, and a rank trusts only a table with its own nonce in it.
    """
    store = dist.PrefixStore(f"lockstep/{next(_exchanges)}", shared)
    own = f"{uuid.uuid4().hex} {text}"
    try:
        table = _answer(store, rank, own, timeout) if rank else _ask(store, size, own)
    except (dist.DistError, TimeoutError) as error:
        raise _core.Error(
            f"not all of the {size} ranks made their World within the time-out of {timeout:g} s"
        ) from error
    return [entry.partition(" ")[2] for entry in table]


def _ask(store: dist.Store, size: int, own: str) -> list[str]:
    question = uuid.uuid4().hex
    store.set("question", question)
    table = [own, *(store.get(f"{question}/{rank}").decode() for rank in range(1, size))]
    store.set(f"{question}/table", json.dumps(table))
    return table


def _answer(store: dist.Store, rank: int, own: str, timeout: float) -> list[str]:
    start, answered, stale = time.monotonic(), None, None
    while (waited := time.monotonic() - start) < timeout:
        question = store.get("question").decode()
        if question != answered:
            store.set(f"{question}/{rank}", own)
            answered = question
        if question != stale and store.check([f"{question}/table"]):
            table: list[str] = json.loads(store.get(f"{question}/table"))
            if own in table:
                return table
            stale = question
        time.sleep(min(0.002 + waited / 10, 1))
    raise TimeoutError
