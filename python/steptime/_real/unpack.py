"""The child process that unpacks an archive for `steptime learn`. Arguments: ARCHIVE FOLDER."""

import sys
import zipfile
import zlib


def main() -> None:
    archive, folder = sys.argv[1:]
    try:
        with zipfile.ZipFile(archive) as packed:
            packed.extractall(folder)
    except (OSError, zipfile.BadZipFile, zlib.error) as error:
        sys.exit(f"steptime: {error}")
