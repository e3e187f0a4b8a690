"""The version, and which of the three installs this is: client, controller or full."""

from importlib import import_module
from importlib.util import find_spec

from offramp.errors import UsageError

VERSION = "0.1.0"

# The smallest install that has each command. The client has the rest.
COMMAND_INSTALLS = {
    **dict.fromkeys(("serve", "check"), "controller"),
    **dict.fromkeys(("demo", "init", "simulate", "compare", "replay"), "full"),
    **dict.fromkeys(("train", "export", "experiment"), "full"),
}


def installed() -> str:
    if find_spec("offramp_sim"):
        return "full"
    return "controller" if find_spec("offramp_controller") else "client"


def description() -> str:
    """The version, the install, and whether it runs compiled."""
    name = installed()
    status = "pure Python" if name == "client" else import_module("offramp_controller").BUILD_STATUS
    return f"offramp {VERSION} ({name} install, {status})"


def needs_install(what: str, install: str) -> UsageError:
    folder = "." if install == "full" else f"./{install}"
    return UsageError(
        f"{what} needs the {install} install, and this is the {installed()} install; "
        f"in a new environment, run `pip install {folder}` from Offramp's repository"
    )
