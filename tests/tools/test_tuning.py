"""Autotuning: on real tensors, with no trace, and remembered."""

import copy
import dataclasses
import json
import logging

import pytest
import torch
import torch.nn.functional as F
from support import INF, ROOT, assert_same, counting, present, run_python, whole
from torch import nn
from torch._inductor.utils import fresh_cache

import slang_inductor as si
from slang_inductor.codegen.generate import generate
from slang_inductor.tuning import agreement, candidates, records, search, variants

TUNE = {"mode": "max-autotune-no-cudagraphs"}


@pytest.fixture(autouse=True)
def tuning_file(tmp_path, monkeypatch):
    monkeypatch.setenv("SLANG_INDUCTOR_TUNING_FILE", str(tmp_path / "tuning.json"))
    monkeypatch.setattr(candidates, "_MOST_CANDIDATES", 3)
    with fresh_cache():
        yield tmp_path / "tuning.json"


def check_tuned(gpu, fn, *args, **how):
    with counting() as counted:
        report = gpu.check(fn, *args, **TUNE, **how)
    assert counted["tuning_trials"] > 1
    return report


def softmax(x):
    return x.softmax(1)


def test_the_default_mode_times_nothing(target, tuning_file):
    with counting() as counted:
        target.check(softmax, torch.randn(40, 512))
    assert counted["tuning_trials"] == 0 and not tuning_file.exists()


@pytest.mark.quick
def test_a_kernel_is_tuned_once_for_each_class_of_sizes(gpu):
    compiled = gpu.compile(softmax, dynamic=True, **TUNE)
    trials = []
    for width in (512, 504, 2048):
        with counting() as counted:
            gpu.check(softmax, torch.randn(40, width), compiled=compiled)
        trials.append(counted["tuning_trials"])
    assert trials[0] > 1 and trials[1] == 0 and trials[2] > 1


def test_nanquantile_whose_indices_describe_its_data(gpu):
    x = torch.randn(30, 200, dtype=torch.float64).masked_fill(torch.rand(30, 200) < 0.4, torch.nan)
    q = torch.tensor([0.1, 0.5, 1.0], dtype=torch.float64)

    def fn(x, q):
        # For CPU tensors, torch 2.11 breaks the graph at nanquantile.
        return (x * 2).nanquantile(q, dim=1).sin()

    check_tuned(gpu, fn, x, q, fallbacks=["aten."], fullgraph=False)


def test_indices_from_a_sort_and_from_the_user(gpu):
    def fn(x, table, offsets):
        return table[x.argsort(1) + offsets].sum(2) * x

    check_tuned(gpu, fn, torch.randn(16, 90), torch.randn(100, 16), torch.full((90,), 10))


def test_mutations_and_atomics_happen_once(gpu):
    def fn(x, cursor, totals, which):
        totals.index_add_(0, which, x[cursor])
        cursor.add_(1)
        x[:, ::2].mul_(2)

    args = whole(9, 2000), torch.full((700,), 8), whole(5, 2000), torch.randint(5, (700,))
    check_tuned(gpu, fn, *args, exact=True)


def test_the_random_stream_is_the_same(gpu):
    results = []
    for options in ({}, TUNE):
        torch.manual_seed(3)
        dropped = gpu.compile(F.dropout, **options)(torch.ones(90, 400, device=gpu.device))
        results.append((dropped, torch.rand(3, device=gpu.device)))
    assert_same(*results, exact=True)


def test_a_candidate_that_fails_or_disagrees_is_dropped(gpu, monkeypatch, caplog):
    def sabotaged(kernel, sizes, device, misaligned, schedule):
        scheduled = generate(kernel, sizes, device, misaligned, schedule)
        seen.setdefault(schedule, len(seen))
        [dispatch] = scheduled.dispatches
        if seen[schedule] == 0:
            return scheduled
        # One does not compile. The others do nothing, and so are the fastest.
        statement = "oops;" if seen[schedule] == 1 else "return;"
        source = dispatch.shader.source.replace("let args =", f"{statement} let args =")
        broken = dataclasses.replace(
            dispatch, shader=dataclasses.replace(dispatch.shader, source=source)
        )
        return dataclasses.replace(scheduled, dispatches=(broken,))

    seen = {}
    monkeypatch.setattr(variants, "generate", sabotaged)
    [kernel] = check_tuned(gpu, softmax, torch.randn(2000, 2048)).kernels
    assert kernel.schedule == str(next(iter(seen)))
    assert "did not compile" in caplog.text and "its result differs" in caplog.text


@pytest.mark.parametrize("masks", [(), (-1e9,), (-1e4, -1e9, -INF)])
@pytest.mark.parametrize(("error", "is_rounding"), [(3e-7, True), (1e-2, False)])
def test_in_16_bits_one_sum_that_cancels_may_be_all_that_differs(masks, error, is_rounding):
    wanted = torch.randn(64, 768).bfloat16()
    for at, mask in enumerate(masks):
        wanted[:, 20 + at :: len(masks)] = mask
    wanted[5, 7] = 5e-6
    found = wanted.clone()
    found[5, 7] += error
    assert agreement._piece_agrees(found.flatten(), wanted.flatten(), 3e-2) == is_rounding


def masked_sums(x, hidden):
    return (x.sum(1) * 1.25).masked_fill(hidden, torch.finfo(x.dtype).min)


@pytest.mark.parametrize("planted", [False, True])
def test_a_huge_element_hides_no_fault_and_cancellation_is_none(gpu, monkeypatch, caplog, planted):
    def generated(kernel, sizes, device, misaligned, schedule):
        scheduled = generate(kernel, sizes, device, misaligned, schedule)
        if seen.setdefault(schedule, len(seen)) == 0 or not planted:
            return scheduled
        *earlier, last = scheduled.dispatches
        shader = dataclasses.replace(last.shader, source=last.shader.source.replace("1.25", "1.27"))
        return dataclasses.replace(
            scheduled, dispatches=(*earlier, dataclasses.replace(last, shader=shader))
        )

    seen = {}
    monkeypatch.setattr(variants, "generate", generated)
    monkeypatch.setattr(search, "_WORTHWHILE", 1e9)  # So that the first candidate is compared.
    x = torch.randn(60, 4096)
    x[::30] -= x[::30].mean(1, keepdim=True)
    with gpu.proving(), counting() as counted:
        gpu.compile(masked_sums, **TUNE)(*gpu.copy([x, torch.arange(60) % 3 > 0]))
    assert counted["tuning_trials"] > 1 and ("its result differs" in caplog.text) == planted


def test_deterministic_algorithms_keep_a_reductions_order(gpu, tuning_file):
    x = torch.randn(40, 512)
    [default] = gpu.check(softmax, x).kernels
    check_tuned(gpu, softmax, x)
    plant_schedule(tuning_file)
    torch.use_deterministic_algorithms(True)
    try:
        with counting() as counted:
            [kernel] = gpu.check(softmax, x, **TUNE).kernels
    finally:
        torch.use_deterministic_algorithms(False)
    assert kernel.schedule == default.schedule and counted["tuning_trials"] == 0


def test_autotune_covers_the_backward_and_leaves_no_trace(gpu):
    model = nn.Sequential(nn.BatchNorm1d(64), nn.Dropout()).to(gpu.device)
    x = torch.randn(128, 64, device=gpu.device)
    model[0].bias.grad = torch.ones_like(model[0].bias)

    def state():
        generator = torch.cuda if gpu.device == "cuda" else torch
        return copy.deepcopy(
            [model.state_dict(), [p.grad for p in model.parameters()], x, generator.get_rng_state()]
        )

    before, options = state(), {"target": gpu.name}
    table = si.autotune(model, (x,), options=options)
    assert_same(state(), before, exact=True)
    assert any("backward" in each.name for each in table.kernels) and table.speedup >= 1
    assert all(each.name[:40] in str(table) for each in table.kernels)
    with counting() as counted:
        report = si.explain(model, x, options=options | TUNE)
    assert counted["tuning_trials"] == 0
    assert {each.schedule for each in report.kernels} >= {each.schedule for each in table.kernels}


def test_autotune_undoes_what_a_function_does_to_tensors_that_it_closes_over(gpu):
    total = torch.zeros(3000, device=gpu.device)
    table = si.autotune(
        lambda x: total.add_(x.sum(0)),
        torch.ones(9, 3000, device=gpu.device),
        options={"target": gpu.name},
    )
    assert table.kernels and not total.any()


def test_another_process_runs_no_trial_and_a_warm_graph_can_be_tuned(gpu, tuning_file):
    script = f"""
        import torch, slang_inductor as si
        from torch._dynamo.utils import counters
        x = torch.randn(40, 96, device={gpu.device!r})
        si.autotune(lambda x: x.softmax(1), x, options={{"target": {gpu.name!r}}})
        print(counters["inductor"]["fxgraph_cache_hit"], si.counters()["tuning_trials"] > 0)
    """
    outputs = [run_python("-c", script) for _ in range(2)]
    tuning_file.unlink()
    outputs.append(run_python("-c", script))
    assert [each.split()[-2:] for each in outputs] == [["0", "True"], ["1", "False"], ["1", "True"]]


def plant_schedule(file, record=None, **schedule):
    document = json.loads(file.read_text())
    [stored] = document["records"]
    stored["schedule"] |= {"lanes": 1, "steps": 3, "x_threads": 2, "r_threads": 16, **schedule}
    stored |= record or {}
    file.write_text(json.dumps(document))


def schedule_in_a_new_graph(gpu, x):
    torch.compiler.reset()
    with fresh_cache():
        [kernel] = gpu.check(softmax, x).kernels
    return kernel.schedule


DAMAGE = {
    "another device": (lambda file: plant_schedule(file, {"device": "cuda: Other"}), "cuda: Other"),
    "another compiler": (lambda file: plant_schedule(file, {"compiler": "Slang 1"}), "Slang 1"),
    "illegal schedule": (lambda file: plant_schedule(file, r_threads=2**20), "damaged record"),
    "text for a number": (lambda file: plant_schedule(file, steps="1); evil("), "damaged record"),
    "cut short": (lambda file: file.write_bytes(file.read_bytes()[:90]), "all records"),
    "newer format": (lambda file: file.write_text('{"format_version": 99, "records": []}'), "99"),
}


def test_records_are_used_and_bad_ones_are_ignored_with_a_warning(gpu, tuning_file, caplog):
    x = torch.randn(40, 512)
    default = schedule_in_a_new_graph(gpu, x)
    check_tuned(gpu, softmax, x)
    plant_schedule(tuning_file)
    good = tuning_file.read_text()
    assert schedule_in_a_new_graph(gpu, x) == "2x16 threads, 1 lanes along r, 3 steps"
    for damage, warning in DAMAGE.values():
        tuning_file.write_text(good)
        damage(tuning_file)
        caplog.clear()
        assert schedule_in_a_new_graph(gpu, x) == default
        assert any(
            warning in each.message for each in caplog.records if each.levelno == logging.WARNING
        )


def test_storing_loses_nothing(tuning_file):
    stored = (ROOT / "tests/data/tuning-1.json").read_text()
    outcome = records.Outcome(records.Schedule((), ("a",)), 1.0, 2.0)
    tuning_file.write_text(stored)
    records.store(records.Key("k", "d", "c"), "name", outcome)
    assert json.loads(tuning_file.read_text())["records"][:-1] == json.loads(stored)["records"]
    tuning_file.write_text(stored[:-9])
    records.store(records.Key("k", "d", "c"), "name", outcome)
    assert [each.read_text() for each in tuning_file.parent.glob("*.unread")] == [stored[:-9]]


@pytest.mark.parametrize("exists", [True, False])
def test_a_link_to_a_shared_file_stays_one(tuning_file, exists):
    shared = tuning_file.parent / "team" / "shared.json"
    tuning_file.symlink_to("team/shared.json")
    if exists:
        shared.parent.mkdir()
        shared.write_text('{"format_version": 1, "records": []}')
        shared.chmod(0o666)
    outcome = records.Outcome(records.Schedule((), ("a",)), 1.0, 2.0)
    records.store(records.Key("k", "d", "c"), "name", outcome)
    assert tuning_file.is_symlink() and len(json.loads(shared.read_text())["records"]) == 1
    assert records.current() and (not exists or shared.stat().st_mode & 0o777 == 0o666)


def test_a_record_of_format_1_still_decides(tuning_file):
    vulkan = present("vulkan")
    document = json.loads((ROOT / "tests/data/tuning-1.json").read_text())
    for record in document["records"]:
        record |= {
            "device": vulkan.runtime.description.model,
            "compiler": vulkan.runtime.toolchain.version,
        }
    tuning_file.write_text(json.dumps(document))
    [kernel] = vulkan.check(lambda x: (x * 2).sum(1), torch.randn(40, 512)).kernels
    assert kernel.schedule == "2x32 threads, 2 lanes along r, 3 steps, parts of 192"


def kinds_of_kernels(x, y, a, b, image, weight):
    return x * 2 + 1, y.cumsum(1), (a @ b).exp(), torch.conv2d(image, weight, padding=1)


def kinds_arguments():
    shapes = (64, 512), (8, 1024), (64, 96), (96, 48), (2, 16, 12, 12), (32, 16, 3, 3)
    return [whole(*shape) / 16 for shape in shapes]


def test_the_first_releases_records_serve_each_kind_of_kernel(tuning_file):
    vulkan = present("vulkan")
    document = json.loads((ROOT / "tests/data/tuning-1-kinds.json").read_text())
    here = {
        "device": vulkan.runtime.description.model,
        "compiler": vulkan.runtime.toolchain.version,
    }
    stored = [record | here for record in document["records"]]
    tuning_file.write_text(json.dumps(document | {"records": stored}))
    report = vulkan.check(kinds_of_kernels, *kinds_arguments())
    chosen = [str(records._schedule(record["schedule"])) for record in stored]
    assert sorted(kernel.schedule for kernel in report.kernels) == sorted(chosen)
