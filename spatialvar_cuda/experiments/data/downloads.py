"""Find a data set's original files on disk, or download them once and verify them."""

import hashlib
import io
import os
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import pooch
import rarfile
from filelock import FileLock

from ..._common.files import write_atomically
from ..common.errors import ExperimentError


@dataclass(frozen=True)
class Archive:
    """A zip archive and the files wanted from it.

    Attributes:
        folder: where the files belong below the data directory.
        url: of the archive.
        files: the SHA-256 of each file, by its name without folders.
    """

    folder: str
    url: str
    files: Mapping[str, str]


def locate(source: Archive, data: str | os.PathLike[str] | None = None) -> list[Path]:
    """The paths of ``source``'s files, each of which may be gzipped.

    They come from ``data``, or else from ``$SPATIALVAR_DATA``. Only when neither is given are they
    downloaded, once, into the user's cache folder.
    """
    given = data or os.environ.get("SPATIALVAR_DATA")
    root = Path(given).expanduser() if given else Path(pooch.os_cache("spatialvar_cuda"))
    if found := _find(source, root):
        return found
    folder = root / source.folder
    advice = f"Download and unpack {source.url}, and put {', '.join(source.files)} in {folder}"
    if given:
        origin = "--data" if data else "SPATIALVAR_DATA"
        fault = f"lacks {source.folder}" if root.is_dir() else "is not a folder"
        raise ExperimentError(
            f"{origin} is {root}, which {fault}.\n{advice}, or go without {origin} to have that "
            "done for you."
        )
    try:
        _download(source, folder)
    except (OSError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise ExperimentError(f"Could not fetch {source.folder}: {error}\n{advice}.") from error
    return [folder / name for name in source.files]


def _find(source: Archive, root: Path) -> list[Path] | None:
    for folder in (root / source.folder, root / PurePosixPath(source.folder).name, root):
        paths = [
            folder / name if (folder / name).is_file() else folder / f"{name}.gz"
            for name in source.files
        ]
        if all(path.is_file() for path in paths):
            return paths
    return None


def _download(source: Archive, folder: Path) -> None:
    """Verify the files and not the archive, whose bytes change whenever it is repacked."""
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".lock"):  # ranks on one machine share a download
        if all((folder / name).is_file() for name in source.files):
            return
        archive = io.BytesIO()
        pooch.HTTPDownloader(timeout=30)(source.url, archive, None)
        with zipfile.ZipFile(archive) as opened:
            contents = _unpack(opened, source.files)
        for name, checksum in source.files.items():
            if name not in contents:
                raise ValueError(f"the archive holds no {name}")
            if (actual := hashlib.sha256(contents[name]).hexdigest()) != checksum:
                raise ValueError(f"the SHA-256 of {name} is {actual}, not {checksum}")
        for name, content in contents.items():
            write_atomically(folder / name, content)


def _unpack(
    archive: zipfile.ZipFile | rarfile.RarFile, wanted: Mapping[str, str]
) -> dict[str, bytes]:
    """The wanted files, looking inside RAR archives too: the Parkinson zip holds one."""
    contents = {}
    for member in archive.namelist():
        name = PurePosixPath(member).name
        if name in wanted:
            contents[name] = archive.read(member)
        elif name.endswith(".rar") and not member.startswith("__MACOSX/"):
            try:
                with rarfile.RarFile(io.BytesIO(archive.read(member))) as inner:
                    contents |= _unpack(inner, wanted)
            except rarfile.Error as error:
                raise ValueError(
                    f"{name} inside it could not be unpacked, which needs unrar, unar, 7z or "
                    f"bsdtar ({error})"
                ) from error
    return contents
