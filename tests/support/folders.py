"""Saved folders, and running one with only the packages that it lists."""

import json
import subprocess
import sys

from small_models import encoder, word_tokenizer

# Beyond the standard library, only what requirements.txt lists can be imported, and what the reader of audio needs.
ALONE = """
import pathlib, runpy, sys
folder = pathlib.Path(sys.argv.pop(1))
allowed = {line.partition("=")[0] for line in (folder / "requirements.txt").read_text().split()}
allowed |= {"PIL"} if "pillow" in allowed else {"markupsafe"} if "jinja2" in allowed else set()
allowed |= {"cffi", "pycparser", "typing_extensions"}
class Alone:
    def find_spec(name, *_):
        top = name.partition(".")[0]
        if not (top in allowed or top in sys.stdlib_module_names or top.startswith(("_", "workbench_runtime"))):
            raise ModuleNotFoundError(name)
sys.meta_path.insert(0, Alone)
runpy.run_path(str(folder / "run.py"), run_name="__main__")
"""


def run(folder, *arguments, **options):
    return [json.loads(line) for line in printed(folder, *arguments, **options).splitlines()]


def printed(folder, *arguments, code=0, piped=b""):
    """From another working directory, after a move."""
    moved = folder.rename(folder.with_name("moved é"))
    ran = subprocess.run([sys.executable, "-B", "-c", ALONE, moved, *arguments], input=piped, capture_output=True)
    moved.rename(folder)
    assert ran.returncode == code, ran.stderr
    return ran.stdout.decode()


def saved(folder, head="", **changes):
    tokenizer = word_tokenizer()
    tokenizer.model_max_length = 64
    tokenizer.save_pretrained(folder)
    encoder("bert", head, vocab_size=len(tokenizer), num_hidden_layers=1, **changes).save_pretrained(folder)
    return str(folder)
