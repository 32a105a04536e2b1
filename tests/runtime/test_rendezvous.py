"""The port at which launched ranks meet, and the messages that follow."""

import dataclasses
import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from conformance import Refused
from conformance._core.errors import CannotJudge
from conformance._runtime import launcher, rendezvous
from conformance._runtime.worker.channel import Channel

TARGET = "torch_dynamic"


@pytest.fixture
def launch(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv(rendezvous.SECRET_VARIABLE, raising=False)
    with socket.create_server(("127.0.0.1", 0)) as free:
        return launcher.Launch(0, 0, 2, "127.0.0.1", free.getsockname()[1])


@pytest.fixture
def threads():
    with ThreadPoolExecutor(1) as threads:
        yield threads


def join(launch, target=TARGET):
    return rendezvous.join(dataclasses.replace(launch, rank=1), target, 30)


def secret_in(home):
    while not (found := [x for x in home.rglob("ranks-*") if x.stat().st_size]):
        time.sleep(0.01)
    return found[0]


def meet(launch, gathered):
    with join(launch) as mine, gathered.result()[0] as theirs:
        mine.sendall(b"!")
        assert theirs.recv(1) == b"!"


def test_each_run_has_its_own_secret_which_only_its_user_can_read(launch, threads, tmp_path):
    seen = set()
    for _ in range(2):
        gathered = threads.submit(rendezvous.gather, launch, TARGET, 30)
        path = secret_in(tmp_path)
        seen.add(path.read_bytes())
        assert path.stat().st_mode & 0o777 == 0o600
        meet(launch, gathered)
        assert not path.exists()
    assert len(seen) == 2


def test_on_one_machine_it_listens_on_loopback_whatever_the_name(launch, threads, tmp_path):
    launch = dataclasses.replace(launch, host="first.example", local_ranks=2)
    gathered = threads.submit(rendezvous.gather, launch, TARGET, 30)
    secret_in(tmp_path)
    own = psutil.Process().net_connections()
    assert [x.laddr.ip for x in own if x.laddr.port == launch.port] == ["127.0.0.1"]
    meet(launch, gathered)


@pytest.mark.parametrize(
    ("variables", "together"),
    [
        ({"MASTER_ADDR": "first.example", "LOCAL_WORLD_SIZE": "2"}, True),
        ({"MASTER_ADDR": "first.example", "PADDLE_LOCAL_SIZE": "2"}, True),
        ({"MASTER_ADDR": "localhost", "LOCAL_WORLD_SIZE": "1"}, True),
        ({"MASTER_ADDR": "127.0.1.1"}, True),
        ({"MASTER_ADDR": "first.example", "LOCAL_WORLD_SIZE": "1"}, False),
        ({"MASTER_ADDR": "first.example"}, False),
    ],
)
def test_the_launcher_says_whether_ranks_span_machines(monkeypatch, variables, together):
    for name, value in {
        "RANK": "0",
        "WORLD_SIZE": "2",
        "MASTER_PORT": "29500",
        **variables,
    }.items():
        monkeypatch.setenv(name, value)
    assert launcher.read_launch().on_one_machine == together


def test_who_lacks_the_secret_is_turned_away_and_the_run_goes_on(
    launch, threads, tmp_path, monkeypatch
):
    gathered = threads.submit(rendezvous.gather, launch, TARGET, 30)
    secret_in(tmp_path)
    with socket.create_connection((launch.host, launch.port), 30) as stranger:
        stranger.sendall(f"rank 1 of 2 for {TARGET}".encode().ljust(64))
        with stranger.makefile("rb") as heard:
            assert len(heard.read()) == 32
    with pytest.raises(CannotJudge, match="is not rank 0 of this run"):
        join(launch, "paddle_dynamic")
    for name, value, message in (
        (rendezvous.SECRET_VARIABLE, "another secret entirely", "has another secret"),
        (rendezvous.SECRET_VARIABLE, "short", "easy to guess"),
        ("HOME", str(tmp_path / "elsewhere"), f"need the same {rendezvous.SECRET_VARIABLE}"),
    ):
        with monkeypatch.context() as changed:
            changed.setenv(name, value)
            with pytest.raises(CannotJudge, match=message):
                join(launch)
    meet(launch, gathered)


def test_a_rank_follows_no_listener_that_lacks_the_secret(launch, threads, monkeypatch):
    monkeypatch.setenv(rendezvous.SECRET_VARIABLE, "the secret of this run")
    with socket.create_server((launch.host, launch.port)) as server:
        joined = threads.submit(join, launch)
        with server.accept()[0] as connection:
            connection.sendall(bytes(64))
            with pytest.raises(CannotJudge, match="is not rank 0 of this run"):
                joined.result()


def test_a_given_secret_needs_no_file(launch, threads, tmp_path, monkeypatch):
    monkeypatch.setenv(rendezvous.SECRET_VARIABLE, "the secret of this run")
    meet(launch, threads.submit(rendezvous.gather, launch, TARGET, 30))
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    "sent",
    [
        b"[" * 2000,
        json.dumps({"<array>": ["<f4", [2**20, 2**20]]}).encode() + b"\n",
        json.dumps([{"<array>": ["<f4", [2**31]]}] * 3).encode() + b"\n",
        json.dumps([{"<array>": ["<f4", [size]]} for size in (-(2**40), 2**40)]).encode() + b"\n",
    ],
    ids=["header", "one array", "several", "a negative size"],
)
def test_a_message_over_the_limit_is_refused_before_it_is_read(monkeypatch, sent):
    monkeypatch.setattr("conformance._runtime.worker.channel._MOST_HEADER_BYTES", 1000)
    mine, theirs = socket.socketpair()
    with mine, theirs:
        theirs.sendall(sent)
        with pytest.raises(Refused, match="over the limit"):
            Channel(mine).receive()
