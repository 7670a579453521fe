"""The benchmarks. Run `python -m bench --help`."""

# The XLA flag under which every kernel is launched, and so profiled, by itself.
NO_COMMAND_BUFFERS = "--xla_gpu_enable_command_buffer="
