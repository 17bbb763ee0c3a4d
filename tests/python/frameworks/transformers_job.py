import peft
import torch
import transformers
from common import (
    ACCUMULATE,
    ADAMW,
    FOLDER,
    IS_STOCK,
    ROOT,
    STEP_ROWS,
    VOCABULARY,
    keep,
    rows,
    weights_of,
)

if IS_STOCK:
    from transformers import Trainer
else:
    from lockstep.torch import ShardedAdamW
    from lockstep.transformers import Trainer

DATA = [{key: row[key] for key in ("input_ids", "labels")} for row in rows()]


def llama(lora):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY, num_attention_heads=2, tie_word_embeddings=True, **sizes
    )
    model = transformers.LlamaForCausalLM(config)
    adapter = peft.LoraConfig(r=2, task_type="CAUSAL_LM", init_lora_weights=False)
    return peft.get_peft_model(model, adapter) if lora else model


def train(name, resume=None, lora=False, own=None, **settings):
    settings = {"max_grad_norm": 0.01 if lora else 0.2, "save_steps": 2} | settings
    arguments = transformers.TrainingArguments(
        FOLDER / name,
        per_device_train_batch_size=STEP_ROWS // ACCUMULATE // (1 if IS_STOCK else 2),
        gradient_accumulation_steps=ACCUMULATE,
        per_device_eval_batch_size=STEP_ROWS // (1 if IS_STOCK else 2),
        learning_rate=ADAMW["lr"],
        adam_epsilon=ADAMW["eps"],
        weight_decay=ADAMW["weight_decay"],
        max_steps=5,
        warmup_steps=1,
        logging_steps=1,
        disable_tqdm=True,
        **settings,
    )
    options = {}
    if own:
        kind, more = (torch.optim.AdamW, {}) if IS_STOCK else (ShardedAdamW, own)
        options["optimizer_cls_and_kwargs"] = kind, ADAMW | more
    trainer = Trainer(llama(lora), arguments, train_dataset=DATA, eval_dataset=DATA, **options)
    trainer.train(resume_from_checkpoint=resume and str(resume / "checkpoint-2"))
    assert IS_STOCK or isinstance(trainer.optimizer.optimizer, ShardedAdamW)
    logs = [log for log in trainer.state.log_history if "grad_norm" in log]
    assert len(logs) == 5 and min(log["grad_norm"] for log in logs) > settings["max_grad_norm"]
    columns = {key: [log[key] for log in logs] for key in ("loss", "grad_norm", "learning_rate")}
    return weights_of(trainer.model_wrapped) | columns


best = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}
keep(
    {
        "whole": train("whole"),
        "resumed": train("resumed", resume=FOLDER / "whole"),
        "resumed from stock": train("from-stock", resume=ROOT / "stock" / "whole"),
        "lora": train("lora", lora=True, gradient_checkpointing=True),
        "lora, resumed": train("lora-resumed", resume=FOLDER / "lora", lora=True),
        "stage 2": train("own", own={"zero": 2}),
        "stage 2, resumed": train("own-resumed", resume=FOLDER / "own", own={"zero": 2}),
        "unclipped": train("best", max_grad_norm=0, save_total_limit=1, eval_on_start=True, **best),
    }
)
