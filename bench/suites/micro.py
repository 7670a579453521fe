"""The microbenchmark: each case checked, then timed beside JAX's spellings of it."""

import functools
from collections.abc import Sequence

from bench.harness import runner, workloads
from bench.harness.batches import Prepared, Trial
from bench.harness.results import Row
from bench.harness.workloads import Workload
from bench.suites.cases import Case


def describe(row: Row, case: Case, workload: Workload) -> None:
    row.facts.update(
        op=case.op,
        dtype=case.dtype,
        shape=case.shape,
        options=case.options,
        work=workload.work,
        target=case.target,
    )


def contest(row: Row, workload: Workload, rivals: bool) -> Prepared:
    functions = dict(workload.jax_spellings) if rivals else {}
    reference = next((who for who, f in functions.items() if f is workload.reference), "reference")
    functions |= {reference: workload.reference, "ours": workload.ours}
    calls = runner.calls(workload, functions, runner.cotangents(workload))
    programs = runner.compile_all(calls, row)
    for (who, direction), program in programs.items():
        if who != "reference":
            row.column(who).bytes[direction] = runner.peak_bytes(program)
    tensor_cores = workload.work[0].operations > 0
    return Prepared(
        {key: program for key, program in programs.items() if key[0] != "reference"},
        lambda: runner.verify(row, programs, "ours", reference, tensor_cores),
    )


def _prepare(case: Case, rivals: bool, row: Row) -> Prepared:
    workload = workloads.build(case)
    describe(row, case, workload)
    return contest(row, workload, rivals)


def trials(cases: Sequence[Case], rivals: bool) -> list[Trial]:
    return [
        Trial(
            "cases",
            case.name,
            functools.partial(_prepare, case, rivals),
            case.footprint,
            x64=case.dtype == "float64",
        )
        for case in cases
    ]
