import json
import os
import re
import subprocess
from dataclasses import replace

import pytest

from autolaunch.formats.layout import Layout
from autolaunch.formats.placement import EntryCost, Prediction, Slot
from autolaunch.formats.trial import Candidate, Trial
from autolaunch.hardware.cluster import Cluster, Switch
from autolaunch.report.dry_run import dry_run_json, dry_run_text, shell_command
from autolaunch.report.reach import Reach
from tests.report import jobs


def text(job, colour=False):
    return dry_run_text(job.plan, colour)


def rows(job):
    return [re.split(r" {2,}", line.strip()) for line in text(job).splitlines()]


def test_the_rank_table():
    assert rows(jobs.bridged())[2:7] == [
        ["rank", "node", "GPU", "tp", "dp", "CPUs", "NIC", "visible devices"],
        ["0", "box", "0", "0", "0", "0-3", "mlx5_0", "0,2,1,3"],
        ["1", "box", "2", "1", "0", "8-11", "mlx5_0", "0,2,1,3"],
        ["2", "box", "1", "0", "1", "4-7", "mlx5_0", "0,2,1,3"],
        ["3", "box", "3", "1", "1", "12-15", "mlx5_0", "0,2,1,3"],
    ]
    assert ["3", "laptop", "-", "any", "-", "as inherited"] in rows(jobs.on_cpus())


def test_each_axis_has_its_degree_its_number_of_groups_and_its_slowest_link():
    table = rows(jobs.scattered())
    assert ["tp", "8", "8", "NVLink (NV18)", "same"] in table
    assert ["dp", "4", "16", "network, one switch", "network, across 2 leaf switches"] in table
    assert ["tp", "2", "2", "NVLink (NV12)", "one PCIe switch (PIX)"] in rows(jobs.bridged())


def test_times_stand_beside_the_default_orders_and_a_loss_is_shown():
    table = rows(jobs.bridged())
    assert ["tp", "500 ms", "6 s", "92% less", "NVLink of box (300 GB/s)"] in table
    assert ["dp", "2.4 s", "1.2 s", "2 times as long", "PCIe of GPU 0 of box (25 GB/s)"] in table
    assert "saving is in tp: its bottleneck moves from the PCIe of GPU 0 of box (25 GB/s) to" in text(jobs.bridged())


def test_an_unknown_job_shows_no_time():
    assert not re.search(r"\d (s|ms|us)\b|%", text(jobs.bridged().but(basis="unknown")))


def test_unknown_traffic_has_no_table():
    assert "bottleneck" not in text(jobs.bridged().but(basis="unknown"))


@pytest.mark.parametrize("basis", ["unknown", "assumed", "estimated", "traced"])
def test_traffic_that_was_not_recorded_points_to_the_trace(basis):
    job = jobs.bridged().but(basis=basis)
    assert ("--trace" in text(job)) == (basis != "traced")
    assert "--trace" not in dry_run_text(job.plan, False, has_tried_trace=True)


def test_after_a_trial_mapped_means_only_the_mappers_candidate():
    placement = jobs.bridged().plan.placement
    kept = jobs.bridged().but(slots=placement.default_slots, mapped=placement.default).plan
    trial = Trial("default", (Candidate("default", 7.2, 9), Candidate("mapped", 2.9, 9)))
    shown = dry_run_text(replace(kept, trial=trial), False)
    assert re.search(r"traffic +chosen +default", shown)
    assert "The default order is kept after the trial. Its predicted communication time is 7.2 s" in shown
    assert shown.count("mapped") == 1 and "No gain" not in shown


def test_thousands_of_ranks_fit_in_two_screens():
    lines = text(jobs.scattered(nodes=512, leaves=32)).splitlines()
    assert len(lines) < 64
    assert "... 4,072 more ranks; --json lists them all" in lines
    assert any(line.split()[:2] == ["4095", "n511"] for line in lines)
    assert any(re.match(r" *128-255 +leaf1 +n\[1,33,65,.* and 4 more", line) for line in lines)


def test_many_entries_are_cut_to_the_longest():
    prediction = Prediction(820, tuple(EntryCost(f"op{n}", n, "a link", 1) for n in range(41)))
    shown = text(jobs.bridged().but(mapped=prediction, default=prediction))
    assert re.findall(r"op(\d+)", shown) == [str(n) for n in range(40, 28, -1)]
    assert "28 shorter entries" in shown


def test_ranks_outside_the_grid_have_only_their_own_coordinate():
    job = jobs.unmapped(Cluster((jobs.node("box"),)), Layout({"sp": 6}, extra={"vae": 2}))
    assert ["7", "box", "7", "-", "1"] in [row[:5] for row in rows(job)]
    assert ["vae", "2", "1"] in [row[:3] for row in rows(job)]


def test_names_cannot_drive_the_terminal_or_forge_a_line():
    shown = text(jobs.scattered(nodes=16, prefix=jobs.HOSTILE + "\nforged").but(notes=("a\x1b[2Jb",)))
    assert not re.search("[\x1b\u202e]|^forged", shown, re.MULTILINE)
    assert "a\\x1b[2Jb" in shown


def test_colour_changes_no_text():
    coloured = text(jobs.scattered(nodes=16), colour=True)
    assert "\x1b[1m" in coloured
    assert re.sub("\x1b\\[[0-9;]*m", "", coloured) == text(jobs.scattered(nodes=16))


def test_the_command_is_exact():
    assert text(jobs.bridged()).endswith("\n  python -u train.py --lr 3e-4")
    assert "No script was given" in text(jobs.bridged().but(argv=(), command=()))
    words = ["a b", "", "$$", "it's", '{"k": 1}', "two\nlines\t'\\n", "é\x1b[0mabc", os.fsdecode(b"\xffab"), "*"]
    line = shell_command(words)
    assert line.isprintable()
    printed = subprocess.run(["bash", "-c", f"printf '%s\\0' {line}"], capture_output=True, check=True).stdout
    assert printed.split(b"\0")[:-1] == [os.fsencode(word) for word in words]


def test_the_json_object():
    job = jobs.bridged().but(basis="estimated", notes=("a note",), layout=Layout({"tp": 2, "dp": 2}, {"ep": 4, "e": 1}))
    doc = json.loads(json.dumps(dry_run_json(job.mapping), allow_nan=False))
    assert doc.pop("ranks")[1] == {
        **{"rank": 1, "node": "box", "gpu": 2, "local_rank": 1, "cuda_visible_devices": "0,2,1,3"},
        **{"cpus": [8, 9, 10, 11], "nic": "mlx5_0"},
    }
    assert doc.pop("traffic")[0] == {"name": "tp", "mapped": 0.5, "default": 6.0, "bottleneck": "NVLink of box"}
    assert doc == {
        "version": 1,
        "world_size": 4,
        "argv": ["train.py", "--lr", "3e-4"],
        "command": ["python", "-u", "train.py", "--lr", "3e-4"],
        "degrees": {"tp": 2, "dp": 2, "ep": 4, "e": 1},
        "groups": {"tp": [[0, 1], [2, 3]], "dp": [[0, 2], [1, 3]], "ep": [[0, 1, 2, 3]], "e": [[0], [1], [2], [3]]},
        "predicted_seconds": {"mapped": 2.9, "default": 7.2},
        "prediction_basis": {"traffic": "estimated", "assumed_rates": False, "assumed_routing": False},
        "gain_range": None,
        "notes": ["a note"],
        "nodelist": None,
        "trial": None,
    }


def test_json_invents_no_degree_and_keeps_its_times_for_an_unknown_job():
    doc = dry_run_json(jobs.bridged().but(layout=None, basis="unknown").mapping)
    assert (doc["degrees"], doc["groups"]) == ({}, {})
    assert doc["predicted_seconds"] == {"mapped": 2.9, "default": 7.2}
    assert doc["prediction_basis"]["traffic"] == "unknown"


@pytest.mark.parametrize(
    ("members", "link"),
    [
        ("box:0 box:2", "NVLink (NV12)"),
        ("box:0 box:3", "PCIe across sockets (SYS)"),
        ("box:0 box:1 box:2 box:3", "one PCIe switch (PIX)"),  # the group need not use SYS
        ("a:0 b:0", "NVLink between nodes"),
        ("a:0 c:0", "network, one switch"),
        ("a:0 d:0", "network, across 2 leaf switches"),
        ("a:0 d:0 e:0", "network, across 3 leaf switches and 2 levels above them"),
        ("a:0 box:0", "network"),
    ],
)
def test_the_slowest_link_that_a_group_cannot_avoid(members, link):
    leaves = {"a": "l0", "b": "l0", "c": "l0", "d": "l1", "e": "l2"}
    nodes = [jobs.node(name, switch=leaf) for name, leaf in leaves.items()]
    nodes[:2] = [replace(node, nvlink_domain="rack") for node in nodes[:2]]
    parents = {"l0": "p0", "l1": "p0", "l2": "p1", "p0": "core", "p1": "core", "core": None}
    cluster = Cluster((*nodes, *jobs.bridged().cluster.nodes), tuple(Switch(*item) for item in parents.items()))
    slots = [Slot(member[:-2], int(member[-1])) for member in members.split()]
    assert Reach(cluster).slowest([range(len(slots))], slots) == link
