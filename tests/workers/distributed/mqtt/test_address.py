"""Parsing only: nothing here connects."""

import subprocess

import pytest

from scaffolding import ConfigError
from scaffolding.workers.distributed.mqtt.address import CA_FILE, CERT_FILE, KEY_FILE, PASSWORD, USERNAME, parse_address

from tests.support import need_program


@pytest.fixture
def place(held_port):
    return f"127.0.0.1:{held_port}"


def test_a_url_is_read_and_its_name_holds_no_credentials(place, held_port):
    address = parse_address(f"MQTT://ann:hunter%2F2@{place}/lab-1.a_b?wait=5&silence=0.5")
    assert (address.host, address.port, address.fleet) == ("127.0.0.1", held_port, "lab-1.a_b")
    assert (address.username, address.password, address.tls) == ("ann", "hunter/2", None)
    assert address.timeouts == {"wait": 5, "silence": 0.5}
    assert address.name == f"mqtt://{place}/lab-1.a_b"
    assert "hunter" not in repr(address)
    assert parse_address(f"mqtt://[::1]:{held_port}/a").host == "::1"


def test_the_environment_fills_in_what_the_url_leaves_out(place, monkeypatch):
    monkeypatch.setenv(PASSWORD, "from env")
    with pytest.raises(ConfigError, match="needs a username"):
        parse_address(f"mqtt://{place}/a")
    monkeypatch.setenv(USERNAME, "env")
    logins = [parse_address(f"mqtt://{login}{place}/a") for login in ("", "url@", "url:word@")]
    assert [(each.username, each.password) for each in logins] == [
        ("env", "from env"),
        ("url", "from env"),
        ("url", "word"),
    ]


@pytest.mark.parametrize("fleet", ["", "+", "#", "a#", "a/b", "a/", "$SYS", "a%2Fb", "é", "-a", "..", "a" * 65])
def test_an_odd_fleet_name_is_refused(place, fleet):
    with pytest.raises(ConfigError, match="A fleet's name is 1 to 64"):
        parse_address(f"mqtt://{place}/{fleet}")


@pytest.mark.parametrize(
    ("url", "advice"),
    [
        ("mqtt://u:hunter/2@{}/a", "percent-encoded"),
        ("mqtt://u:hunter#2@{}/a", "percent-encoded"),
        ("mqtt://u:hunter?2@{}/a", "percent-encoded"),
        ("mqtt://u:hunter 2@{}/a", "no space"),
        ("mqtt://u:hunter%00@{}/a", "printable"),
        ("mqtt://u:hunter%ff@{}/a", "printable"),
        ("mqtt://u:hunter@{}/a\n", "no space"),
        ("mqtt://u:hunter@{}000/a", "from 1 to 65535"),
        ("mqtt://u:hunter@..{}/a", "mqtt://HOST"),
        ("mqtt:hunter", "mqtt://HOST"),
        ("http://u:hunter@{}/a", "mqtt://HOST"),
        ("mqtt://{}/a?password=hunter", "takes only wait"),
        ("mqtt://{}/a?wait=hunter", "positive number"),
        ("mqtt://{}/a?wait=nan", "positive number"),
        ("mqtt://{}/a?silence=0", "positive number"),
    ],
)
def test_a_faulty_url_is_explained_and_not_echoed(place, url, advice):
    with pytest.raises(ConfigError, match=advice) as caught:
        parse_address(url.format(place))
    assert "hunter" not in str(caught.value)


def test_faulty_tls_files_are_named(place, certificates, tmp_path, monkeypatch):
    encrypted = tmp_path / "encrypted.key"
    command = ["pkey", "-in", certificates.client_key, "-aes128", "-passout", "pass:word", "-out", encrypted]
    subprocess.run([need_program("openssl"), *command], check=True)
    for variables, advice in [
        ({CA_FILE: tmp_path / "none"}, f"{CA_FILE} names no file"),
        ({CA_FILE: __file__}, "PEM certificates"),
        ({KEY_FILE: certificates.client_key}, f"but not {CERT_FILE}"),
        ({CERT_FILE: certificates.client, KEY_FILE: certificates.broker_key}, "and its key"),
        ({CERT_FILE: certificates.client, KEY_FILE: encrypted}, "is encrypted"),
    ]:
        with monkeypatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(name, str(value))
            with pytest.raises(ConfigError, match=advice):
                parse_address(f"mqtts://{place}/a")
