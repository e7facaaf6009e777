import socket

import aiohttp
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from swarm_node import Status, UserError
from swarm_node.dashboard.endpoint import Endpoint
from swarm_node.dashboard.recorder import Recorder
from swarm_node.dashboard.server import serve
from tests.dashboard.samples import peer, status


@pytest.fixture
def recorder(tmp_path):
    return Recorder(tmp_path)


@pytest.fixture
async def client(recorder):
    listener = socket.create_server(("127.0.0.1", 0))
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    async with serve(listener, recorder), aiohttp.ClientSession(url) as session:
        yield session


async def test_status_follows_the_seed(client, recorder):
    assert (await client.get("/api/status")).status == 503
    for tokens in (1, 2):
        recorder.add(status(tokens=tokens))
        assert Status(**await (await client.get("/api/status")).json()) == status(tokens=tokens)


async def test_prometheus_parses_whatever_a_peer_is_called(client, recorder):
    recorder.add(status([peer('a"} 1\nswarm_loss 0\\', bytes_sent=7)]))
    text = await (await client.get("/metrics")).text()
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]

    def values(name):
        return [sample.value for sample in samples if sample.name == name]

    assert values("swarm_loss") == [3]
    assert values("swarm_validation_loss") == []
    assert values("swarm_state") == [0, 1, 0]
    assert values("swarm_stage_replicas") == [1, 0]
    assert values("swarm_peer_sent_bytes_total") == [7]


async def test_on_loopback_only_local_names_are_answered(client):
    for host in ("localhost", "LOCALHOST:9000", "127.0.0.1:1", "[::1]:8080", "[::1]"):
        assert (await client.get("/", headers={"Host": host})).status == 200
    for host in ("site.example", "localhost.site.example:80", "127.0.0.1.site.example"):
        assert (await client.get("/api/status", headers={"Host": host})).status == 403


async def test_only_the_page_is_served_and_always_with_its_policy(client):
    for path, code in (("/", 200), ("/vendor/uPlot.LICENSE.txt", 200), ("/server.py", 404), ("/identity.key", 404)):
        response = await client.get(path)
        assert response.status == code
        assert "default-src 'none'" in response.headers["Content-Security-Policy"]
        assert "unsafe" not in response.headers["Content-Security-Policy"]
    assert (await client.post("/api/status")).status == 405


@pytest.mark.parametrize(
    ("text", "host", "url"),
    [
        ("8080", "127.0.0.1", "http://127.0.0.1:8080/"),
        ("0.0.0.0:80", "0.0.0.0", "http://127.0.0.1:80/"),
        ("[::1]:80", "::1", "http://[::1]:80/"),
        ("localhost:80", "localhost", "http://localhost:80/"),
    ],
)
def test_endpoints(text, host, url):
    assert (Endpoint.parse(text).host, Endpoint.parse(text).url) == (host, url)


@pytest.mark.parametrize("text", ["", "web", "0", "65536", "-1", ":80", "localhost:", "http://localhost:80", "8\x1b0"])
def test_malformed_endpoints(text):
    with pytest.raises(UserError, match=r"is not \[HOST:\]PORT"):
        Endpoint.parse(text)


@pytest.mark.parametrize("command", [["seed", "--listen", "/ip4/127.0.0.1/tcp/0"], ["local"]], ids=["seed", "local"])
def test_a_taken_port_is_one_error_before_any_work(swarm, tmp_path, command):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        process = swarm.command(*command, "--dir", tmp_path / "run", "--dashboard", taken.getsockname()[1])
    assert process.exit_code == 1
    (line,) = process.log.splitlines()
    assert line.startswith("error: ") and "in use" in line
    assert not (tmp_path / "run").exists()


def test_a_seed_without_a_dashboard_writes_metrics_and_loads_no_server(swarm):
    seed = swarm.seed()
    swarm.until(lambda: list(seed.folder.glob("tensorboard/events.out.tfevents.*")), "event file")
    assert '"state":"waiting"' in (seed.folder / "metrics.jsonl").read_text()
    assert not [mapped.path for mapped in psutil.Process(seed.pid).memory_maps() if "aiohttp" in mapped.path]
