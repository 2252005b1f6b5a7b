"""What a snapshot keeps of PyTorch's objects."""

import collections
import copy
import os
import unittest
from unittest import mock

from recorded_rank import rank  # isort: skip

import numpy as np
import torch
from rollcall._adapters.torch import groups, protect
from rollcall._link.messages import Buffer
from rollcall._snapshot.buffers import Mapping
from rollcall._snapshot.layout import read_part
from rollcall._snapshot.packing import pack, unpack
from rollcall._snapshot.passes import Pass
from rollcall._snapshot.session import Session
from rollcall._state.errors import SnapshotMismatch
from rollcall._state.generator_search import find_generators
from rollcall._state.generators import get_states, put_states
from rollcall._state.given import Given
from rollcall._state.record import Record
from rollcall._state.walk import Root

os.environ.update(LOCAL_RANK="0")


class Side:
    """One process's objects. Those of `found` are as a loop's variables, and were not given."""

    def __init__(self, given, found=None):
        framework = protect.framework_of(rank)
        process = mock.Mock(rank=rank, framework=framework, furthest_step=0, sessions=0, script=0)
        process.client.orders.buffers = {"replicated": None}
        process.client.orders.schedule.unreplicated = False
        process.bad_steps.dropped_for = 0
        process.bad_steps.is_tracing = False
        self.session = Session(process, "protect()", ())
        self.objects = {**given, **(found or {})}
        self._given, self._found = Given(self.session.catalog, given), found or {}
        self.session.finder.begin(self.roots(), will_restore=True)
        self.session._baseline = b"{}"

    def roots(self):
        return [*self._given.roots(), [Root(*each) for each in self._found.items()]]


def carry(source, target):
    """Restores one side from the other, through the bytes of a snapshot."""
    draft = source.session._draft(0, source.roots, dict, False)
    buffers = {}
    for name, part in draft.parts.items():
        fd = os.memfd_create("part")
        os.truncate(fd, part.changing.size)
        buffers[name] = Buffer(fd, f"/proc/self/fd/{fd}", part.changing.size)
    draft.write(buffers, {each.id: Mapping(each) for each in buffers.values()}, False)
    arrays = {name: each for x in buffers.values() for name, each in read_part(x).items()}
    target.session.finder.restore(Record(bytes(arrays["/state"].data), arrays))


class Values(unittest.TestCase):
    def test_what_training_has_made_comes_back_as_it_was(self):
        values, restored = {"stale": 1}, {"stale": 1}
        sides = Side({}, {"values": values}), Side({}, {"values": restored})
        values.clear()
        values.update(
            numbers=[np.float16(1.5), np.int64(3), torch.bfloat16, torch.Size([2])],
            window=collections.deque([torch.ones(2, dtype=torch.float8_e5m2)], maxlen=2),
            array=np.arange(6).reshape(2, 3).T,
            tensor=torch.arange(6).reshape(2, 3).T,
            sparse=torch.eye(3).to_sparse(),
            empty=torch.ones(0, 3),
            layer=torch.nn.Linear(1, 2).state_dict(),
        )
        carry(*sides)
        self.assertEqual(repr(restored), repr(values))
        self.assertEqual(restored["tensor"].stride(), values["tensor"].stride())

    def test_a_view_shares_its_memory_again(self):
        old, new = ({"base": torch.zeros(3, 2)} for _ in range(2))
        sides = Side({}, {"held": old}), Side({}, {"held": new})
        old["row"] = old["base"][1]
        carry(*sides)
        new["row"] += 1
        self.assertEqual(new["base"].tolist(), [[0, 0], [1, 1], [0, 0]])

    def test_a_swap_of_two_rows_is_a_change(self):
        old, new = (torch.arange(600_000.0).view(-1, 1000) for _ in range(2))
        sides = Side({}, {"bank": old}), Side({}, {"bank": new})
        old.data[[3, 400]] = old.data[[400, 3]]
        carry(*sides)
        self.assertTrue(new.equal(old))


def training(dtype=torch.float32):
    model = torch.nn.Sequential(torch.nn.Conv2d(2, 2, 2), torch.nn.BatchNorm2d(2))
    model = model.to(dtype, memory_format=torch.channels_last)
    return {"model": model, "optimizer": torch.optim.Adam(model[0].parameters())}


def train(objects, step=True):
    objects["model"](
        torch.ones(2, 2, 3, 3).to(objects["model"][0].weight)
    ).square().sum().backward()
    if step:
        objects["optimizer"].step()


class Training(unittest.TestCase):
    def test_master_weights_added_groups_frozen_layers_and_unused_gradients(self):
        old, new = training(torch.bfloat16), training(torch.bfloat16)
        source, weight = Side(old), old["model"][0].weight
        old["optimizer"].add_param_group({"params": old["model"][1].weight, "lr": 0.5})
        train(old)
        old["optimizer"].state[weight]["master"] = weight.detach().float() + 1e-6
        old["model"][1].bias.requires_grad_(False)
        train(old, step=False)
        carry(source, Side(new))
        torch.testing.assert_close(
            new["model"].state_dict(), old["model"].state_dict(), rtol=0, atol=0
        )
        ours, theirs = new["optimizer"].state_dict(), old["optimizer"].state_dict()
        torch.testing.assert_close(ours["state"], theirs["state"], rtol=0, atol=0)
        self.assertEqual(ours["param_groups"], theirs["param_groups"])
        self.assertTrue(new["model"][0].weight.grad.equal(weight.grad))
        self.assertFalse(new["model"][1].bias.requires_grad)

    def test_a_module_that_was_not_given_is_kept_only_if_training_changes_it(self):
        old, new = ({x: torch.nn.Linear(2, 2) for x in ("average", "teacher")} for _ in range(2))
        sides = Side({}, old), Side({}, new)
        old["average"].weight.data.mul_(0.5)
        carry(*sides)
        self.assertTrue(new["average"].weight.equal(old["average"].weight))
        self.assertFalse(new["teacher"].weight.equal(old["teacher"].weight))

    def test_a_module_and_an_optimizer_that_training_has_made_are_rebuilt(self):
        old, new = {}, {}
        sides = Side({}, {"made": old}), Side({}, {"made": new})
        old.update(training())
        train(old)
        old["best"] = copy.deepcopy(old["model"])
        old["optimizer"].zero_grad()
        old["model"].zero_grad()
        carry(*sides)
        for each in (old, new):
            train(each)
        for name in ("model", "best"):
            torch.testing.assert_close(
                new[name].state_dict(), old[name].state_dict(), rtol=0, atol=0
            )

    def test_weights_of_another_type_are_refused(self):
        with self.assertRaisesRegex(SnapshotMismatch, "float32 .* and float64"):
            carry(Side(training()), Side(training(torch.float64)))

    def test_a_group_that_has_failed_is_doubted(self):
        backend = mock.Mock()
        backend.get_error.return_value.name = "TIMEOUT"
        group = mock.Mock(_device_types=["cuda"], **{"_get_backend.return_value": backend})
        world = torch.distributed.distributed_c10d._world
        formed = mock.patch.object(torch.distributed, "is_initialized")
        with mock.patch.dict(world.pg_map, {group: None}), formed:
            self.assertIn("TIMEOUT", groups.find_doubt())
            backend.get_error.return_value.name = "SUCCESS"
            self.assertEqual(groups.find_doubt(), "")


class Noise(torch.utils.data.Dataset):
    def __len__(self):
        return 40

    def __getitem__(self, index):
        return index + torch.rand(())


def ahead(loader):
    """Reads one batch ahead, as a prefetcher does."""
    iterator = iter(loader)
    batch = next(iterator)
    for following in iterator:
        yield batch
        batch = following
    yield batch


class Prefetcher:
    def __init__(self, loader):
        self.iterable = loader

    def __iter__(self):
        return ahead(self.iterable)


class Position(unittest.TestCase):
    def test_a_pass_goes_on_exactly_from_every_batch(self):
        def loader(**options):
            return torch.utils.data.DataLoader(Noise(), 8, shuffle=True, **options)

        makers = [loader, lambda: loader(generator=torch.Generator().manual_seed(1))]
        makers.append(lambda: Prefetcher(loader()))
        for make, cut in ((make, cut) for make in makers for cut in range(1, 5)):
            data, session = make(), Side({}).session
            begun = Pass(session, data)
            for _ in range(cut):
                next(begun)
                torch.rand(3)
            generators = find_generators(session.catalog, {"data": data})
            generators.update(session.catalog.generators_of_process())
            saved, now = pack(begun.save()), get_states(generators)
            expected = torch.cat([*begun, *data])

            data, session = make(), Side({}).session
            resumed = Pass(session, data)
            resumed.restore(unpack(saved))
            generators.update(find_generators(session.catalog, {"data": data}))
            put_states(generators, now)
            self.assertTrue(torch.cat([*resumed, *data]).equal(expected))


unittest.main()
