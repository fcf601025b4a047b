"""What frozen weights cost a rank of `IBSync`: extra memory, time in a step, and traffic.

    python benchmarks/library_frozen.py [--floats N] [--lora] [--mode sync] [--json FILE]

Two ranks on loopback train a model of which 99% is frozen, and then the trained part alone. They
begin with different frozen weights, and take turns at stepping. With --lora the model is
distilgpt2 with PEFT's default adapters, which both ranks load from the Hugging Face hub.
"""

import argparse
import contextlib
import json
import multiprocessing
import socket
import statistics
import time
from pathlib import Path

import torch
from library_step import memory_bytes

from ibsync import IBSync

TENSORS, TURNS, WARM_TURNS = 100, 40, 4


def make_model(args, index):
    if args.lora:
        from peft import LoraConfig, get_peft_model
        from transformers import AutoModelForCausalLM

        base = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
        return get_peft_model(base, LoraConfig(fan_in_fan_out=True, target_modules=["c_attn"]))
    torch.manual_seed(index)
    model = torch.nn.ParameterList(torch.randn(args.floats // TENSORS) for _ in range(TENSORS))
    model.requires_grad_(False)[TENSORS // 2].requires_grad_()
    return model


def run_rank(index, port, args, has_frozen, turn, results) -> None:
    torch.set_num_threads(1)
    model = make_model(args, index)
    trained = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.SGD(trained, 1e-3)
    for each in model.parameters():  # A mapped file's pages come in.
        each.grad = torch.randn_like(each) if each.requires_grad else None
        each.data.mul_(1)
    optimizer.step()
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts again.
    before_bytes, steps_ms = memory_bytes("VmRSS"), []
    options = {"port": port, "interface": "lo", "transport": "udp", "mode": args.mode}
    options |= {"server": "127.0.0.1"} if index else {"clients": 1}
    given = model if has_frozen else torch.nn.ParameterList(trained)
    with IBSync(given, optimizer, **options) as sync:
        for count in range(2 * (WARM_TURNS + TURNS)):
            turn.wait()
            if count % 2 == index or args.mode == "sync":
                for each in trained:
                    each.grad.normal_()
                began = time.thread_time()
                optimizer.step()
                steps_ms.append(1000 * (time.thread_time() - began))
    model_bytes = sum(each.nbytes for each in model.parameters())
    sent_bytes = sum(sync.stats().get(f"{kind}_sent_bytes", 0) for kind in ("ucast", "mcast"))
    extra_bytes = memory_bytes("VmHWM") - before_bytes
    results.put((steps_ms[WARM_TURNS:], extra_bytes, extra_bytes / model_bytes, sent_bytes))


def measure(args, has_frozen):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    forking = multiprocessing.get_context("fork")
    shared = port, args, has_frozen, forking.Barrier(2, timeout=300), forking.Queue()
    with contextlib.ExitStack() as stack:
        for index in range(2):
            (rank := forking.Process(target=run_rank, args=(index, *shared))).start()
            stack.callback(rank.join)
        return list(zip(*(shared[-1].get(timeout=600) for _ in range(2)), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--floats", type=int, default=25_000_000)
    parser.add_argument("--lora", action="store_true")
    parser.add_argument("--mode", choices=["async", "sync"], default="async")
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    held, timed = {}, {}
    for name, has_frozen in (("ibsync", True), ("the trained part alone", False)):
        steps_ms, extra_bytes, copies, sent_bytes = measure(args, has_frozen)
        held[name], timed[name] = list(copies), [*steps_ms[0], *steps_ms[1]]
        print(
            f"{name}: {max(extra_bytes) / 1e6:.0f} MB more at the peak, or {max(copies):.2f} "
            f"copies of the model; a step {statistics.median(timed[name]):.2f} ms of its "
            f"thread's time; {sum(sent_bytes) / 1e6:.1f} MB in datagrams"
        )
    if args.json:
        what = "LoRA on distilgpt2" if args.lora else f"{args.floats / 1e6:g} million parameters"
        rows = [
            {"work": f"Extra memory for {what}, mostly frozen", "unit": "copies", "samples": held},
            {"work": f"A step of {what}, mostly frozen", "unit": "ms", "samples": timed},
        ]
        args.json.write_text(json.dumps(rows))


if __name__ == "__main__":
    main()
