"""LoRA on every linear layer of a model's blocks, in peft under DDP, on CPU ranks of torchrun."""

import argparse
import json
import statistics
import time

import peft
import torch
import transformers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    for name in ("--lora-rank", "--seq-len", "--micro-batch", "--steps"):
        parser.add_argument(name, type=int, required=True)
    args = parser.parse_args()

    torch.distributed.init_process_group("gloo")
    base = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    settings = peft.LoraConfig(r=args.lora_rank, target_modules="all-linear")
    model = torch.nn.parallel.DistributedDataParallel(
        peft.get_peft_model(base, settings), gradient_as_bucket_view=True, broadcast_buffers=False
    )
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, fused=True)
    tokens = torch.randint(base.config.vocab_size, (args.micro_batch, args.seq_len))
    seconds = []
    for _ in range(args.steps):
        start = time.perf_counter()
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1)
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - start)
    if torch.distributed.get_rank() == 0:
        print(json.dumps({"median_ms": 1e3 * statistics.median(seconds[2:])}), flush=True)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
