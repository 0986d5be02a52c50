"""The relay against a direct connection, byte by byte."""

import asyncio
import socket
import socketserver
import threading
from contextlib import contextmanager

import pytest

from gencheck.watch.addresses import Upstream
from gencheck.watch.relay import Relay
from rig.watching import wait_for

OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\nConnection: close\r\n"
STREAM = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n5\r\nfirst\r\n"
ODD_HEADERS = [b"X-Long: " + b"a" * 60_000, b"X-Name: caf\xe9", b"X-A: 1\r\nX-A: 2\r\nx-a: 3", b"x-lOwer: a,  b"]


class Setup:
    """`answer` gets the engine's end of each connection, once the head of a request has been read."""

    def __init__(self):
        self.heads, self.copies, self.loop, self.stops = [], [], asyncio.new_event_loop(), asyncio.Queue()

    def send(self, *headers, start=b"POST /v1/completions HTTP/1.1", host=None):
        client = socket.create_connection(self.address, 20)
        client.sendall(
            b"\r\n".join([start, b"Host: " + (host or b"%s:%d" % (b"127.0.0.1", self.address[1])), *headers, b"\r\n"])
        )
        return client

    def stop(self):
        self.loop.call_soon_threadsafe(self.stops.put_nowait, None)


@contextmanager
def relaying(answer, prefix=""):
    setup = Setup()

    class Engine(socketserver.StreamRequestHandler):
        wbufsize = rbufsize = 0

        def handle(self):
            while head := b"".join(iter(lambda: self.rfile.readline().removeprefix(b"\r\n"), b"")):
                setup.heads.append(head)
                if not answer(self.request):
                    return

    with (
        socketserver.ThreadingTCPServer(("127.0.0.1", 0), Engine) as engine,
        socket.create_server(("127.0.0.1", 0)) as own,
    ):
        engine.daemon_threads, setup.address = True, own.getsockname()
        setup.engine = b"127.0.0.1:%d" % engine.server_address[1]
        relay = Relay(Upstream(f"http://{setup.engine.decode()}{prefix}", "127.0.0.1"), setup.copies.append, print)
        threading.Thread(target=engine.serve_forever, args=(0.01,), daemon=True).start()
        serving = threading.Thread(target=setup.loop.run_until_complete, args=(relay.serve(own, setup.stops),))
        serving.start()
        try:
            yield setup
        finally:
            setup.stop()
            setup.stop()
            serving.join()
            engine.shutdown()


def all_of(client):
    with client:
        return b"".join(iter(lambda: client.recv(2**16), b""))


def up_to(client, ending):
    got = b""
    while ending not in got:
        got += (data := client.recv(2**16))
        assert data
    return got


@pytest.mark.parametrize("header", ODD_HEADERS, ids=range(4))
def test_headers_pass_unchanged_both_ways_and_none_is_added(header):
    with relaying(lambda engine: engine.sendall(OK + header + b"\r\n\r\n{}")) as relay:
        assert all_of(relay.send(header)) == OK + header + b"\r\n\r\n{}"
    assert relay.heads == [b"POST /v1/completions HTTP/1.1\r\nHost: %s\r\n%s\r\n" % (relay.engine, header)]


def test_what_is_meant_for_the_relay_stays_with_it():
    with relaying(lambda engine: engine.sendall(OK + b"\r\n{}")) as relay:
        all_of(relay.send(b"Proxy-Authorization: hop", b"Connection: X-Own", b"X-Own: hop", b"X-Other: end"))
    assert (b"hop" in relay.heads[0], b"X-Other: end" in relay.heads[0]) == (False, True)


@pytest.mark.parametrize(("host", "is_kept"), [(b"example.org", True), (b"localhost:1", False), (b"[::1]:1", False)])
def test_the_engine_can_still_refuse_a_foreign_host(host, is_kept):
    with relaying(lambda engine: engine.sendall(OK + b"\r\n{}")) as relay:
        all_of(relay.send(host=host))
    assert b"Host: %s\r\n" % (host if is_kept else relay.engine) in relay.heads[0]


@pytest.mark.parametrize("prefix", ["", "/team"])
def test_a_redirect_leads_back_through_the_relay(prefix):
    def redirect(engine):
        engine.sendall(OK + b"Location: http://%s%s/v1/models\r\n\r\n{}" % (relay.engine, prefix.encode()))

    with relaying(redirect, f"{prefix}/v1") as relay:
        assert b"Location: http://127.0.0.1:%d/v1/models\r\n" % relay.address[1] in all_of(relay.send())
    assert relay.heads[0].startswith(f"POST {prefix}/v1/completions ".encode())


def test_a_client_that_half_closes_gets_its_reply():
    with relaying(lambda engine: engine.recv(1) or engine.sendall(OK + b"\r\n{}")) as relay:
        (client := relay.send()).shutdown(socket.SHUT_WR)
        assert all_of(client).endswith(b"{}")


def test_a_connection_takes_one_request_after_another():
    reply = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n{}"
    with relaying(lambda engine: engine.sendall(reply) or True) as relay, relay.send() as client:
        client.sendall(b"GET /second HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert up_to(client, reply * 2) == reply * 2


def test_a_stream_that_is_cut_off_does_not_look_whole():
    with relaying(lambda engine: engine.sendall(STREAM)) as relay:
        assert all_of(relay.send()) == STREAM
        with pytest.raises(ConnectionResetError):
            all_of(relay.send(start=b"POST /v1/completions HTTP/1.0"))
    assert [(copy.status, copy.has_failed, copy.response) for copy in relay.copies] == [(200, True, b"first")] * 2


def test_an_upgrade_is_tunnelled_and_counted():
    def echo(engine):
        engine.sendall(b"HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\nhello")
        engine.sendall(engine.recv(9).upper())

    with relaying(echo) as relay:
        client = relay.send(b"Connection: Upgrade", b"Upgrade: websocket", start=b"GET /v1/realtime HTTP/1.1")
        assert b"Upgrade: websocket" in up_to(client, b"hello")
        client.sendall(b"\x81ping")
        assert all_of(client) == b"\x81PING"
        assert wait_for(lambda: relay.copies)[0].status == 101


def test_a_header_that_is_no_http_is_refused_and_not_shown(capfd):
    with relaying(lambda _: None) as relay:
        answer = all_of(relay.send(b"Authorization: Bearer zanzibar\r"))
    assert (answer.split()[1], "zanzibar" in f"{answer}{capfd.readouterr()}") == (b"400", False)


@pytest.mark.parametrize("stops", [1, 2])
def test_a_running_stream_finishes_unless_the_relay_is_stopped_twice(stops):
    may_end = threading.Event()

    def slow(engine):
        engine.sendall(STREAM)
        if may_end.wait(20) and stops == 1:
            engine.sendall(b"0\r\n\r\n")

    with relaying(slow) as relay:
        up_to(client := relay.send(), b"first\r\n")
        for _ in range(stops):
            relay.stop()
        threading.Timer(0.5, may_end.set).start()
        assert all_of(client) == (b"0\r\n\r\n" if stops == 1 else b"")
    assert [(copy.is_whole, copy.was_left, copy.has_failed) for copy in relay.copies] == [(stops == 1, False, False)]


def test_an_early_refusal_reaches_a_client_that_is_still_sending():
    refusal, size = b"HTTP/1.1 413 Too Large\r\nContent-Length: 0\r\nConnection: close\r\n\r\n", 8 * 2**20
    with relaying(lambda engine: engine.sendall(refusal)) as relay:
        for _ in range(10):
            (client := relay.send(b"Content-Length: %d" % size)).sendall(bytes(size))
            assert all_of(client) == refusal
    assert {(copy.status, copy.has_failed) for copy in relay.copies} == {(413, False)}
