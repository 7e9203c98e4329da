"""Writes the API reference, from the docstrings, to the directory that is its one argument."""

import sys
from pathlib import Path

import pdoc

import wudabench

# The package's exports, and the modules that define the types which they return or pass.
MODULES = (
    "wudabench",
    "wudabench.api.datamodule",
    "wudabench.api.tables",
    "wudabench.data.datamodule",
    "wudabench.data.pools",
    "wudabench.engine.diagnostics",
    "wudabench.engine.saved_runs",
    "wudabench.methods.base",
    "wudabench.methods.single_network",
    "wudabench.networks.families",
    "wudabench.networks.plain",
)

if __name__ == "__main__":
    output_directory = Path(sys.argv[1] if len(sys.argv) > 1 else "build/reference")
    # The package imports its exports on first use, and pdoc reads only its namespace.
    vars(wudabench).update({name: getattr(wudabench, name) for name in wudabench.__all__})
    pdoc.render.configure(docformat="google", show_source=False, search=False)
    pdoc.pdoc(*MODULES, output_directory=output_directory)
    print(f"Wrote {output_directory / 'wudabench.html'}")
