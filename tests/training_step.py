"""A data-parallel training step on two host devices for each process. test_sharding.py runs it."""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_ops
from tests import emulator
from tests.support import normal


def step(parameters, x, key):
    def loss(parameters):
        y = jax_ops.causal_conv1d(x, *parameters, activation="silu", implementation="cuda")
        return jnp.mean(jax_ops.dropout(key, y, 0.25, implementation="cuda") ** 2)

    return jax.tree.map(lambda p, g: p - 0.1 * g, parameters, jax.grad(loss)(parameters))


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--port", type=int)
    parser.add_argument("--process", type=int)
    parser.add_argument("--cache")
    options = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", 2)
    if options.port:
        address = f"127.0.0.1:{options.port}"
        jax.distributed.initialize(address, 2, options.process, coordinator_bind_address=address)
    if options.cache:
        jax.config.update("jax_compilation_cache_dir", options.cache)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    events = []
    jax.monitoring.register_event_listener(lambda name, **_: events.append(name))
    emulator.load()

    args = [normal(0, (4, 3)), normal(1, (4,))], normal(2, (8, 4, 9)), np.array([1, 2], np.uint32)
    expected = jax.jit(step)(*args)
    for kind in (AxisType.Explicit, AxisType.Auto):
        mesh = jax.make_mesh((jax.device_count(),), ("data",), (kind,))
        placed = jax.device_put(args, tuple(NamedSharding(mesh, s) for s in (P(), P("data"), P())))
        events.clear()
        program = jax.jit(step).lower(*placed).compile()
        print(
            f"{kind.name.lower()}:",
            "hit" if any(e.endswith("cache_hits") for e in events) else "miss",
        )
        assert "all-gather" not in program.as_text() and "all-reduce" in program.as_text()
        for actual, wanted in zip(program(*placed), expected, strict=True):
            np.testing.assert_allclose(actual.addressable_data(0), wanted, rtol=1e-5)
    print(f"agrees on {jax.device_count()} devices")


if __name__ == "__main__":
    main()
