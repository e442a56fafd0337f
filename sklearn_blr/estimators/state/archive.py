"""Write an npz archive atomically, and read one that may be damaged."""

from __future__ import annotations

import math
import os
import shutil
import uuid
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.lib import format as npy


def write_archive(arrays: dict[str, Any], path: str | os.PathLike[str]) -> None:
    path = Path(path).resolve()
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("wb") as file:
            with suppress(OSError):  # There is no old file, or its file system has no modes.
                shutil.copymode(path, draft)
            np.savez(file, **arrays)
            file.flush()
            os.fsync(file.fileno())  # Else a power cut can keep the new name and lose the data.
        draft.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        draft.unlink(missing_ok=True)


class Archive:
    """An open npz file. The arrays read from it may total at most twice the file's size."""

    def __init__(self, file: BinaryIO) -> None:
        self._zip = zipfile.ZipFile(file)
        self._room = 2 * os.fstat(file.fileno()).st_size

    def __contains__(self, name: str) -> bool:
        return f"{name}.npy" in self._zip.namelist()

    def __getitem__(self, name: str) -> Any:
        info = self._zip.getinfo(f"{name}.npy")
        if info.compress_type != zipfile.ZIP_STORED:
            raise ValueError("It is compressed, and save does not compress.")
        with self._zip.open(info) as member:
            is_short = npy.read_magic(member) == (1, 0)
            read_header = npy.read_array_header_1_0 if is_short else npy.read_array_header_2_0
            shape, _, dtype = read_header(member)
            n_bytes = math.prod(shape) * dtype.itemsize
            # zipfile compares a checksum only once it has read a member to the end.
            if member.tell() + n_bytes != info.file_size:
                raise ValueError(f"The shape {shape} does not match the size of {name}.")
            # An empty array can be too long to loop over.
            self._room -= max(n_bytes, math.prod(max(size, 1) for size in shape))
            if self._room < 0:
                raise ValueError("Its contents are larger than the file.")
        with self._zip.open(info) as member:
            return npy.read_array(member, allow_pickle=False)
