"""What a run's ports give to those without its key, and what it makes of bad messages."""

import contextlib
import stat

import msgpack
import psutil
import pytest
import zmq

from runs import GATED_REWARD, Run, children_of, finish, wait_until

PROTOCOL = 15
HELLO = msgpack.packb(["Hello", {"name": "", "protocol": PROTOCOL}])
FETCH = msgpack.packb(["FetchBucket", {"version": 1, "buffer": 0, "index": 0, "held": None}])
ENTRY = msgpack.packb(["StoreEntry", {"key": "k", "value": None}])


@pytest.fixture
def gated(project, baseline):
    """A run with one worker that stays in its second step, and must then end as if undisturbed."""
    project.write("rewards.py", GATED_REWARD)
    process = project.start_training("steps=4", "rollout.workers=1", "heartbeat_timeout_s=2")
    try:
        wait_until((project.folder / "at-gate").exists)
        run = Run(project.folder / "out")
        yield process, run
        project.write("gate", "")
        finish(process)
        run.assert_repeats(baseline("steps=4"))
    finally:
        process.kill()


@contextlib.contextmanager
def connect(port, server_public=None, client_secret=None):
    with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.linger, socket.rcvtimeo = 0, 30_000
        if server_public:
            socket.curve_serverkey, socket.curve_secretkey = server_public, client_secret
            socket.curve_publickey = zmq.curve_public(client_secret)
        socket.connect(f"tcp://127.0.0.1:{port}")
        yield socket


def connect_with_key(run, port=None):
    secret = (run.folder / "key").read_bytes().strip()
    return connect(port or run.address.split(":")[1], zmq.curve_public(secret), secret)


def receive(socket):
    while not (frame := socket.recv()):
        pass
    return msgpack.unpackb(frame)


def listening(process):
    return [c.laddr for c in process.net_connections() if c.status == psutil.CONN_LISTEN]


@pytest.mark.processes
def test_without_the_key_no_socket_answers(project, gated):
    process, run = gated
    assert stat.S_IMODE((run.folder / "key").stat().st_mode) == 0o600
    supervisor, children = psutil.Process(process.pid), children_of(process)
    assert {a.ip for p in [supervisor, *children.values()] for a in listening(p)} == {"127.0.0.1"}

    control = int(run.address.split(":")[1])
    [store] = {address.port for address in listening(supervisor)} - {control}
    [weights] = map(int, run.log("rank-0").split("weights on port ")[1].split()[:1])
    public = zmq.curve_public((run.folder / "key").read_bytes().strip())
    for port, request, answer in [
        (control, HELLO, "InitSampler"),
        (store, ENTRY, "StoreEntry"),
        (weights, FETCH, "Bucket"),
    ]:
        with (
            connect(port) as plain,
            connect(port, public, zmq.curve_keypair()[1]) as knowing,
            connect_with_key(run, port) as keyed,
        ):
            for socket in (plain, knowing, keyed):
                socket.send(request)
            assert receive(keyed)[0] == answer
            assert not knowing.poll(500) and not plain.poll(0)
    assert run.log("coordinator").count("has joined") == 1

    key = project.write("other.key", zmq.curve_keypair()[1].decode())
    joining = ["rollout", "--join", run.address, "--key", key]
    assert "open to other users" in project.run(*joining, status=2)[1]
    key.chmod(0o600)
    assert "refused the key" in project.run(*joining, status=2)[1]
    key.write_text("no key")
    assert "holds no key" in project.run(*joining, status=2)[1]


@pytest.mark.long
def test_bad_messages_are_refused_and_harm_nobody_else(gated):
    _, run = gated
    completion = {"ids": [9], "logprobs": [0], "versions": [1], "mask": [True]}
    completion |= {"entropy": 0, "stopped": True, "part": 0, "prompt": []}
    group = {"prompt": {"group": 3, "row": 0, "ids": [0]}, "completions": [completion] * 4}
    forged = msgpack.packb(["Sampled", {"group": group | {"advantages": []}}])
    newer = msgpack.packb(["Hello", {"name": "", "protocol": PROTOCOL + 1}])
    impostor = msgpack.packb(["Hello", {"name": "rank-0", "protocol": PROTOCOL}])
    for first in (HELLO[:-3], b"", forged, newer, impostor):
        with connect_with_key(run) as socket:
            socket.send(first)
            assert receive(socket)[0] == "Failure"

    wrong_version = msgpack.packb(["Synced", {"version": 7, "bytes": 0, "broadcast_error": None}])
    slander = msgpack.packb(["Lost", {"name": "rank-0", "how": "is dead"}])
    for later in (forged[:-9], forged, wrong_version, HELLO, slander):
        with connect_with_key(run) as socket:
            socket.send(HELLO)
            assert [receive(socket)[0] for _ in range(2)] == ["InitSampler", "Sync"]
            socket.send(later)
            assert receive(socket)[0] == "RunEnded"

    with connect_with_key(run) as socket:
        socket.send(HELLO)
        receive(socket)
        assert not wait_for_log(run, "joiner-5 has gone", timeout_s=5)  # it is mute, but not dead
        socket.send(bytes(81 << 20))
        assert wait_for_log(run, "joiner-5 has gone", timeout_s=30)


def wait_for_log(run, text, timeout_s):
    with contextlib.suppress(AssertionError):
        wait_until(lambda: text in run.log_so_far("coordinator"), timeout_s)
    return text in run.log("coordinator")
