"""From a file, gzipped or not, to its text."""

import gzip
import io
import zlib
from pathlib import Path

from workbench.errors import BadArgument

MOST_BYTES = 2 * 10**9
_SAVE_AS = "Save it as UTF-8: in Excel, that is “CSV UTF-8”."


def suffix_of(path: Path) -> str:
    """In lower case. That of reviews.csv.gz is .csv."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_bytes(path: Path) -> bytes:
    try:
        if (size := path.stat().st_size) > MOST_BYTES:
            raise BadArgument(f"{path} is {size / 1e9:.1f} GB, and the limit is {MOST_BYTES / 1e9:.0f}. Give a part.")
        if not (stored := path.read_bytes()).startswith(b"\x1f\x8b"):  # a .parquet.gz is often packed only inside
            return stored
        content = bytearray()
        with gzip.open(io.BytesIO(stored)) as file:
            while block := file.read(2**24):
                content += block
                if len(content) > MOST_BYTES:
                    raise BadArgument(f"{path} unpacks to over {MOST_BYTES / 1e9:.0f} GB, the limit. Give a part.")
        return bytes(content)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise BadArgument(f"{path} is not a whole gzip file. Copy or pack it again.") from error
    except OSError as error:
        raise BadArgument(f"Cannot read {path}: {error.strerror}.") from error


def read_text(path: Path) -> str:
    """Its lines end in a line feed, whatever they did in the file."""
    try:
        text = read_bytes(path).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise BadArgument(f"{path} is not UTF-8 text (byte {error.start}). {_SAVE_AS}") from error
    if "\0" in text:
        raise BadArgument(f"{path} is not UTF-8 text: it holds NUL bytes. {_SAVE_AS}")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def lines_of(text: str) -> list[str]:
    return [line.strip() for line in text.split("\n") if line.strip()]
