"""Unpacking a tar or zip archive's plain files, and nothing else, into a folder."""

import lzma
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO

from conformance._core.errors import CannotJudge

MAX_BYTES = 2**33
_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".zip")
_YOURSELF = "Unpack it yourself, and pass the folder."
_DAMAGE = (EOFError, tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError)


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith(_SUFFIXES) and path.is_file()


def unpack(archive: Path, folder: Path) -> None:
    room = min(MAX_BYTES, shutil.disk_usage(folder).free)
    too_large = CannotJudge(
        f"{archive} unpacks to more than {room / 2**30:.1f} GiB, which is the limit or all that "
        f"the temporary folder has free. {_YOURSELF}"
    )
    if archive.stat().st_size > room:
        raise too_large
    name = "its start"
    try:
        for name, size, content in _members(archive):
            if (room := room - size) < 0:
                raise too_large
            parts = PurePosixPath(name.replace("\\", "/").lstrip("/")).parts
            if content is None or ".." in parts:
                raise CannotJudge(f"{archive}: {name} is a link or lies outside it. {_YOURSELF}")
            path = folder.joinpath(*parts)
            path.parent.mkdir(parents=True, exist_ok=True)
            with content, path.open("wb") as file:
                shutil.copyfileobj(content, file)
    except (*_DAMAGE, OSError) as error:
        raise CannotJudge(
            f"{archive} is truncated or damaged, or cannot be unpacked, at {name} ({error}). "
            "Download or copy it again."
        ) from None
    except (RuntimeError, ValueError) as error:
        raise CannotJudge(f"{archive} cannot be unpacked ({error}). {_YOURSELF}") from None


def _members(archive: Path) -> Iterator[tuple[str, int, IO[bytes] | None]]:
    if archive.suffix.lower() == ".zip":
        with zipfile.ZipFile(archive) as zipped:
            files = (entry for entry in zipped.infolist() if not entry.is_dir())
            yield from ((entry.filename, entry.file_size, zipped.open(entry)) for entry in files)
        return
    with tarfile.open(archive) as tar:
        while member := tar.next():
            if not member.isdir():
                yield member.name, member.size, tar.extractfile(member) if member.isreg() else None
            # tarfile would remember every member.
            tar.members.clear()  # type: ignore[attr-defined]
        # tarfile takes a cut or damaged header for the end. A whole archive ends in zeros.
        assert tar.fileobj is not None
        tar.fileobj.seek(tar.offset)
        if tar.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise EOFError(f"no end mark at offset {tar.offset}")
        while tar.fileobj.read(2**20):  # A compressed one's checksum comes last.
            pass
