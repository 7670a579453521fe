"""The benchmarks. Run `python -m bench --help`."""
