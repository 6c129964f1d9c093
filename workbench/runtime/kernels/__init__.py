"""Our CPU kernels, for x86-64 and ARM, in float32, bfloat16 and int8.

They are written in `language.py`'s explicit vectors, and LLVM compiles them for this CPU on first use. A `Program`
lists them as steps, and threads run through the list in one native call, with no Python in between.
"""
