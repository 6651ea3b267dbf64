"""The counter catalog, on invented definitions with known answers and on AMD's own files."""

import csv
import json
import math
import re
import shutil
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from distprof import commands
from distprof.contract.errors import UserError
from distprof.counters import agent, blocks, catalog, definitions, expression, planner, request
from distprof.counters.evaluator import evaluate
from tests.support import ROOT, VENDOR_DATA

DATA = ROOT / "tests/data/counters"
RAW = {f"{b}_{n}": (b, n) for b in ("SQ", "TCC", "TA", "SPI") for n in range(12)}
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16"]


@pytest.fixture(autouse=True)
def no_gpu_and_no_rocm(tmp_path, monkeypatch):
    monkeypatch.setattr(agent, "KFD_NODES", tmp_path / "nodes")
    monkeypatch.setenv("ROCPROFILER_METRICS_PATH", str(tmp_path))
    monkeypatch.delenv("DISTPROF_COUNTER_DEFS", raising=False)


@pytest.fixture
def install(tmp_path):
    """Installs RAW and the given metrics as ROCm's definitions."""

    def write(architecture="gfx942", raw=RAW, **metrics):
        fields = {name: {"block": block, "event": event} for name, (block, event) in raw.items()}
        fields |= {name: {"expression": text} for name, text in metrics.items()}
        document = {name: {"architectures": {architecture: each}} for name, each in fields.items()}
        (tmp_path / "config.yaml").write_text(json.dumps(document))
        return catalog.load(architecture)

    return write


def vendor(name):
    if not (VENDOR_DATA / name).exists():
        pytest.skip("AMD's files are not here")
    return VENDOR_DATA / name


def total(block, numbers):
    return "+".join(f"{block}_{number}" for number in numbers)


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("schema", ["listed", "mapped"])
def test_both_schemas_as_editors_save_them(tmp_path, schema, encoding):
    path = tmp_path / "counter_defs.yaml"
    path.write_text((DATA / f"{schema}.yaml").read_text(), encoding, newline="\r\n")
    known = catalog.load("gfx942")
    assert known.by_id(1) == definitions.Counter("TCC_FOUND", "Lines found.", path, "TCC", 17)
    assert known.resolve("JobsPerUnit").constants == {"simd_count", "simd_per_cu"}
    assert catalog.load("GFX90A:xnack-").find("TCC_FOUND").event == 0
    assert "(only of gfx1030, gfx942)" in catalog.load("gfx90a").problem("SQ_JOBS")


def test_rocm_and_the_gpu_are_found(tmp_path, monkeypatch):
    with pytest.raises(UserError, match=r"found no counter_defs\.yaml or config\.yaml"):
        catalog.load()
    monkeypatch.delenv("ROCPROFILER_METRICS_PATH")
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    (tmp_path / "share/rocprofiler-sdk").mkdir(parents=True)
    shutil.copy(DATA / "listed.yaml", tmp_path / "share/rocprofiler-sdk/config.yaml")
    with pytest.raises(UserError, match=r"--arch .* gfx1030, gfx90a, gfx942"):
        catalog.load()
    for node, version in ((0, 0), (2, 90010), (10, 90402)):
        (tmp_path / f"nodes/{node}").mkdir(parents=True)
        text = f"simd_count 416\ngfx_target_version {version}\n"
        (tmp_path / f"nodes/{node}/properties").write_text(text)
    (tmp_path / "nodes/1").mkdir()  # hidden by a cgroup
    found = catalog.load().agent
    assert (found.architecture, found.constants["simd_count"]) == ("gfx90a", 416)


def test_own_definitions_add_and_replace(install, monkeypatch):
    install(JobsPerUnit="1")
    monkeypatch.setenv("DISTPROF_COUNTER_DEFS", str(DATA / "mapped.yaml"))
    known = catalog.load("gfx942")
    assert {"SQ_0", "SQ_JOBS"} <= known.counters.keys()
    assert known.resolve("JobsPerUnit").readings == {catalog.Reading("SQ_JOBS")}


BAD_FILES = {
    "holds no counter definitions": "",
    "line 2: not valid YAML": "A:\n\tb: 1",
    "nested more than 20": "- " * 100_000,
    "aliases expanded": "a0: &a0 [x]\n"
    + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12)),
    "larger than the limit": "#" * (5 << 20),
    "longer than": "A: " + "1:" * 20_000 + "1",
    "YAML tags": "A: !!bool maybe",
    "binary": "A\0",
    "A needs 'architectures:'": "A: &a [*a]",
    "A needs either": "A: {architectures: {gfx942: {block: SQ}}}",
    "not a counter name": "a b: 1",
    "needs 'counters:'": "rocprofiler-sdk:",
    "schema-version": "rocprofiler-sdk: {counters-schema-version: 2, counters: []}",
}


@pytest.mark.parametrize("reason", BAD_FILES)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, reason):
    (tmp_path / "bad.yaml").write_text(BAD_FILES[reason])
    with pytest.raises(UserError, match=rf"^[^\n]*bad\.yaml[^\n]*{reason}[^\n]*$"):
        definitions.read(tmp_path / "bad.yaml")


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("Other", "cycle: Metric -> Other -> Metric"),
        ("SQ_1 + * 2", "at character 8, but found '*'"),
        ("-1", "at character 1"),
        ("reduce(SQ_1,mean)", "'avr' at character 13"),
        ("select(SQ_1,[DIMENSION_XCC=[0:3]])", "found ':'"),
        ("(" * 999 + "1" + ")" * 999, "nested more than 32"),
        ("sq_11", "lacks sq_11: sq_11 is not a counter of gfx942; did you mean SQ_11"),
        ("accumulate(TA_1,HIGH_RES)", "no raw SQ counter"),
        ("Link0", "more than 32 other metrics"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_metric_is_named_and_spoils_no_other(install, text, reason):
    known = install(Metric=text, Other="Metric", **{f"Link{n}": f"Link{n + 1}" for n in range(50)})
    assert known.problem("Metric").startswith("Metric ")
    assert reason in known.problem("Metric")
    assert known.problem("SQ_1") is None


def _joined(parts):
    (left, a), operator, (right, b) = parts
    value = {"+": a + b, "-": a - b, "*": a * b, "/": a / b if b else 0.0}[operator]
    return f"({left} {operator}{right})", value


@given(
    st.recursive(
        st.integers(0, 99).map(lambda n: (str(n), float(n))),
        lambda inner: st.tuples(inner, st.sampled_from("+-*/"), inner).map(_joined),
        max_leaves=12,
    )
)
def test_any_arithmetic_has_its_value(case):
    metric = definitions.Counter("M", "", Path(), expression=case[0])
    known = catalog.Catalog({"gfx942": {"M": metric}}, agent.typical("gfx942"))
    assert evaluate(known, "M", {}).tolist() == [case[1]]


@given(st.lists(st.sampled_from([*"()[],=+/.1A \né²", "reduce(", "select(", ",sum)"])).map("".join))
def test_any_text_parses_or_is_refused_with_a_place(text):
    try:
        tree = expression.parse(text)
    except expression.ExpressionError as error:
        assert 1 <= int(re.search(r"character (\d+)", str(error))[1]) <= len(text) + 1
    else:
        assert expression.parse(f"({text}\n)") == tree


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("10 - 4 - 2*6/4/3 + .5e1 // a comment", [10]),
        ("+".join("1" * 3000), [3000]),
        ("reduce(TCC_0,sum)/simd_count", [127 * 64 / 1216]),
        ("reduce(TCC_0,avr) + reduce(TCC_0,min)", [63.5]),
        ("reduce(TCC_0,max,[DIMENSION_INSTANCE])", range(15, 128, 16)),
        ("reduce(2*TCC_0,min,[DIMENSION_XCC])", range(0, 32, 2)),
        ("select(TCC_0,[DIMENSION_XCC=[2],DIMENSION_INSTANCE=[5]])", [37]),
        ("8/select(TCC_0,[DIMENSION_INSTANCE=[0,2,4],DIMENSION_XCC=[0]])", [0, 4, 2]),
        ("reduce(accumulate(SQ_0,LOW_RES),sum)/reduce(SQ_0,sum)", [10]),
    ],
    ids=lambda value: str(value)[:30],
)
def test_metrics_of_two_dispatches(install, text, expected):
    samples = {"TCC_0": [range(128)] * 2, "SQ_0": [1, 2], "accumulate(SQ_0,LOW_RES)": [10, 20]}
    result = evaluate(install(M=text), "M", samples)
    assert np.broadcast_to(result, (2, len(expected))).tolist() == [list(expected)] * 2


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("TCC_0+SQ_0", "128 samples on its left, 2"),
        ("TA_0*num_gws", "without TA_0, num_gws"),
        ("select(TCC_0,[DIMENSION_XCC=[8]])", "the last is 7"),
        ("select(SQ_0,[DIMENSION_XCC=[0]])", "its 2 samples are not known"),
    ],
)
def test_what_cannot_be_computed(install, text, reason):
    with pytest.raises(UserError, match=reason):
        evaluate(install(M=text), "M", {"TCC_0": range(128), "SQ_0": [1, 2]})


@given(st.dictionaries(st.sampled_from(expression.DIMENSIONS), st.integers(1, 9)), st.data())
def test_indices_and_coordinates_convert_both_ways(sizes, data):
    index = data.draw(st.integers(0, math.prod(sizes.values()) - 1))
    place = blocks.coordinates(sizes, index)
    assert tuple(place.values()) == np.unravel_index(index, tuple(sizes.values()))
    assert blocks.flat_index(sizes, place) == index


def test_a_sample_has_a_place(install):
    known = install()
    assert known.place("TCC_0[37]")[1] == {"XCC": 2, "INSTANCE": 5}
    assert "outside 0 to 127" in known.problem("TCC_0[128]")
    with pytest.raises(UserError, match="ask for TCC_0, or define"):
        request.check(["TCC_0[37]"], "gfx942")


@pytest.mark.parametrize(
    ("names", "passes"),
    [
        ([f"SQ_{n}" for n in range(8)] + ["TA_0", "TA_1", "Constant"], 1),
        ([f"SQ_{n}" for n in range(9)], 2),
        (["High", *(f"SQ_{n}" for n in range(7))], 1),
        (["High", *(f"SQ_{n}" for n in range(1, 8))], 2),
        (["High", "Low", *(f"SQ_{n}" for n in range(1, 6))], 2),
        (["SPI_FREE", *(f"SPI_{n}" for n in range(6))], 1),
    ],
)
def test_registers_limit_a_pass(install, names, passes):
    known = install(
        raw=RAW | {"SPI_FREE": ("SPI", 1 << 24)},
        High="accumulate(SQ_0,HIGH_RES)",
        Low="accumulate(SQ_0,LOW_RES)",
        Constant="simd_count",
    )
    assert len(planner.plan(known, names).passes) == passes


def test_gfx10_adds_a_grbm_counter(install):
    assert planner.plan(install("gfx1030"), ["SQ_0"]).passes[0].registers == {"GRBM": 1, "SQ": 1}


def test_the_plan_beats_first_fit(install):
    # Largest first gives 4+3, 3+2+2 and 2; the best is 4+2+2 and 3+3+2.
    groups = [(0, 1, 2, 3), (4, 5, 6), (7, 8, 9), (10, 11), (12, 13), (14, 15)]
    metrics = {f"M{group[0]}": total("SQ", group) for group in groups}
    known = install(raw={f"SQ_{n}": ("SQ", n) for n in range(16)}, **metrics)
    assert len(planner.plan(known, metrics).passes) == 2


def test_a_refusal_gives_lists_that_are_accepted(install):
    install(A=total("TCC", range(3)), B=total("TCC", range(2, 5)), Wide=total("TA", range(3)))
    with pytest.raises(UserError, match=r"need 2 passes.* inputs of Wide") as refusal:
        request.check(["A", "B", "Wide"], "gfx942")
    lists = re.findall(r"--counters (\S+)", str(refusal.value))
    assert lists == ["A,TA_0,TA_1", "B,TA_2"]
    for each in lists:
        request.check(request.read_list(each), "gfx942")


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_lists_as_users_write_them(tmp_path, encoding):
    text = "# mine\n\npmc: A  B # two\n pmc : C[1],A\n\ngpu:\nrange: \nkernel:"
    (tmp_path / "list").write_text(text, encoding, newline="\r\n")
    assert request.read_list(str(tmp_path / "list")) == ["A", "B", "C[1]"]
    assert request.read_list(" A, B;C[1] A,") == ["A", "B", "C[1]"]


@pytest.mark.parametrize(
    ("text", "reason"),
    [("pmc:", "no counters"), ("pmc: A\nB", "line 2"), ("gpu: 1", "no gpu:"), (None, "not a file")],
)
def test_a_bad_list_is_refused_with_its_cause(tmp_path, text, reason):
    if text:
        (tmp_path / "list").write_text(text)
    with pytest.raises(UserError, match=reason):
        request.read_list(str(tmp_path / "list"))


def test_the_command(install, capsys, tmp_path):
    def output(*words):
        assert commands.main(["counters", "--arch", "gfx942", *words]) == 0
        return capsys.readouterr().out

    install(Pair="TA_0/TA_1 // \x1b[2J", Broken="Absent")
    assert re.search(r"Broken +derived +UNUSABLE.*lacks Absent", output("list"))
    assert len(json.loads(output("list", "tcc_", "--json"))["counters"]) == 12
    assert r"// \x1b[2J" in output("show", "Pair")
    assert json.loads(output("show", "12", "--json"))["dimensions"] == {"XCC": 8, "INSTANCE": 16}
    assert "XCC=2, INSTANCE=5" in output("show", "TCC_0[37]")
    assert "Lines found." in output("show", "TCC_FOUND", "--defs", str(DATA / "listed.yaml"))
    (tmp_path / "list").write_text("pmc: TA_2")
    plan = output("plan", "Pair,SQ_0", "-i", str(tmp_path / "list"), "--json")
    assert json.loads(plan) == {"passes": [["SQ_0", "TA_0", "TA_1"], ["TA_2"]]}
    assert "TA 2/2\n  --counters Pair\n" in output("plan", "Pair")


@pytest.mark.parametrize("name", ["counter_defs.yaml", "counter_defs.old-schema-2024-10.yaml"])
def test_every_vendor_expression_resolves(name):
    known = definitions.read(vendor(f"counters/{name}"))
    for architecture in known:
        each = catalog.Catalog(known, agent.typical(architecture))
        assert list(filter(None, map(each.problem, each.counters))) == []


def test_blocks_match_the_vendors_library():
    measured = json.loads(vendor("counters/aqlprofile_limits_measured.json").read_text())
    ours = {"XCD": "XCC", "SE": "SHADER_ENGINE", "SA": "SHADER_ARRAY"}
    for architecture, gpu in measured.items():
        for block, facts in gpu["blocks"].items():
            sizes = blocks.dimensions(block, agent.typical(architecture))
            assert list(sizes.items()) == [(ours.get(d, d), n) for d, n in facts["dims"].items()]
            assert blocks.registers(block) == facts["max_accepted"]


@pytest.mark.parametrize(("gpu", "arch"), [("MI200", "gfx90a"), ("MI300X_A1_rocpd", "gfx942")])
def test_no_more_passes_than_the_vendors_lists(gpu, arch):
    folder = vendor(f"pmc_vcopy/{gpu}/perfmon")
    found = definitions.read(vendor("counters/counter_defs.yaml"), *folder.glob("*.yaml"))
    for level in ("SQ_IFETCH_LEVEL", "SQ_INST_LEVEL_LDS", "SQ_INST_LEVEL_SMEM"):  # files not kept
        name, text = f"{level}_ACCUM", f"accumulate({level},HIGH_RES)"
        found[arch][name] = definitions.Counter(name, "", folder, expression=text)
    known = catalog.Catalog(found, agent.typical(arch))
    lists = [request.read_list(str(path)) for path in folder.glob("*.txt")]
    assert {len(planner.plan(known, names).passes) for names in lists} == {1}
    passes = planner.plan(known, [name for names in lists for name in names]).passes
    assert len(passes) <= len(lists)
    for each in passes:
        used = Counter(known.find(name).block for name in each.raw)
        assert all(count <= blocks.registers(block) for block, count in used.items())


def test_the_vendors_sums_are_reproduced():
    known = catalog.load("gfx942", str(vendor("counters/counter_defs.yaml")))
    values = defaultdict(lambda: np.zeros(3))
    with vendor("pmc_vcopy/MI300X_A1_rocpd/pmc_perf.csv").open() as file:
        for row in csv.DictReader(file):
            values[row["Counter_Name"]][int(row["Dispatch_ID"]) - 1] = float(row["Counter_Value"])
    agreeing = set()
    for raw in [n[:-3] for n in values if n.endswith("[0]") and f"{n[:-3]}_sum" in values]:
        samples = {raw: np.stack([values[f"{raw}[{n}]"] for n in range(128)], axis=-1)}
        assert (evaluate(known, f"{raw}[37]", samples)[:, 0] == values[f"{raw}[37]"]).all()
        if (evaluate(known, f"{raw}_sum", samples)[:, 0] == values[f"{raw}_sum"]).all():
            agreeing.add(raw)
    # The other six were counted in other runs of the program than their inputs, and differ.
    assert len(agreeing) == 8
    assert agreeing >= {"TCC_BUBBLE", "TCC_WRITE", "TCC_EA0_WRREQ", "TCC_HIT"}
