"""`wudabench analyze`: one self-contained page that explains one run."""
