"""torch_language_model.py STEPS trainer|zero2: trains a small GPT-2, with pauses in protection.

With --never-pause it has none.
"""

import os
import sys

import fashion
import pausing
import torch
import transformers

STEPS, RANK, BATCH_SIZE = int(sys.argv[1]), int(os.environ["RANK"]), 4


def after_step(step):
    fashion.trace(RANK, step)
    if "--never-pause" not in sys.argv:
        pausing.before_step(step)


def with_trainer(model, samples):
    class Trace(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            after_step(state.global_step)

    arguments = transformers.TrainingArguments(
        "saved",
        per_device_train_batch_size=BATCH_SIZE,
        max_steps=STEPS,
        save_strategy="no",
        use_cpu=True,
        ddp_find_unused_parameters=False,
        disable_tqdm=True,
        report_to=[],
    )
    transformers.Trainer(model, arguments, train_dataset=samples, callbacks=[Trace]).train()


def with_zero2(model, samples):
    import deepspeed
    import rollcall

    # Its own all-reduce through shared memory would take minutes to compile.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed("gloo")
    zero = {"stage": 2, "reduce_bucket_size": 2_000_000, "allgather_bucket_size": 2_000_000}
    engine, _, loader, _ = deepspeed.initialize(
        model=model,
        optimizer=torch.optim.AdamW(model.parameters(), fused=True),
        training_data=samples,
        config={"train_micro_batch_size_per_gpu": BATCH_SIZE, "zero_optimization": zero},
    )
    for batch in rollcall.protect(engine=engine).batches(loader):
        engine.backward(engine(**batch).loss)
        engine.step()
        after_step(engine.global_steps)


def main():
    config = transformers.GPT2Config(
        vocab_size=2048, n_positions=64, n_embd=128, n_layer=4, n_head=4
    )
    rows = torch.randint(2048, (STEPS * BATCH_SIZE * int(os.environ["WORLD_SIZE"]), 64))
    samples = [{"input_ids": row, "labels": row} for row in rows]
    train = {"trainer": with_trainer, "zero2": with_zero2}[sys.argv[2]]
    train(transformers.GPT2LMHeadModel(config), samples)
    torch.distributed.destroy_process_group()


main()
