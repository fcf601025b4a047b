"""Fine-tunes distilgpt2 with Transformers, whole or with LoRA, by ibsync or by DDP.

    pip install "ibsync[transformers]" peft
    python examples/finetune.py --lora
    IBSYNC_PEERS=node0,node1 IBSYNC_PORT=7000 python examples/finetune.py
    torchrun --nnodes 2 --node-rank $NODE --master-addr node0 examples/finetune.py --ddp

The text is the language reference that comes with Python, or the file that --text names.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, set_seed

from ibsync.integrations.transformers import IBSyncTrainer

CONTEXT, BATCH, TEST_PASSAGES = 64, 4, 64


def cut_text(tokens: list[int]) -> tuple[list[dict], list[dict]]:
    """Return passages to train on, and some from all over the text to test on."""
    passages = torch.tensor(tokens).unfold(0, CONTEXT, CONTEXT)
    samples = [{"input_ids": each, "labels": each} for each in passages]
    gap = max(10, len(samples) // TEST_PASSAGES)
    return [each for index, each in enumerate(samples) if index % gap], samples[::gap]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--text", type=Path)
    parser.add_argument("--lora", action="store_true", help="train adapters of rank 8")
    parser.add_argument("--ddp", action="store_true", help="use the plain Trainer")
    parser.add_argument("--steps", type=int, default=200, help="as DDP counts them")
    parser.add_argument("--output", default="finetuned")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    try:
        text = args.text.read_text(errors="replace") if args.text else "".join(topics.values())
        tokenizer = AutoTokenizer.from_pretrained(args.model)
        model = AutoModelForCausalLM.from_pretrained(args.model)
    except OSError as error:
        parser.error(f"{error} Check --text and --model.")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token  # The collator asks for one.
    tokens = tokenizer(text, verbose=False)["input_ids"]
    if args.steps < 1 or len(tokens) < 20 * CONTEXT:
        parser.error(f"It needs at least one step, and {20 * CONTEXT} tokens of text.")
    train, test = cut_text(tokens)

    set_seed(args.seed)
    if args.lora:
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=8, fan_in_fan_out=True))
    arguments = TrainingArguments(
        args.output,
        max_steps=args.steps,
        per_device_train_batch_size=BATCH,
        per_device_eval_batch_size=BATCH,
        learning_rate=2e-3 if args.lora else 1e-4,
        warmup_steps=args.steps // 10,
        logging_steps=10,
        save_strategy="no",
        seed=args.seed,
        use_cpu=not torch.cuda.is_available(),
        ddp_find_unused_parameters=False,
        disable_tqdm=True,
    )
    trainer = (Trainer if args.ddp else IBSyncTrainer)(
        model, arguments, train_dataset=train, eval_dataset=test, processing_class=tokenizer
    )
    before = trainer.evaluate()["eval_loss"]
    seconds = trainer.train().metrics["train_runtime"]
    after = trainer.evaluate()["eval_loss"]
    trainer.save_model()
    if trainer.is_world_process_zero():
        print(f"Test loss: {before:.4f} before, {after:.4f} after {seconds:.1f} s of training")


if __name__ == "__main__":
    main()
