"""The package indexes that pip or uv is configured with.

Neither tells a build backend which index it uses, so this reads their variables and files. As a script it
prints pip's own main index, if it has one, for handing on to uv.
"""

import configparser
import os
import re
import sys
import tomllib
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import quote, urlsplit


def without_credentials(url: str) -> str:
    return re.sub(r"//[^/]*@", "//", url)


def _config_folders() -> list[Path]:
    """The most specific first."""
    user = os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config"
    system = (os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(os.pathsep)
    return [Path(folder) for folder in (user, *system, "/etc")]


def pip_setting(name: str) -> str:
    if value := os.environ.get("PIP_" + name.upper().replace("-", "_")):
        return value
    chosen = os.environ.get("PIP_CONFIG_FILE", "")
    if chosen == os.devnull:
        return ""
    user, *system = _config_folders()
    files = [Path(chosen), Path(sys.prefix, "pip.conf"), user / "pip/pip.conf", Path.home() / ".pip/pip.conf"]
    files += [Path.home() / "Library/Application Support/pip/pip.conf"]
    files += [folder / file for folder in system for file in ("pip/pip.conf", "pip.conf")]
    config = configparser.RawConfigParser()
    config.read(reversed(files))
    spellings = (name, name.replace("-", "_"))
    values = (config.get(part, key, fallback="") for part in ("install", "global") for key in spellings)
    return next(filter(None, values), "")


def _with_uv_credentials(name: str, url: str) -> str:
    prefix = "UV_INDEX_" + re.sub(r"\W", "_", name).upper()
    user, password = (os.environ.get(f"{prefix}_{part}", "") for part in ("USERNAME", "PASSWORD"))
    if not password or "@" in urlsplit(url).netloc:
        return url
    return url.replace("//", f"//{quote(user, safe='')}:{quote(password, safe='')}@", 1)


def _uv_indexes() -> Iterator[tuple[str, bool]]:
    """Each URL, and whether it replaces the public index."""
    variables = {
        "UV_INDEX": False,
        "UV_EXTRA_INDEX_URL": False,
        "UV_DEFAULT_INDEX": True,
        "UV_INDEX_URL": True,
    }
    for variable, is_main in variables.items():
        for entry in os.environ.get(variable, "").split():
            named = re.fullmatch(r"([\w.-]+)=(.+)", entry)
            yield _with_uv_credentials(named[1], named[2]) if named else entry, is_main
    files = [Path("uv.toml"), *(folder / "uv/uv.toml" for folder in _config_folders())]
    if chosen := os.environ.get("UV_CONFIG_FILE"):
        files = [Path(chosen)]
    for file in filter(Path.is_file, files):
        config = tomllib.loads(file.read_text())
        for index in config.get("index", []):
            yield _with_uv_credentials(index.get("name", ""), index["url"]), index.get("default", False)
        for table in (config.get("pip", {}), config):
            yield from ((url, False) for url in table.get("extra-index-url", []))
            yield table.get("index-url", ""), True


def configured(public: str) -> list[str]:
    """The indexes to try, in order. `public` is among them unless another replaces it."""
    indexes = [*_uv_indexes(), *((url, False) for url in pip_setting("extra-index-url").split())]
    indexes.append((pip_setting("index-url"), True))
    main = [url for url, is_main in indexes if url and is_main] or [public]
    extra = [url for url, is_main in indexes if not is_main and url.startswith("http")]
    return list(dict.fromkeys(main + extra))


if __name__ == "__main__":
    print("" if any(url and is_main for url, is_main in _uv_indexes()) else pip_setting("index-url"))
