import queue
import re
import threading
import time

import pytest

from rollflow import ConfigError
from rollflow.dataflow import LocalIterator, from_range, waiting
from rollflow.execution import Dequeue
from tests.helpers import run_python


def slow(item):
    time.sleep(0.05)
    return item


def quick(item):
    return item


def forked():
    left, right = LocalIterator("ab", name="letters").duplicate(2)
    return left.for_each(quick).union(right)


def test_text_gives_each_stage_its_inputs_place_and_line(capsys):
    text = forked().explain()
    assert capsys.readouterr().out == text + "\n"
    rows = [re.split(r"\s{2,}", line) for line in text.splitlines()[1:]]
    assert [row[1] for row in rows] == [
        "letters",
        "duplicate(2)",
        "branch 0",
        "for_each(quick)",
        "branch 1",
        "union",
    ]
    line = forked.__code__.co_firstlineno + 2
    source = "return left.for_each(quick).union(right)"
    assert rows[-1] == ["6", "union", "4,5", "driver", f"test_seeing.py:{line}", source]


@pytest.mark.parametrize(("format", "arrow"), [("mermaid", "-->"), ("dot", "->")])
def test_graph_formats_have_every_edge(format, arrow):
    edges = re.findall(rf"s(\d) {arrow} s(\d)", forked().explain(format))
    assert sorted(a + b for a, b in edges) == ["12", "23", "25", "34", "46", "56"]


def test_a_name_stays_text_in_every_format():
    plan = LocalIterator([]).named('"]; a --> <b>\n\x1b[2J\\')
    assert len(plan.explain().splitlines()) == 2
    assert "\x1b" not in plan.explain() + str(plan.profile())
    _, node = plan.explain("mermaid").splitlines()
    assert re.fullmatch(r'  s1\["([\w .,()]|#\d+;|<br/>)*"\]', node)
    _, _, node, _ = plan.explain("dot").splitlines()
    assert re.fullmatch(r'  s1 \[label="([^"\\]|\\.)*"\];', node)
    with pytest.raises(ConfigError, match="Did you mean 'mermaid'"):
        plan.explain("mermade")


def test_a_planted_slow_stage_is_the_bottleneck():
    plan = LocalIterator(range(9)).for_each(quick).for_each(slow).batch(2).for_each(quick)
    assert plan.profile().bottleneck is None
    plan.take(2)
    profile = plan.profile(reset=True)
    assert (profile.bottleneck.name, profile.bottleneck.own_s >= 0.2) == ("for_each(slow)", True)
    assert [stage.items for stage in profile.stages] == [4, 4, 4, 2, 2]
    assert "Bottleneck: for_each(slow) (test_seeing.py:" in str(profile)
    assert plan.profile().stages[2].items == 0


@pytest.mark.slow
def test_a_planted_slow_remote_stage_is_the_bottleneck(ray_cluster):
    def sleepy(item):
        time.sleep(0.1)

    plan = from_range(20).for_each(abs).for_each(sleepy).gather_sync().for_each(quick)
    plan.take(2)
    plan.profile(reset=True)
    plan.take(8)
    profile = plan.profile()
    assert profile.bottleneck[:2] == ("for_each(sleepy)", "2 actors")
    assert (profile.bottleneck.items, profile.stages[3].waiting_s > 0.2) == (8, True)
    assert "for_each(sleepy)  2      2 actors" in plan.explain()


def test_a_long_wait_is_reported_and_counts_as_the_bottleneck(monkeypatch, caplog):
    monkeypatch.setattr(waiting, "STALL_NOTICE_AFTER_S", 0.05)
    late, full = queue.Queue(), LocalIterator(range(9)).duplicate(2, max_lag=1)[0]
    plan = Dequeue(late).union(full)
    timer = threading.Timer(0.4, late.put, ["late"])
    timer.start()
    assert plan.take(2) == [0, "late"]
    timer.join()
    assert re.search(
        r"Dequeue .* awaits an item in its queue\n  branch 0 .* awaits branch 1", caplog.text
    )
    assert plan.profile().bottleneck.name == "Dequeue"


def test_pdb_works_inside_any_operator():
    printed = run_python("""
        import io, pdb, sys
        from rollflow.execution import ParallelRollouts
        from rollflow.testing import stand_in_workers

        def look(batch):
            commands = io.StringIO("p batch.count * 111\\nc\\n")
            pdb.Pdb(stdin=commands, stdout=sys.stdout).set_trace()
            return batch

        def generator(batches):
            yield from map(look, batches)

        raw = ParallelRollouts(stand_in_workers(), mode="raw")
        raw.for_each(look).gather_sync().for_each(look).transform(generator).take(1)
    """)
    assert printed.count("666") == 3
