"""A site's certificate and tokens."""

import subprocess

import pytest

from offramp.access.credentials import Credentials
from offramp.channel import open_channel
from offramp.cli import main

TOKENS = {
    "camera": "--role terminal --name camera",
    "gateway": "--role terminal --name door-*",
    "rack": "--role node --name rack",
    "admin": "--role operator",
    "replay": "--role operator --role node --role terminal --name *",
}


def command(*arguments):
    """The exit code of `offramp`, run in this process."""
    with pytest.raises(SystemExit) as ended:
        main([str(argument) for argument in arguments])
    return ended.value.code


class Keys:
    def __init__(self, folder, openssl):
        self.folder, self.ca = folder, folder / "site.crt"
        for name in ("site", "other"):
            arguments = (
                f"req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name} "
                f"-addext subjectAltName=IP:127.0.0.1 -keyout {name}.key -out {name}.crt"
            )
            subprocess.run([openssl, *arguments.split()], cwd=folder, check=True)
        arguments = "x509 -in other.crt -signkey other.key -days 0 -out expired.crt"
        subprocess.run([openssl, *arguments.split()], cwd=folder, check=True)
        access = folder / "access.toml"
        for name, flags in TOKENS.items():
            assert command("token", folder / name, "--access-file", access, *flags.split()) == 0
        (folder / "stranger").write_text("not-in-the-access-file")
        self.server = {"tls_cert": self.ca, "tls_key": folder / "site.key", "access_file": access}

    def of(self, name):
        return {"tls_ca": self.ca, "token_file": name and self.folder / name}

    def flags(self, name):
        return "--tls-ca", self.ca, "--token-file", self.folder / name

    def channel(self, address, name):
        return open_channel(address, Credentials(**self.of(name)))

    def secret(self, name):
        return (self.folder / name).read_text().strip()
