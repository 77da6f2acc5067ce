"""Mosquitto as a child process on a free loopback port, open or with passwords, an ACL and TLS."""

import shutil
import signal
import socket
import subprocess
import time
from contextlib import suppress
from pathlib import Path

from tests.support import missing, need_program
from tests.support.servers import INSTALLED, free_port

MAX_PACKET_BYTES = 2_000_000  # This is Mosquitto 2.1's default, which we also set for older releases.


def _program(name):
    prefix = INSTALLED / "mosquitto"
    found = shutil.which(name, path=f"{prefix}/sbin:{prefix}/bin") or shutil.which(name)
    return found or shutil.which(name, path="/usr/sbin") or missing(f"{name} is not installed: run `make servers`")


class Certificates:
    """An authority, with a certificate for a broker at 127.0.0.1 and one for a client."""

    def __init__(self, folder):
        self._folder = Path(folder)
        self.authority, key = self._issue(
            "authority", "basicConstraints=critical,CA:TRUE", "keyUsage=critical,keyCertSign"
        )
        leaf = "basicConstraints=CA:FALSE"
        signer = ("-CA", self.authority, "-CAkey", key)
        self.broker, self.broker_key = self._issue("broker", leaf, "subjectAltName=IP:127.0.0.1", signer=signer)
        self.client, self.client_key = self._issue("client", leaf, signer=signer)

    def _issue(self, name, *extensions, signer=()):
        certificate, key = self._folder / f"{name}.pem", self._folder / f"{name}.key"
        command = [need_program("openssl"), "req", "-x509", "-nodes", "-days", "2", "-subj", f"/CN={name}"]
        command += ["-config", "/dev/null", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", *signer]
        command += [part for extension in extensions for part in ("-addext", extension)]
        subprocess.run([*command, "-out", certificate, "-keyout", key], check=True, capture_output=True)
        return certificate, key


class Broker:
    """A context manager. `users` maps names to passwords; `acl` and `settings` are in Mosquitto's own formats."""

    def __init__(self, folder, *, users=None, acl=None, tls=None, settings="", max_packet=MAX_PACKET_BYTES):
        self.port = free_port()
        self.process = None
        self._scheme = "mqtts" if tls else "mqtt"
        self._folder = Path(folder) / f"mosquitto-{self.port}"
        self._folder.mkdir()
        lines = [
            f"listener {self.port} 127.0.0.1",
            f"allow_anonymous {'false' if users else 'true'}",
            f"max_packet_size {max_packet}",
            "persistence false",
            "set_tcp_nodelay true",
            "user root",  # Started as root, it would switch to a user who cannot read our files.
        ]
        if users:
            passwords = self._write("passwords", "".join(f"{name}:{word}\n" for name, word in users.items()))
            subprocess.run([_program("mosquitto_passwd"), "-U", passwords], check=True, capture_output=True)
            lines.append(f"password_file {passwords}")
        if acl:
            lines.append(f"acl_file {self._write('acl', acl)}")
        if tls:
            lines += [f"cafile {tls.authority}", f"certfile {tls.broker}", f"keyfile {tls.broker_key}"]
        self._config = self._write("mosquitto.conf", "\n".join([*lines, settings, ""]))
        self._log = self._write("log", "")

    def url(self, fleet="fleet", login=""):
        return f"{self._scheme}://{login}{'@' if login else ''}127.0.0.1:{self.port}/{fleet}"

    def output(self):
        return self._log.read_text(errors="replace")

    def start(self):
        """Start, or restart on the same port. A restarted broker has no sessions and no retained messages."""
        with self._log.open("a") as log:
            command = [_program("mosquitto"), "-c", self._config]
            self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=subprocess.STDOUT)
        deadline = time.monotonic() + 60
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(OSError), socket.create_connection(("127.0.0.1", self.port), timeout=5):
                return
            time.sleep(0.01)
        self.stop()
        raise RuntimeError(f"Mosquitto did not start:\n{self.output()[-4000:]}")

    def stop(self, how=signal.SIGKILL):
        """With SIGKILL, the broker publishes no last wills."""
        self.process.send_signal(how)
        self.process.wait()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exception):
        self.stop()

    def _write(self, name, text):
        path = self._folder / name
        path.write_text(text)
        path.chmod(0o600)
        return path
