"""The Python API, which `wudabench` exports: grids, tables, and Lightning objects for one run."""
