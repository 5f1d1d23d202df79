"""Write the archives that are missing. One that a release has had is never written again."""

import json
import tempfile
import zipfile
from pathlib import Path

import offline

from ..helpers import finish, start
from .archives import ARCHIVES, FOLDER
from .writers import BUNDLES, STORES

offline.enter()
for name, write in (STORES | BUNDLES).items():
    if name in ARCHIVES:
        continue
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary).resolve() / "archive"
        folder.mkdir()
        finish(start(write, folder))
        version = json.loads((folder / "_mmreplay/control/meta.json").read_text())["format"] if name in STORES else 2
        with zipfile.ZipFile(FOLDER / f"{version}-{name}.zip", "x") as archive:
            for file in sorted(folder.rglob("*")):
                if file.name != "reserve":  # random filler
                    archive.write(file, file.relative_to(folder), zipfile.ZIP_DEFLATED)
