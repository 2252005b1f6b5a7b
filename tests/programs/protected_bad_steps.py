"""A script in which one sample, or one rank's gradient, is NaN.

Its arguments are who runs the loop (batches, steps, trainer or lightning), and any of these:
  always      sample 123 is NaN whenever it is loaded
  once        the same, only in the first generation
  gradient    in the first generation, rank 1 has a NaN gradient in step 17 and a finite loss
  flaky       the same in steps 9, 17 and 25, each in a generation of its own
  by-itself   the script leaves out the bad batch, on every rank
  scaler      a GradScaler overflows now and then
  mask        a parameter has -inf in it from the start
  fsdp        the model is sharded
"""

import os
import sys
import time

import faults
import torch
import torch.distributed as dist
from torch import nn

USES = set(sys.argv[1:])
SAMPLES, BATCH, BAD_SAMPLE = 240, 2, 123
RANKS, IS_FIRST = int(os.environ["WORLD_SIZE"]), faults.GENERATION == 1

# By generation and index.
BAD_GRADIENTS = [(1, 16)] * ("gradient" in USES) + [(1, 8), (2, 16), (3, 24)] * ("flaky" in USES)


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        is_bad = index == BAD_SAMPLE and ("always" in USES or ("once" in USES and IS_FIRST))
        inputs = torch.arange(4.0).mul(index).sin()
        return {"inputs": inputs * float("nan") if is_bad else inputs, "labels": inputs.sum()}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(4, 7), nn.BatchNorm1d(7), nn.Linear(7, 1)
        self.mask = nn.Parameter(torch.tensor([0, float("-inf") if "mask" in USES else 0.0]))

    def forward(self, inputs, labels):
        time.sleep(0.02)
        guess = self.last(self.norm(self.first(inputs))).squeeze(1)
        return {"loss": (guess - labels).square().mean() * self.mask.exp().sum()}


def is_bad_anywhere(batch):
    count = batch["inputs"].isnan().sum()
    dist.all_reduce(count)
    return bool(count)


def own_loop():
    import rollcall

    dist.init_process_group("gloo")
    if "fsdp" in USES:
        from torch.distributed.fsdp import fully_shard

        model = fully_shard(bare, mesh=dist.init_device_mesh("cpu", (RANKS,)))
    else:
        model = nn.parallel.DistributedDataParallel(bare)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    scaler = torch.amp.GradScaler("cpu", 2.0**126, growth_interval=4, enabled="scaler" in USES)
    share = torch.utils.data.Subset(Samples(), range(dist.get_rank(), SAMPLES, RANKS))
    loader = torch.utils.data.DataLoader(share, BATCH)
    run, batches = rollcall.protect(model=model, optimizer=optimizer), list(loader)

    def train_on(number, batch):
        if "by-itself" in USES and is_bad_anywhere(batch):
            return
        optimizer.zero_grad()
        loss = model(**batch)["loss"]
        if faults.RANK == "1" and (faults.GENERATION, number) in BAD_GRADIENTS:
            loss.register_hook(lambda gradient: gradient * float("nan"))
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        faults.after_step(number + 1)

    if "steps" in USES:
        for number in run.steps(len(batches)):
            train_on(number, batches[number])
    else:
        for number, batch in enumerate(run.batches(loader)):
            train_on(number, batch)
    return {"last": number}


def trainer():
    import transformers

    arguments = transformers.TrainingArguments(
        "output",
        use_cpu=True,
        per_device_train_batch_size=BATCH,
        gradient_accumulation_steps=2,
        num_train_epochs=2,
        save_strategy="no",
        disable_tqdm=True,
        report_to=[],
    )
    output = transformers.Trainer(bare, arguments, train_dataset=Samples()).train()
    return {"last": output.global_step}


def lightning_fit():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = bare

        def training_step(self, batch):
            return self.model(**batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.01)

    fit = lightning.Trainer(
        accelerator="cpu",
        devices=1,
        num_nodes=RANKS,
        strategy="ddp",
        max_epochs=2,
        accumulate_grad_batches=2,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    fit.fit(Module(), torch.utils.data.DataLoader(Samples(), BATCH))
    return {"last": fit.global_step}


torch.manual_seed(0)
bare = Model()
loop = trainer if "trainer" in USES else lightning_fit if "lightning" in USES else own_loop
more = loop()
values = [getattr(x, "_local_tensor", x) for x in bare.state_dict().values()]
faults.report(bare, has_nan=any(bool(x.isnan().any()) for x in values), **more)
dist.destroy_process_group()
