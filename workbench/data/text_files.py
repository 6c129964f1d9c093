"""From a file, gzipped or not, to its bytes and its text."""

import gzip
import io
import zlib
from functools import cached_property
from pathlib import Path

from workbench.errors import BadArgument

MOST_BYTES = 2 * 10**9
_SAVE_AS = "Save it as UTF-8: in Excel, that is “CSV UTF-8”."


class File:
    """Its text is read when it is first needed, and only once."""

    def __init__(self, path: Path) -> None:
        self.path, self.suffix = path, suffix_of(path)

    def check_size(self, size: int) -> None:
        if size > MOST_BYTES:
            sizes = f"at least {size / 1e9:.1f} GB, and the limit is {MOST_BYTES / 1e9:.0f} GB"
            raise BadArgument(f"{self.path} holds {sizes}. Give a part.")

    def read_bytes(self) -> bytes:
        try:
            self.check_size(self.path.stat().st_size)
            if not (stored := self.path.read_bytes()).startswith(b"\x1f\x8b"):  # a .parquet.gz may be packed inside
                return stored
            content = bytearray()
            with gzip.open(io.BytesIO(stored)) as file:
                while block := file.read(2**24):
                    content += block
                    self.check_size(len(content))
            return bytes(content)
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise BadArgument(f"{self.path} is not a whole gzip file. Copy or pack it again.") from error
        except OSError as error:
            raise BadArgument(f"Cannot read {self.path}: {error.strerror}.") from error

    @cached_property
    def text(self) -> str:
        """Its lines end in a line feed, whatever they did in the file."""
        if (content := self.read_bytes()).startswith(b"PK\x03\x04"):
            raise BadArgument(f"{self.path} is a zip archive. Unzip it, or if it is a spreadsheet, name it as one.")
        try:
            text = content.decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise BadArgument(f"{self.path} is not UTF-8 text (byte {error.start}). {_SAVE_AS}") from error
        if "\0" in text:
            raise BadArgument(f"{self.path} is not UTF-8 text: it holds NUL bytes. {_SAVE_AS}")
        return text.replace("\r\n", "\n").replace("\r", "\n")


def suffix_of(path: Path) -> str:
    """In lower case. That of reviews.csv.gz is .csv."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def lines_of(text: str) -> list[str]:
    return [line.strip() for line in text.split("\n") if line.strip()]
