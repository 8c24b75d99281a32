"""Every plan for a random graph is valid, and takes the memory that it says."""

import random

import pytest
from oracle import sampled

from foregrad.partition.search import lower_peak
from foregrad.partition.timeline import Buffer, Freedom, Task, Timeline


def random_step(seed):
    """A forward, and one or two backwards that read some of its buffers."""
    draw, given = random.Random(seed), Buffer(0)
    tasks, made = [Task((), [given], freedom=Freedom.OPENS)], [given]

    def task(sources, freedom):
        reads = [*dict.fromkeys(sources)]
        writes = [Buffer(draw.choice([1, 40, 100, 100, 300]) * 1000) for _ in range(draw.choice([1, 1, 1, 2]))]
        alike = [(new, old) for new in writes for old in reads if new.size == old.size and draw.random() < 0.5]
        cost, scratch = draw.choice([2e5, 2e5, 3e6]), draw.choice([0, 0, 0, 50_000])
        tasks.append(Task(reads, writes, cost, scratch, alike, draw.random() < 0.5, freedom))
        return tasks[-1]

    for _ in range(draw.randint(5, 60)):
        freedom = draw.choices([Freedom.FREE, Freedom.FIXED, Freedom.WALL], [20, 2, 1])[0]
        maker = task([made[-1], *draw.choices(made[-8:], k=draw.randint(0, 2))], freedom)
        for buffer in maker.writes if freedom is Freedom.FREE else ():
            buffer.recipe, buffer.may_be_saved = lambda maker=maker: maker, draw.random() < 0.9
        made += maker.writes
    tasks.append(Task((), (), freedom=Freedom.WALL))
    saved, kept = [buffer for buffer in made[::-1] if buffer.may_be_saved and draw.random() < 0.7], []
    for share in (saved[: (cut := draw.randint(0, len(saved) // 2))], saved[max(cut - 2, 0) :]):
        tasks.append(Task((), [flowing := Buffer(100_000)], freedom=Freedom.OPENS))
        for buffer in share:
            flowing, *gradients = task([flowing, buffer, draw.choice(share)][: draw.randint(2, 3)], Freedom.FREE).writes
            kept += [gradient for gradient in gradients if gradient.size < 50_000]
        tasks.append(Task([flowing], (), freedom=Freedom.WALL))
    return [*tasks, Task(kept, (), freedom=Freedom.OPENS)]


def replayed_levels(timeline):
    """Runs the plan with a set of live copies, and checks each read."""
    last_reader = {copy: run for run in timeline.runs for copy in run.inputs.values()}
    alive, levels = set(), []
    for run in timeline.runs:
        assert set(run.inputs) == set(run.task.reads) and alive >= set(run.inputs.values())
        for buffer, copy in run.inputs.items():
            is_saved = copy.birth.part == 0 and buffer.may_be_saved
            assert copy.buffer is buffer and (copy.birth.part == run.part or is_saved or run is timeline.runs[-1])
        dying = {copy for copy in run.inputs.values() if last_reader[copy] is run}
        assert dying >= set(run.overwritten().values())
        alive |= {copy for copy in run.outputs.values() if copy in last_reader or not run.task.skips_unread}
        levels.append(sum(copy.buffer.size for copy in alive - set(run.overwritten().values())) + run.task.scratch)
        alive = {copy for copy in alive - dying if copy in last_reader}
    return levels


@pytest.mark.parametrize("seed", sampled(range(40), 15))
def test_plans_for_random_graphs(seed):
    tasks = random_step(seed)
    lower_peak(least := Timeline(tasks), 0)
    peaks, most = [], Timeline(tasks).peak
    for share in (1, 0.8, 0.6, 0.4, 0.2, 0):
        lower_peak(timeline := Timeline(tasks), budget := least.peak + int(share * (most - least.peak)))
        assert replayed_levels(timeline) == timeline.levels.tolist()
        assert timeline.peak <= budget
        once = [run.task for run in timeline.runs if not run.is_repeat]
        assert sorted(map(id, once)) == sorted(map(id, tasks))
        assert [t for t in once if t.freedom is not Freedom.FREE] == [t for t in tasks if t.freedom is not Freedom.FREE]
        assert all(run.part and run.task.freedom is Freedom.FREE for run in timeline.runs if run.is_repeat)
        assert share < 1 or len(once) == len(timeline.runs)
        peaks.append(timeline.peak)
    assert peaks == sorted(peaks, reverse=True)


def chain(costs):
    """Each layer's backward reads that layer's input."""
    tasks, made = [Task((), [given := Buffer(0)], freedom=Freedom.OPENS)], [given]
    for cost in costs:
        tasks.append(task := Task([made[-1]], [Buffer(1000)], cost))
        task.writes[0].recipe = lambda task=task: task
        made += task.writes
    tasks += [Task((), (), freedom=Freedom.WALL), Task((), (), freedom=Freedom.OPENS)]
    tasks += [Task([buffer], (), 1e5, freedom=Freedom.FIXED) for buffer in made[::-1]]
    return Timeline([*tasks, Task((), (), freedom=Freedom.WALL), Task((), (), freedom=Freedom.OPENS)])


def test_the_cheapest_work_is_repeated():
    lower_peak(timeline := chain([3e3, 1e5] * 20), 25_000)
    assert [run.task.cost for run in timeline.runs if run.is_repeat] == [3e3] * 15


def test_a_long_chain_is_repeated_in_segments():
    lower_peak(timeline := chain([5e4] * 100), 22_000)
    assert timeline.peak <= 22_000 and sum(run.is_repeat for run in timeline.runs) <= 130
