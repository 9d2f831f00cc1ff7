import hashlib
from datetime import datetime

import pytest

from gateway.access import Access
from gateway.config.loading import parse_config
from gateway.config.schema import KeyConfig
from gateway.core.errors import Forbidden, Unauthorized

KEYS = [
    KeyConfig(name="team", key="sk-team", models=["smol"]),
    KeyConfig(name="ops", key="sk-ops", admin=True, requests_per_minute=5),
]


def headers(**values):
    return {name.replace("_", "-").encode(): value.encode() for name, value in values.items()}


@pytest.mark.parametrize(
    "sent",
    [
        headers(authorization="Bearer sk-team"),
        headers(authorization="bearer   sk-team "),
        headers(x_api_key="sk-team"),
        headers(authorization="Bearer placeholder", x_api_key="sk-team"),
        headers(authorization="Bearer sk-team", x_api_key="placeholder"),
    ],
)
def test_a_key_is_found_in_either_header(sent):
    caller = Access(KEYS, None).identify(sent)
    assert (caller.name, caller.limited) == ("team", False)
    assert caller.may_use("smol") and not caller.may_use("other")


@pytest.mark.parametrize(
    "value", ["", "Bearer", "Bearer sk-tea", "Bearer sk-teamé", "Basic sk-team", "sk-team"]
)
def test_anything_else_is_refused_without_an_echo(value):
    with pytest.raises(Unauthorized) as raised:
        Access(KEYS, None).identify(headers(authorization=value))
    assert "sk-" not in raised.value.message


def test_without_keys_anybody_may_call():
    caller = Access([], None).identify(headers(authorization="Bearer anything"))
    assert (caller.name, caller.limited, caller.may_use("smol")) == ("", False, True)


def test_an_empty_list_of_models_allows_none():
    access = Access([KeyConfig(name="metrics", key="k", models=[])], None)
    assert not access.identify(headers(x_api_key="k")).may_use("smol")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_key_file_is_read_anew_by_a_reload(tmp_path, encoding):
    file = tmp_path / "key"
    keys = [KeyConfig(name="team", key_file=file)]
    file.write_text("old\r\n", encoding)
    assert Access(keys, None).identify(headers(x_api_key="old")).name == "team"
    file.write_text("new\r\n", encoding)
    access = Access(keys, None)
    assert access.identify(headers(x_api_key="new")).name == "team"
    with pytest.raises(Unauthorized):
        access.identify(headers(x_api_key="old"))


@pytest.mark.parametrize("content", [b"", b"new", b"\xff"])
def test_an_overwritten_key_file_revokes_its_secret_without_a_reload(tmp_path, content):
    (file := tmp_path / "key").write_text("old")
    access = Access([KeyConfig(name="team", key_file=file)], None)
    file.write_bytes(content)
    with pytest.raises(Unauthorized, match="revoked"):
        access.identify(headers(x_api_key="old"))


@pytest.mark.parametrize("setting", ["key", "key_file", "key_sha256"])
def test_two_secrets_overlap(tmp_path, setting):
    for secret in ("old", "new"):
        (tmp_path / secret).write_text(secret)
    hashes = [hashlib.sha256(secret).hexdigest().upper() for secret in (b"old", b"new")]
    given = hashes if setting == "key_sha256" else ["old", "new"]
    access = Access(parse_config({"keys": [{"name": "a", setting: given}]}, tmp_path).keys, None)
    assert access.identify(headers(x_api_key="old")) is access.identify(headers(x_api_key="new"))
    with pytest.raises(Unauthorized):
        access.identify(headers(x_api_key=hashes[0].lower()))


@pytest.mark.parametrize(
    ("expires", "last_second"),
    [
        ("2027-06-30", "2027-06-30T23:59:59Z"),
        ("2027-06-30 12:00", "2027-06-30T12:00:00Z"),
        ("2027-06-30T12:00+02:00", "2027-06-30T10:00:00Z"),
    ],
)
def test_a_key_expires_without_a_reload(monkeypatch, expires, last_second):
    access = Access([KeyConfig(name="a", key="k", expires=expires)], None)
    now = datetime.fromisoformat(last_second).timestamp()
    monkeypatch.setattr("time.time", lambda: now)
    assert access.identify(headers(x_api_key="k")).name == "a"
    now += 1
    with pytest.raises(Unauthorized, match="expired on 2027-06-30"):
        access.identify(headers(x_api_key="k"))


def test_with_keys_only_an_admin_key_opens_admin():
    access = Access(KEYS, None)
    access.require_admin(headers(x_api_key="sk-ops"), "192.0.2.1")
    with pytest.raises(Forbidden):
        access.require_admin(headers(x_api_key="sk-team"), "127.0.0.1")
    with pytest.raises(Unauthorized):
        access.require_admin({}, "127.0.0.1")


@pytest.mark.parametrize(
    ("client", "sent", "fault"),
    [
        ("127.0.0.1", headers(host="127.0.0.1:4000"), None),
        ("::1", headers(host="[::1]:4000", origin="http://[::1]:4000"), None),
        ("::ffff:127.0.0.1", headers(host="LocalHost", sec_fetch_site="same-origin"), None),
        ("192.0.2.1", headers(host="localhost"), "another address"),
        (None, {}, "another address"),
        ("127.0.0.1", headers(x_forwarded_for="192.0.2.1"), "proxy"),
        ("127.0.0.1", headers(forwarded="for=192.0.2.1"), "proxy"),
        ("127.0.0.1", headers(host="localhost.example:4000"), "other than localhost"),
        ("127.0.0.1", headers(host="[broken"), "other than localhost"),
        ("127.0.0.1", headers(host="localhost:4000", origin="http://localhost:80"), "origin"),
        ("127.0.0.1", headers(host="localhost", origin="null"), "origin"),
        ("127.0.0.1", headers(host="localhost", sec_fetch_site="cross-site"), "origin"),
    ],
)
def test_without_keys_only_a_local_client_opens_admin(client, sent, fault):
    access = Access([], None)
    if fault is None:
        assert access.require_admin(sent, client) is None
    else:
        with pytest.raises(Forbidden, match=fault):
            access.require_admin(sent, client)
