"""Temporaries share one block of memory, which steps hand on to each other."""

import gc
import random
import threading
import weakref

import pytest
import torch
from oracle import compare, leaf, strict

from foregrad.backends.cpu import memory
from foregrad.backends.cpu.arena import lay_out


def layers(x, weight):
    for _ in range(4):
        x = (x @ weight).softmax(1)
    return x


@pytest.fixture
def blocks(monkeypatch):
    monkeypatch.setattr(memory, "_shared", weakref.WeakValueDictionary())
    return lambda: memory._shared.get(None)


@pytest.mark.parametrize("seed", range(20))
def test_living_buffers_never_overlap(seed):
    chance, lengths = random.Random(seed), (1, 64, 100, 4096, 10_000)
    events, born, alive, together = [], [], set(), []
    for _ in range(60):
        if alive and chance.random() < 0.45:
            alive.remove(dead := chance.choice(sorted(alive)))
            events.append(~dead)
        else:
            alive.add(len(born))
            events.append(chance.randrange(len(lengths)))
            born.append(lengths[events[-1]])
        together.append(set(alive))
    offsets, size = lay_out(lengths, tuple(events))
    for living in together:
        edges = [edge for n in sorted(living, key=offsets.__getitem__) for edge in (offsets[n], offsets[n] + born[n])]
        assert [0, *edges, size] == sorted([0, *edges, size])
    assert all(offset % 64 == 0 for offset in offsets)


@pytest.mark.parametrize("dynamic", [False, True])
def test_one_block_serves_every_call_and_goes_with_the_function(blocks, dynamic):
    compiled, weight, addresses = strict(layers, dynamic=dynamic), torch.randn(64, 64), set()
    for rows in (100, 30, 100, 70):
        x = torch.randn(rows, 64)
        compare(layers(x, weight), compiled(x, weight))
        ((address, size, _),) = blocks().idle
        addresses.add(address)
    assert len(addresses) == 1 and size < 3 * 100 * 64 * 4
    del compiled
    gc.collect()
    assert blocks() is None


def test_threads_do_not_share_a_block():
    compiled, weight, results = strict(layers), leaf(64, 64), {}

    def run(function, x):
        return [(y := function(x, weight), torch.autograd.grad(y[:, 0].sum(), weight)) for _ in range(20)]

    inputs = [torch.randn(500, 64) for _ in range(4)]
    run(compiled, inputs[0])
    threads = [threading.Thread(target=lambda x=x: results.update({x: run(compiled, x)})) for x in inputs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    compare([run(layers, x) for x in inputs], [results[x] for x in inputs])
