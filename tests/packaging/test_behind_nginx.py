"""The nginx config of docs/deploying.md, in the real nginx."""

import re
import ssl
import subprocess
from pathlib import Path

import httpx
import pytest
import trustme

from tests.end_to_end.observe.watching import program
from tests.support.asking import HI
from tests.support.ports import free_port
from tests.support.process import wait_for
from tests.support.replicas import Gate, Vllm

pytestmark = pytest.mark.real

PAGE = Path(__file__).parents[2] / "docs/deploying.md"


def start_nginx(stage, folder, gateway):
    """Returns a client of it."""
    port, authority = free_port(), trustme.CA()
    certificate = authority.issue_cert("127.0.0.1")
    for name in ("gateway.crt", "gateway.key"):
        certificate.private_key_and_cert_chain_pem.write_to_path(folder / name)
    [site] = re.findall("```nginx\n(.*?)```", PAGE.read_text(), re.DOTALL)
    site = site.replace("/etc/ssl", str(folder)).replace("listen 443", f"listen 127.0.0.1:{port}")
    site = site.replace("127.0.0.1:4000", f"127.0.0.1:{gateway.port}")
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    paths = "".join(f"{kind}_temp_path {folder / kind};" for kind in kinds)
    config, pid = folder / "nginx.conf", folder / "nginx.pid"
    config.write_text(f"daemon off; pid {pid}; events {{}} http {{access_log off; {paths} {site}}}")
    nginx = stage.start(subprocess.Popen([program("nginx"), "-e", "stderr", "-c", config]))
    stage.callback(nginx.terminate)
    wait_for(lambda: pid.exists() or nginx.poll() is not None)
    trust = ssl.create_default_context()
    authority.configure_trust(trust)
    url = f"https://127.0.0.1:{port}"
    return stage.start(httpx.Client(base_url=url, verify=trust, timeout=60, trust_env=False))


def test_a_token_arrives_before_the_next_is_made(stage, tmp_path):
    replica, gate = stage.start(Vllm()), Gate()
    client = start_nginx(stage, tmp_path, stage.gateway(None, "--backend", replica.url))
    replica.script("first", gate, "second")
    body = {"model": "smol", "messages": HI, "stream": True}
    with client.stream("POST", "/v1/chat/completions", json=body) as response:
        lines = response.iter_lines()
        assert any("first" in line for line in lines)
        gate.open()
        rest = "".join(lines)
    assert "second" in rest
    assert rest.endswith("data: [DONE]")
