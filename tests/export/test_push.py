"""Against Debian's Pushgateway, and against loopback stand-ins for one that hangs or fails."""

import base64
import http.server
import json
import logging
import socket
import ssl
import subprocess
import threading
import urllib.request
from contextlib import contextmanager
from dataclasses import replace

import pytest

from mfu_meter import Meter
from mfu_meter.export import push as push_module
from mfu_meter.export.collector import MeterCollector
from mfu_meter.export.push import Push
from tests.support.lin import Loop
from tests.support.programs import get, program, samples_in, serving, value
from tests.support.time import eventually

HOSTILE = 'team/a b+c?#"é"'
# bcrypt of "p@ss/word", at the lowest cost.
PASSWORD_HASH = "$2b$04$nRO9zGex2TyMkXC8yMukp.UygfNo4s4IRoKf6u3ucltZer4oa0vfO"


def gateway(*flags, **options):
    return serving(program("prometheus-pushgateway", "pushgateway"), "--persistence.file=", *flags, **options)


@contextmanager
def failing_gateway():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_PUT(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_error(500)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.server_address[1]
        server.shutdown()


@contextmanager
def silent_gateway():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener.getsockname()[1]


def test_ranks_do_not_erase_each_other_and_the_last_push_is_finished(clock, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with gateway() as url:
        for rank in (0, 1):
            monkeypatch.setenv("RANK", str(rank))
            with Meter(push_url=url, run=HOSTILE) as meter:
                eventually(lambda: value(samples_in(get(f"{url}/metrics")), "finished", rank=str(rank)) == 0)  # noqa: B023
                Loop(clock).steps(meter, 2 + rank)
        samples = samples_in(get(f"{url}/metrics"))
    assert [value(samples, "steps_total", run=HOSTILE, rank=rank, job="mfu_meter") for rank in "01"] == [2, 3]
    assert [value(samples, "finished", rank=rank) for rank in "01"] == [1, 1]


def test_any_name_is_one_group_that_a_rename_deletes():
    def groups():
        return [group["labels"] for group in json.loads(get(f"{url}/api/v1/metrics"))["data"]]

    names = ["a b", "a+b", "a/b", "..", "100%", "a=b", "名前", "???>>>", "two\nlines", HOSTILE]
    details = replace(Meter()._core.details(), rank=3, world_size=4)
    with gateway() as url:
        push = Push(f"{url}/metrics/", MeterCollector(lambda: details, {}, "1.0"))
        for name in names:
            details = replace(details, run=name)
            push()
            eventually(lambda: len(groups()) == 1, 10)  # the gateway deletes after it has answered
            assert groups() == [{"job": "mfu_meter", "run": name, "rank": "3"}]


@pytest.mark.parametrize("failing", ["PUT", "the answer to PUT", "DELETE"])
def test_a_failure_during_renames_leaves_no_group_behind(monkeypatch, failing):
    details, send = replace(Meter()._core.details(), run="a"), urllib.request.OpenerDirector.open

    def broken(opener, request, **options):
        if request.get_method() != failing:
            response = send(opener, request, **options)
        if request.get_method() in failing:
            raise TimeoutError
        return response

    def names():
        return {group["labels"]["run"] for group in json.loads(get(f"{url}/api/v1/metrics"))["data"]}

    with gateway() as url:
        push = Push(url, MeterCollector(lambda: details, {}, "1.0"))
        push()
        for name in "bc":
            details = replace(details, run=name)
            with monkeypatch.context() as patch:
                patch.setattr(urllib.request.OpenerDirector, "open", broken)
                with pytest.raises(TimeoutError):
                    push()
        assert ("a" in names()) == (failing == "DELETE")  # in case that was the last push
        details = replace(details, run="d")
        push()
        eventually(lambda: names() == {"d"})  # the gateway deletes a group after it has answered


@pytest.mark.parametrize(
    "host", ["127.0.0.1", "127.1", "localhost", "LocalHost", "0.0.0.0", "[::ffff:127.0.0.1]"]
)
def test_a_gateway_on_this_machine_is_not_reached_through_a_proxy(monkeypatch, warnings, host):
    with failing_gateway() as proxy, gateway() as url:
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy}")
        monkeypatch.delenv("no_proxy")
        Meter(push_url=url.replace("127.0.0.1", f"me:secret@{host}"), run="direct").close()
        monkeypatch.setenv("no_proxy", "*")
        assert value(samples_in(get(f"{url}/metrics")), "finished", run="direct") == 1
    assert warnings() == []


@pytest.mark.parametrize("host", ["gateway.example", "localhost.example", "10.0.0.1", "2001:db8::1"])
def test_another_machine_is_not_taken_for_this_one(host):
    assert not push_module._is_this_machine(host)


@pytest.mark.parametrize("form", ["http://me:p@ss-secret@127.0.0.1:{}/", "127.0.0.1:{}"])
@pytest.mark.parametrize("is_bypassed", [False, True])
def test_a_failure_through_a_proxy_names_the_proxy(monkeypatch, warnings, form, is_bypassed):
    monkeypatch.setattr(
        push_module, "_is_this_machine", lambda host: False
    )  # a gateway elsewhere, played on loopback
    with failing_gateway() as proxy, failing_gateway() as port:
        monkeypatch.setenv("http_proxy", form.format(proxy))
        monkeypatch.setenv("no_proxy", "127.0.0.1" if is_bypassed else "")
        Meter(push_url=f"127.0.0.1:{port}").close()
    (warning,) = warnings()
    assert f"127.0.0.1:{port}" in warning and "secret" not in warning
    named = f"the proxy 127.0.0.1:{proxy}, which http_proxy names and no_proxy=127.0.0.1"
    assert "proxy" not in warning if is_bypassed else named in warning


@pytest.mark.parametrize("flags", [(), ("--push.disable-consistency-check",)])
def test_rank_0_of_a_large_job_warns_of_a_gateway_that_checks_each_push(monkeypatch, warnings, flags):
    with gateway(*flags) as url:
        for rank, ranks in ((0, 128), (1, 512), (0, 256)):
            monkeypatch.setenv("RANK", str(rank))
            monkeypatch.setenv("WORLD_SIZE", str(ranks))
            Meter(push_url=url).close()
    assert [text.split()[1] for text in warnings()] == ([] if flags else ["256"])
    assert all("--push.disable-consistency-check" in text for text in warnings())


def test_a_resume_deletes_the_group_of_the_provisional_name():
    with Meter(run="first") as first:
        state = first.state_dict()
    with gateway() as url:
        with Meter(push_url=url) as meter:
            eventually(lambda: "mfu_meter_steps_total" in get(f"{url}/metrics"))
            meter.load_state_dict(state)
        assert {s.labels["run"] for s in samples_in(get(f"{url}/metrics")) if "run" in s.labels} == {"first"}


def test_basic_auth_over_tls(clock, tmp_path, monkeypatch, caplog):
    key, certificate, config = tmp_path / "key.pem", tmp_path / "certificate.pem", tmp_path / "web.yml"
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=test"
    names = ("-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate)
    subprocess.run([program("openssl"), *request.split(), *names], check=True, capture_output=True)
    tls = {"cert_file": str(certificate), "key_file": str(key)}
    config.write_text(json.dumps({"tls_server_config": tls, "basic_auth_users": {"me": PASSWORD_HASH}}))
    caplog.set_level(logging.DEBUG)

    def push(url, password, run):
        with Meter(push_url=url.replace("http://", f"https://me:{password}@"), run=run) as meter:
            Loop(clock).steps(meter, 2)
        return meter.snapshot().errors

    with gateway(f"--web.config.file={config}", ready=None) as url:
        assert push(url, "p%40ss%2Fword", "untrusted") > 0
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        assert push(url, "wrong-secret", "refused") > 0
        assert push(url, "p%40ss%2Fword", "accepted") == 0
        headers = {"Authorization": f"Basic {base64.b64encode(b'me:p@ss/word').decode()}"}
        reading = urllib.request.Request(f"{url.replace('http', 'https')}/metrics", headers=headers)
        with urllib.request.urlopen(reading, context=ssl.create_default_context()) as response:
            samples = samples_in(response.read().decode())
    assert {s.labels["run"] for s in samples if s.name == "mfu_meter_steps_total"} == {"accepted"}
    assert "401" in caplog.text and "CERTIFICATE" in caplog.text
    assert "secret" not in caplog.text and "ss%2Fword" not in caplog.text and "ss/word" not in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("broken", [silent_gateway, failing_gateway])
def test_a_broken_gateway_is_counted_and_never_called_from_the_training_thread(
    clock, monkeypatch, warnings, broken
):
    callers, connect = set(), socket.create_connection

    def spy(*args, **kwargs):
        callers.add(threading.current_thread())
        return connect(*args, **kwargs)

    monkeypatch.setattr(socket, "create_connection", spy)
    with broken() as port, Meter(push_url=f"me:secret@127.0.0.1:{port}") as meter:
        Loop(clock).steps(meter, 50)
        eventually(lambda: meter.snapshot().errors)
    assert meter.snapshot().steps == 50
    assert callers and all(thread.daemon for thread in callers)
    (warning,) = warnings()
    assert f"127.0.0.1:{port}" in warning and "secret" not in warning
