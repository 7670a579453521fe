"""The benchmark's own logic: what it flags, merges, skips and survives."""

import contextlib
import json
import subprocess
import sys
import time
import types

import jax.numpy as jnp
import numpy as np
import pytest

from bench import __main__ as cli
from bench.harness import batches, results, timing
from bench.harness.batches import Prepared, Trial
from bench.harness.results import Column, Results, Row
from bench.harness.workloads import Work, Workload
from bench.report import tables, verdicts
from bench.suites import choice, cliffs, micro

H100 = {"device": "NVIDIA H100 80GB HBM3", "gpu": True, "small": False, "jax": "0"}


def timed(mode="cases", name="layer", facts=(), **columns):
    pairs = {who: dict(zip(results.DIRECTIONS, us, strict=False)) for who, us in columns.items()}
    return Row(mode, name, dict(facts), {who: Column(us) for who, us in pairs.items()})


def saved(path, *rows, machine=H100):
    run = Results(dict(machine))
    for row in rows:
        run.add(row)
    run.save(path)
    return path


def cells(text, name):
    (line,) = (line for line in text.splitlines() if line.startswith(f"| {name} "))
    return [cell.strip() for cell in line.strip("|").split("|")]


def test_the_table_takes_the_best_spelling_by_direction_and_flags_a_missed_target(tmp_path):
    facts = {"floor": [10, 20], "target": [12, 24]}
    row = timed(facts=facts, ours=[12, 30], usual=[500, 40], slices=[15, 90], PyTorch=[1, 2])
    text = tables.markdown(results.load([saved(tmp_path / "run.json", row)]))
    assert cells(text, "layer")[1:] == [
        "10.0 / 20.0",
        "12.0 / 24.0",
        "12.0 / 30.0",
        "500 / 40.0",
        "15.0 / 40.0",
        "1.0 / 2.0",
        "backward 1.25 x target",
    ]


def test_a_block_is_held_to_its_target_and_its_fastest_peer():
    times = {"ours": 120, "ours, direct": 90, "slices": 300, results.COMPILED_PEER: 110}
    columns = {who: Column({"step": us}) for who, us in times.items()}
    columns["ours"].outside_us["step"] = 30
    row = Row("blocks", "unit", {"floor": [50], "target": [100]}, columns)
    text = tables.markdown(Results(H100, {("blocks", "unit"): row}))
    assert cells(text, "unit")[3:] == [
        "120",
        "25%",
        "90.0",
        "300",
        "110",
        "1.20 x target; 1.09 x peer",
    ]


def test_targets_are_shown_only_for_their_gpu():
    row = timed(facts={"target": [1, 1]}, ours=[5, 5])
    text = tables.markdown(Results(H100 | {"device": "CPU", "gpu": False}, {("cases", "x"): row}))
    assert "target" not in text
    assert "No GPU" in text


def test_a_later_file_replaces_columns_and_their_failures(tmp_path, capsys):
    first = timed(facts={"floor": [1, 1]}, ours=[9, 9], usual=[5, 6])
    first.fail("ours", AssertionError("off by a lot"))
    paths = [saved(tmp_path / "a.json", first), saved(tmp_path / "b.json", timed(ours=[2, 3]))]
    arguments = ["--chart", str(tmp_path / "chart.png"), "--report", *map(str, paths)]
    assert cli.main(arguments[:-1]) == 1
    assert "off by a lot" in capsys.readouterr().out
    assert cli.main(arguments) == 0
    assert cells(capsys.readouterr().out, "layer")[2:4] == ["2.0 / 3.0", "5.0 / 6.0"]
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


def test_files_of_other_machines_or_programs_are_refused(tmp_path):
    other = saved(tmp_path / "b.json", machine=H100 | {"device": "A100"})
    with pytest.raises(ValueError, match="A100"):
        results.load([saved(tmp_path / "a.json"), other])
    other.write_text(json.dumps([1]))
    with pytest.raises(ValueError, match="not written by this benchmark"):
        results.load([other])


def test_reporting_needs_no_jax(pytestconfig):
    code = "import sys, bench.__main__; sys.exit('jax' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], cwd=pytestconfig.rootpath, check=True)


@pytest.mark.parametrize(
    ("auto", "lax", "cuda", "misses"),
    [
        (104, 100, 200, []),
        (106, 100, 200, ["forward 1.06 x lax"]),
        (12.9, 12, 20, []),
        (109, 200, 100, []),
        (111, 200, 100, ["forward 1.11 x cuda"]),
    ],
)
def test_the_choice_is_held_to_both_rivals(auto, lax, cuda, misses):
    assert verdicts.choice(timed(auto=[auto], usual=[lax], cuda=[cuda])) == misses


def test_cliffs_flag_the_floor_and_growth():
    small = timed(name="a", facts={"floor": [10]}, ours=[15])
    large = timed(name="a" + results.TENFOLD, facts={"floor": [100]}, ours=[160])
    small.column("ours").bytes, large.column("ours").bytes = {"forward": 8}, {"forward": 81}
    assert verdicts.cliff(small, {"a": small}) == []
    assert verdicts.cliff(large, {"a": small}) == [
        "forward 1.60 x floor",
        "forward time grows 10.7 x",
        "forward workspace grows over 10 x",
    ]


def test_generated_cases_are_distinct_and_follow_the_seed():
    assert choice.drawn(1) == choice.drawn(1)
    assert [case.shape for case in choice.drawn(1)] != [case.shape for case in choice.drawn(2)]
    names = [case.name for case in cliffs.cases(small=False)]
    assert len(set(names)) == len(names)


def test_batches_keep_to_the_memory_budget():
    trials = [Trial("cases", str(size), None, size) for size in (4, 5, 2, 20, 1)]
    sizes = [[trial.footprint for trial in batch] for batch in batches.batched(trials, 10)]
    assert sizes == [[4, 5], [2], [20], [1]]


def test_a_failure_stops_nothing_else():
    def trial(name, ours):
        usual = lambda _, x: 2 * x
        workload = Workload([jnp.arange(4.0)], ours, {"usual": usual}, [Work(0)] * 2, usual)
        prepare = lambda row: micro.contest(row, workload, rivals=True)
        return Trial("cases", name, prepare, 0, timing.wall_clock)

    crash = lambda row: Prepared({("ours", "forward"): lambda: 1 / 0})
    trials = [
        trial("wrong", lambda _, x: 3 * x),
        trial("untraceable", lambda _, x: x.missing),
        Trial("cases", "crash", crash, 0, timing.wall_clock),
        trial("right", lambda _, x: x + x),
    ]
    wrong, untraceable, crashed, right = next(batches.run(trials))
    assert "off by 0.5" in wrong.columns["ours"].failure
    assert "missing" in untraceable.columns["ours"].failure
    assert "ZeroDivisionError" in crashed.columns["ours"].failure
    assert not right.columns["ours"].failure
    assert right.columns["ours"].us.keys() == set(results.DIRECTIONS)
    (late,) = next(batches.run(trials[-1:], deadline=-np.inf))
    assert "time limit" in late.columns["ours"].failure


def test_device_events_are_shared_out_between_the_thunks(monkeypatch):
    """A stand-in for the profiler, in which each thunk logs its own launches."""
    events = []

    def launch(name, us, module="", gap=1):
        start = (events[-1].end_ns if events else 0) + 1000 * gap
        times = {"start_ns": start, "end_ns": start + 1000 * us}
        events.append(types.SimpleNamespace(name=name, stats=[("hlo_module", module)], **times))
        return jnp.zeros(())

    def trace(folder, profiler_options):
        events.clear()
        return contextlib.nullcontext()

    monkeypatch.setattr(timing, "has_gpu", lambda: True)
    monkeypatch.setattr(timing, "_filler", lambda: None)
    monkeypatch.setattr(timing, "empty_l2", lambda _: launch("sum", 60, "jit_empty_l2"))
    monkeypatch.setattr(timing, "_device_events", lambda folder: events)
    monkeypatch.setattr(timing.jax.profiler, "trace", trace)
    two, broken, slow, idle, early = timing.device_clock(
        [
            lambda: (launch("a", 2), launch("b", 3)),
            lambda: 1 / 0,
            lambda: (time.sleep(0.01), launch("c", 7)),
            lambda: None,
            lambda: (launch("d", 10), launch("e", 8, gap=-6)),
        ]
    )
    assert two == (5, [("a", 2), ("b", 3)])
    assert early == (12, [("d", 10), ("e", 2)])
    assert slow.us == 7
    assert [event.name for event in events].count("c") < timing.REPEATS
    assert isinstance(broken, ZeroDivisionError)
    assert "no launch" in str(idle)
