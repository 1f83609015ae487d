"""State that users put on an agent is restored from its serialized form."""

import copy
import io
import logging
import random
import threading
from collections import Counter, defaultdict, deque, namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

from raa_utils.checkpoint import arrays
from raa_utils.checkpoint.deserialize import Deserializer
from raa_utils.checkpoint.serialize import Serializer

CPU = torch.device("cpu")
Pair = namedtuple("Pair", "a b")


@dataclass(frozen=True)
class Item:
    priority: float


def round_trip(saved, fresh, unsupported_paths=()):
    serializer = Serializer(CPU)
    file = io.BytesIO()
    torch.save(serializer.serialize(saved), file)
    assert [name.split()[0] for name in serializer.unsupported_paths] == list(unsupported_paths)
    file.seek(0)
    modules = [value for value in vars(fresh).values() if isinstance(value, nn.Module)]
    return Deserializer(CPU, globals(), modules).deserialize(torch.load(file, weights_only=True), fresh)


VALUES = [
    *(None, True, 2**70, float("inf"), "é", b"", b"\xff", np.float64(0.1), np.uint8(0), np.bool_(True)),
    *(np.array(3.0), np.zeros((0, 2)), np.zeros((2, 0)), np.array([1.0, -0.0]), np.eye(3)[::-1].T, np.zeros(3, bool)),
    *(np.broadcast_to(2, (2, 2)), torch.ones(2, dtype=torch.bfloat16), torch.eye(3)[:, 1], torch.tensor(0)),
    *(
        [],
        (1, [2.0]),
        {3},
        frozenset({(1, 2)}),
        {(0, 1): np.ones(1)},
        deque([Pair(1, Item(2.0))], maxlen=3),
        SimpleNamespace(a=1),
    ),
]


@pytest.mark.parametrize("value", VALUES, ids=repr)
def test_value_is_restored_over_any_initial_value(value):
    for live in [None, 1.5, np.ones(2), torch.ones(2), [9], (), {"stale": 1}]:
        assert repr(round_trip(SimpleNamespace(x=value), SimpleNamespace(x=copy.deepcopy(live))).x) == repr(value)


def test_generators_continue_their_sequences():
    factories = [np.random.default_rng, np.random.RandomState, random.Random, torch.Generator().manual_seed]
    saved = SimpleNamespace(all=[factory(1) for factory in factories], space=gym.spaces.Box(0, 1, seed=1))
    for fresh in (
        SimpleNamespace(all=[], space=gym.spaces.Box(0, 1)),
        SimpleNamespace(all=[factory(2) for factory in factories[:3]], space=saved.space),
    ):
        draws = [
            [*(g.random() for g in x.all[:3]), torch.rand(1, generator=x.all[3]), x.space.sample()]
            for x in (round_trip(saved, copy.deepcopy(fresh)), saved)
        ]
        assert draws[0] == draws[1]


def test_aliasing_is_restored():
    shared, zeros = np.ones(2), np.zeros(2)
    saved = SimpleNamespace(same=[shared, shared], distinct=[np.ones(2), 2 * np.ones(2)])
    saved.self_reference = saved
    restored = round_trip(saved, SimpleNamespace(same=[np.zeros(2), np.zeros(2)], distinct=[zeros, zeros]))
    assert restored.same[0] is restored.same[1] and restored.self_reference is restored
    assert np.array_equal(restored.distinct, saved.distinct)


def test_counter_and_defaultdict_keep_their_types():
    saved = SimpleNamespace(visits=Counter("aab"), table=defaultdict(Counter, {0: Counter("a")}))
    restored = round_trip(saved, SimpleNamespace(visits=Counter(), table=defaultdict(Counter)))
    assert (restored.visits["a"], restored.visits["z"], restored.table[0]["a"], restored.table[0]["z"]) == (2, 0, 1, 0)


def test_networks_created_by_training_are_restored_with_their_attributes():
    class Noisy(nn.Linear):
        calls = 0

    saved = SimpleNamespace(online=Noisy(2, 2), targets=[Noisy(2, 2).eval()])
    saved.online.calls = 7
    restored = round_trip(saved, SimpleNamespace(online=Noisy(2, 2), targets=[]))
    assert torch.equal(restored.targets[0].weight, saved.targets[0].weight) and not restored.targets[0].training
    assert torch.equal(restored.online.weight, saved.online.weight) and restored.online.calls == 7
    with pytest.raises(ValueError, match=r"no Noisy at agent\.online"):
        round_trip(saved, SimpleNamespace())


def test_unsupported_values_are_named_and_keep_their_initial_values():
    def make_state():
        return SimpleNamespace(
            lock=threading.Lock(),
            log=logging.getLogger(),
            inner=SimpleNamespace(n=1, strings=np.array(["a"]), f=lambda: 0),
        )

    fresh, names = make_state(), ["agent.lock", "agent.log", "agent.inner.strings", "agent.inner.f"]
    lock, fresh.inner.n = fresh.lock, 0
    assert round_trip(make_state(), fresh, names).lock is lock and fresh.inner.n == 1


@pytest.mark.parametrize("zeros", [np.zeros, torch.zeros])
@pytest.mark.parametrize("used_row_count", [0, 1, 10, 11, 50])
def test_buffer_is_stored_without_unused_rows_and_loads_into_another_capacity(zeros, used_row_count, monkeypatch):
    monkeypatch.setattr(arrays, "CHUNK_BYTES", 160)
    rows, larger = zeros((50, 4)), zeros((80, 4))
    rows[max(used_row_count - 3, 0) : used_row_count, 2] = 1
    assert (
        sum(chunk.untyped_storage().nbytes() for chunk in arrays.serialize_array(rows)["chunks"])
        == rows[:used_row_count].nbytes
    )
    assert round_trip(SimpleNamespace(rows=rows), SimpleNamespace(rows=larger)).rows is larger
    assert (larger[:50] == rows).all() and not larger[50:].any()
    assert (round_trip(SimpleNamespace(rows=rows), SimpleNamespace(rows=zeros((50, 4)) + 5)).rows == rows).all()
