"""The build hook of the controller's install and of the full one."""

import runpy
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

HERE = Path(__file__).resolve().parent


class CompileHook(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._scratch = tempfile.TemporaryDirectory(prefix="offramp-wheel-")
        compiler = runpy.run_path(str(HERE / "compile_modules.py"))
        parents = compiler["CHECKOUT"]
        if version == "editable":
            compiler["build"](parents, compiler["IN_PLACE"])
            return
        if Path(self.root).resolve() == HERE:
            # This install holds the client too. An sdist has its own copy, beside the controller.
            client = HERE if (HERE / "offramp").is_dir() else parents["offramp"]
            parents = {"offramp": client, "offramp_controller": HERE}
            build_data["force_include"][str(client / "offramp")] = "offramp"
        inside = compiler["IN_PLACE"].relative_to(HERE)
        folder = Path(self._scratch.name, inside)
        if self.target_name == "wheel" and compiler["build"](parents, folder):
            build_data["force_include"][str(folder)] = inside.as_posix()
            build_data.update(pure_python=False, infer_tag=True)

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()
