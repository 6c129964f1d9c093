"""The parts of run.py, which `script.py` joins. They load a model when imported, so the library only reads them."""
