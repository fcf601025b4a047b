"""A stock script for `Trainer`, with a tiny GPT-2. A sample's first token is its number."""

import runpy
import sys
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from torch.utils.data import IterableDataset
from transformers import (
    ByT5Tokenizer,
    EarlyStoppingCallback,
    GPT2Config,
    GPT2LMHeadModel,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

from ibsync.integrations.transformers import IBSyncTrainer

TOKENS = 128


def make_samples(count, stride=1):
    rows = (torch.arange(count)[:, None] + stride * torch.arange(8)) % TOKENS
    # Samples have different numbers of labels, so that the averaging of tokens matters.
    return [
        {"input_ids": row, "labels": row.masked_fill(torch.arange(8) > 3 + index % 5, -100)}
        for index, row in enumerate(rows)
    ]


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


class Watcher(TrainerCallback):
    """Tells the test of the rank's steps, and of their samples."""

    def __init__(self, rank, model, stop_at):
        self.rank, self.stop_at, self.samples, self.rates = rank, stop_at, [], []
        self.steps = 0
        model.get_input_embeddings().register_forward_pre_hook(self.note)

    def note(self, module, inputs):
        if module.training:
            self.samples += inputs[0][:, 0].tolist()

    def on_pre_optimizer_step(self, args, state, control, optimizer, **_):
        self.rates.append((state.global_step, optimizer.param_groups[0]["lr"]))

    def on_step_end(self, args, state, control, **_):
        self.steps += 1
        self.rank.note(self.samples)
        self.samples = []
        self.rank.reach(f"step {self.steps}")
        control.should_training_stop |= self.steps == self.stop_at

    def on_epoch_begin(self, args, state, control, **_):
        self.rank.reach(f"job at {int(state.epoch + 0.5)}")

    def on_evaluate(self, args, state, control, **_):
        self.rank.reach("evaluated")

    def on_save(self, args, state, control, **_):
        self.rank.reach("saved")


def run_example(rank, arguments):
    """Run examples/finetune.py on a tiny model in a folder."""
    folder, tokenizer = f"{rank.name}.model", ByT5Tokenizer(extra_ids=0)
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=len(tokenizer), n_positions=64, n_embd=16, n_layer=1, n_head=2)
    GPT2LMHeadModel(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    Path(folder, "text").write_text(Path(__file__).read_text())
    script = Path(__file__).parents[3] / "examples/finetune.py"
    sys.argv = [str(script), "--model", folder, "--text", f"{folder}/text", *arguments]
    runpy.run_path(str(script), run_name="__main__")


def main(rank, plain=False, count=48, stream=False, lora=False, seed=0, resume=None, **options):
    stop_at, patience = options.pop("stop_at", None), options.pop("patience", None)
    given = {} if plain else {"ibsync": options.pop("ibsync", None)}
    torch.manual_seed(seed)
    sizes = {"n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 2, "vocab_size": TOKENS}
    dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    model = GPT2LMHeadModel(GPT2Config(**sizes, **dropouts, bos_token_id=0, eos_token_id=0))
    if lora:
        model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=2, fan_in_fan_out=True))
    train, test = make_samples(count), make_samples(11, stride=options.pop("test_stride", 1))
    defaults = {
        "output_dir": f"{rank.name}.out",
        "use_cpu": True,
        "learning_rate": 0.01,
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 4,
        "num_train_epochs": 2,
        "logging_steps": 2,
        "save_strategy": "no",
    }
    watcher = Watcher(rank, model, stop_at)
    trainer = (Trainer if plain else IBSyncTrainer)(
        model=model,
        args=TrainingArguments(**defaults | options),
        train_dataset=Stream(train) if stream else train,
        eval_dataset=test,
        compute_metrics=lambda predicted: {"samples": len(predicted.label_ids)},
        callbacks=[watcher, *([EarlyStoppingCallback(patience)] if patience else [])],
        **given,
    )
    output = trainer.train(resume_from_checkpoint=resume)
    trainer.save_model(f"{rank.name}.final")
    return {
        "weights": model.state_dict(),
        "output": output._asdict(),
        "logs": list(trainer.state.log_history),
        "best": (trainer.state.best_metric, trainer.state.best_model_checkpoint),
        "rates": watcher.rates,
        "last_rate": trainer.optimizer.param_groups[0]["lr"],
        "metrics": trainer.evaluate(),
        "predicted": torch.from_numpy(trainer.predict(test).predictions),
        "leads": trainer.is_world_process_zero(),
    }
