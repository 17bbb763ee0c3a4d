"""Each family, LoRA, dropout, exports and samples, against transformers and peft."""

import itertools
import json
import shutil
import sys
from pathlib import Path

import numpy
import peft
import pytest
import safetensors.torch
import tokenizers
import torch
import transformers
from launchers import lockstep
from transformers import AutoModelForCausalLM

from _lockstep_text import command

SEQ_LEN, BATCH, STEPS, VOCABULARY = 70, 4, 3, 301
TOKENS = torch.randint(VOCABULARY, (2000,), generator=torch.Generator().manual_seed(0))
RECIPE = ["--data=tokens.npy", f"--seq-len={SEQ_LEN}", f"--global-batch={BATCH}", "--no-shuffle"]
RECIPE += [f"--steps={STEPS}", "--lr=1e-2", "--eps=1e-5", "--warmup=0", "--schedule=constant"]
RECIPE += ["--clip=0.2", "--val-fraction=0", "--check-every=1"]
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "original_max_position_embeddings": 32}
WINDOW = {"use_sliding_window": True, "sliding_window": 19}
FAMILIES = {
    "gpt2": ("gpt2", {}),
    "llama-yarn": ("llama", {"rope_parameters": YARN | {"factor": 4.0}, "mlp_bias": True}),
    "mistral": ("mistral", {"sliding_window": 33, "head_dim": 10}),
    "qwen2-window": ("qwen2", WINDOW | {"max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 14, "attention_bias": True, "tie_word_embeddings": True}),
    "qwen3-window-yarn": (
        "qwen3",
        WINDOW
        | {"head_dim": 12, "layer_types": ["sliding_attention", "full_attention"]}
        | {
            "rope_parameters": YARN
            | {"factor": 3.0, "beta_fast": 4.0, "beta_slow": 0.3, "truncate": False}
            | {"mscale": 2.0, "mscale_all_dim": 0.7}
        },
    ),
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    numpy.save("tokens.npy", TOKENS.numpy())
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()


def load(path, **options):
    return AutoModelForCausalLM.from_pretrained(path, attn_implementation="eager", **options)


def make_model(family, **more):
    kind, fields = FAMILIES[family]
    sizes = {"vocab_size": VOCABULARY, "max_position_embeddings": 96, "initializer_range": 0.15}
    sizes |= {"hidden_size": 36, "num_hidden_layers": 2, "num_attention_heads": 6}
    sizes |= {"bos_token_id": None, "eos_token_id": None}
    if kind != "gpt2":
        sizes |= {"intermediate_size": 50, "num_key_value_heads": 2}
    torch.manual_seed(1)
    model = AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(kind, **json.loads(json.dumps(sizes | fields | more)))
    )
    for weight in model.parameters():
        if weight.dim() == 1:
            weight.data += torch.randn_like(weight) / 5
    model.save_pretrained("base")
    return load(Path("base").absolute())


def make_adapter(model, **fields):
    is_gpt2 = model.config.model_type == "gpt2"
    fields = {"r": 3, "lora_alpha": 5, "target_modules": "all-linear"} | fields
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", init_lora_weights=False, fan_in_fan_out=is_gpt2, **fields
    )
    adapted = peft.get_peft_model(model, config).eval()
    adapted.save_pretrained("start")
    return adapted


def require_same_training(model, trained, before_step=lambda step: None):
    """Takes the recipe's steps. `trained` has Lockstep's result, with the same names."""
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    start = {name: weight.detach().clone() for name, weight in weights.items()}
    groups = [{"params": [w], "weight_decay": 0.1 * (w.dim() > 1)} for w in weights.values()]
    optimizer = torch.optim.AdamW(groups, lr=1e-2, betas=(0.9, 0.99), eps=1e-5)
    lines = Path("run/metrics.jsonl").read_text().splitlines()
    windows = TOKENS.unfold(0, SEQ_LEN + 1, SEQ_LEN).split(BATCH)
    for step, batch in enumerate(windows[:STEPS]):
        before_step(step)
        logits = model(batch[:, :-1], use_cache=False).logits.double()
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(weights.values(), 0.2)
        optimizer.step()
        logged = json.loads(lines[step])
        assert logged["loss"] == pytest.approx(loss.item(), abs=1e-5)
        assert logged["grad_norm"] == pytest.approx(norm.item(), rel=1e-4)
        assert logged["clip_factor"] < 1
    ours = dict(trained.named_parameters())
    for name, weight in weights.items():
        assert (ours[name] - weight).norm() <= 0.005 * (weight - start[name]).norm(), name


def logits_of(model):
    with torch.no_grad():
        return model.eval()(TOKENS[None, -90:]).logits


def require_same_logits(one, other):
    torch.testing.assert_close(logits_of(one), logits_of(other), atol=2e-4, rtol=0)


@pytest.mark.parametrize("family", list(FAMILIES)[1:])
def test_a_family_trains_as_in_transformers(family):
    model = make_model(family)
    lockstep(2, "train", *RECIPE, "--model=base", "--out=run")
    trained = load("run/model")
    require_same_training(model, trained)
    require_same_logits(model, trained)


@pytest.mark.parametrize(
    ("family", "fields", "options"),
    [
        ("gpt2", {}, ["--zero=3"]),
        ("gpt2", {"target_modules": ["mlp.c_proj"], "use_rslora": True}, ["--recompute-light"]),
        ("mistral", {"target_modules": ["v_proj", "layers.1.mlp.up_proj"]}, ["--zero=2"]),
        ("qwen2-window", {}, ["--zero=0", "--micro-batch=1"]),
        ("qwen3", {"target_modules": ["q_proj", "down_proj"]}, ["--zero=3", "--recompute"]),
        ("llama-yarn", {}, []),
    ],
)
def test_lora_trains_as_in_peft(family, fields, options):
    model = make_adapter(make_model(family), **fields)
    lockstep(2, "train", *RECIPE, *options, "--model=start", "--lora-rank=3", "--out=run")
    trained = peft.AutoPeftModelForCausalLM.from_pretrained("run/adapter")
    require_same_training(model, trained)
    require_same_logits(trained, load("run/model"))


class Masks:
    """In place of PyTorch's dropout: the definition in docs/models.md."""

    def __init__(self, seed):
        self.seed = seed

    def begin_step(self, step):
        self.first_token, self.sites = step * BATCH * SEQ_LEN, itertools.count()

    @staticmethod
    def mix(x):
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9
        x = (x ^ x >> 27) * 0x94D049BB133111EB
        return x ^ x >> 31

    def __call__(self, values, p=0.5, training=True, inplace=False):
        if p == 0 or not training:
            return values
        is_attention = values.dim() == 4
        rows = values.transpose(1, 2) if is_attention else values
        count = rows[..., 0].numel()
        key = self.mix(self.mix(~numpy.array([self.seed], numpy.uint64)) + next(self.sites))
        first = self.first_token * count // (BATCH * SEQ_LEN)
        row_keys = self.mix(key + first + numpy.arange(count, dtype=numpy.uint64))
        noise = row_keys.astype(numpy.uint32)[:, None] + numpy.arange(rows.shape[-1], dtype="u4")
        noise *= 0x85EBCA6B
        noise = (noise ^ noise >> 15) * 0xC2B2AE35
        kept = torch.tensor((noise ^ noise >> 16) >> 8 >= int(numpy.float32(p) * 2**24))
        assert kept.double().mean() == pytest.approx(1 - p, abs=0.02)
        dropped = rows * kept.reshape(rows.shape) / (1 - p)
        return dropped.transpose(1, 2) if is_attention else dropped


@pytest.mark.parametrize("family", ["gpt2", "mistral"])
def test_dropout_is_where_transformers_and_peft_have_it(family, monkeypatch):
    rates = {"embd_pdrop": 0.1, "attn_pdrop": 0.2, "resid_pdrop": 0.3}
    base = make_model(family, **rates if family == "gpt2" else {"attention_dropout": 0.2})
    model = make_adapter(base, lora_dropout=0.15).train()
    options = ["--model=start", "--lora-rank=3", "--dropout=config", "--seed=7", "--recompute"]
    lockstep(3, "train", *RECIPE, *options, "--out=run")
    trained = peft.AutoPeftModelForCausalLM.from_pretrained("run/adapter")
    masks = Masks(7)
    monkeypatch.setattr(torch.nn.functional, "dropout", masks)
    require_same_training(model, trained, masks.begin_step)


def test_a_fresh_adapter_starts_as_pefts_and_its_checkpoint_is_a_model():
    model = make_model("qwen3")
    options = ["--model=base", "--lora-rank=4", "--lora-targets=k_proj,up_proj", "--out=run"]
    lockstep(1, "train", *RECIPE, *options, "--stop-after=1", "--weight-decay=0")
    tensors = safetensors.torch.load_file("run/adapter/adapter_model.safetensors")
    starts = torch.cat([each.flatten() for name, each in tensors.items() if "lora_A" in name])
    assert len(tensors) == 8
    assert 0.16 < starts.abs().max() <= 1 / 6
    assert starts.std() == pytest.approx(1 / 6 / 3**0.5, rel=0.1)
    logged = json.loads(Path("run/metrics.jsonl").read_text())
    batch = TOKENS.unfold(0, SEQ_LEN + 1, SEQ_LEN)[:BATCH]
    assert logged["loss"] == pytest.approx(model(batch, labels=batch).loss.item(), abs=1e-5)

    [checkpoint] = Path("run/checkpoints").glob("step-*")
    lockstep(2, "export", checkpoint, "--out=merged", "--max-shard-size=20k")
    require_same_logits(load("merged"), load("run/model"))
    lockstep(1, "export", checkpoint, "--out=adapter", "--adapter")
    require_same_logits(peft.PeftModel.from_pretrained(model, "adapter"), load("run/model"))
    for name, dtype in ("bf16", torch.bfloat16), ("fp16", torch.float16):
        lockstep(1, "export", checkpoint, "--out", name, "--dtype", name)
        for ours, whole in zip(load(name).parameters(), load("merged").parameters(), strict=True):
            assert ours.dtype == dtype
            assert torch.equal(ours, whole.to(dtype))


@pytest.mark.parametrize(
    "fields", [{"use_dora": True}, {"rank_pattern": {"q_proj": 2}}, {"modules_to_save": ["norm"]}]
)
def test_an_adapter_that_is_more_than_lora_is_refused_by_name(fields):
    make_adapter(make_model("mistral"), **fields)
    assert next(iter(fields)) in lockstep(1, "export", "start", "--out=none", status=2)


def save_tokenizer(folder):
    backend = tokenizers.ByteLevelBPETokenizer()
    text = (Path(__file__).parents[1] / "fixtures/parity/text.txt").read_text()
    backend.train_from_iterator([text], 290, special_tokens=["<s>", "<end>"], show_progress=False)
    template = "{% for m in messages %}<s>{{ m.role }}:{{ m.content }}<end>{% endfor %}"
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend._tokenizer,
        eos_token="<s>",
        chat_template=template + "{{ '<s>assistant:' if add_generation_prompt }}",
    )
    tokenizer.save_pretrained(folder)
    return tokenizer


@pytest.mark.parametrize("family", ["gpt2", "qwen3-window-yarn"])
def test_a_greedy_sample_is_that_of_transformers(family):
    model, tokenizer = make_model(family), save_tokenizer("base")
    prompt = tokenizer("Each rank", return_tensors="pt")
    never = list(range(len(tokenizer), VOCABULARY))
    ids = model.generate(**prompt, max_new_tokens=60, suppress_tokens=never, eos_token_id=0)[0]
    assert len(ids) > 40
    written = lockstep(
        1, "sample", "--model=base", "--prompt=Each rank", "--tokens=60", "--temperature=0"
    )
    expected = tokenizer.decode([id for id in ids if id != 0])
    # A model of random weights writes bytes that are no text.
    assert [c for c in written[:-1] if " " <= c <= "~"] == [c for c in expected if " " <= c <= "~"]


def test_d15_a_fresh_model_gets_its_tokenizer_and_learns_to_chat(monkeypatch):
    make_model("mistral")
    save_tokenizer("words")
    chat = [{"role": "user", "content": "Who?"}, {"role": "assistant", "content": "Zoë 😀!"}]
    Path("a.jsonl").write_text((json.dumps({"messages": chat}) + "\n") * 8)
    monkeypatch.setattr(command.signal, "signal", lambda *_: None)
    monkeypatch.setattr(sys, "argv", ["", "--model=words", "--out=shards", "a.jsonl"])
    assert command.main() == 0
    options = ["--model=base/config.json", "--data=shards", "--val-fraction=0", "--steps=80"]
    lockstep(1, "train", *options, "--lr=1e-2", "--warmup=0", "--global-batch=1", "--out=run")
    shutil.rmtree("words")
    shutil.rmtree("run/model")
    ask = ["--model=run/checkpoints/step-00000080", "--chat", "--prompt=Who?", "--temperature=0"]
    assert lockstep(1, "sample", *ask) == "Zoë 😀!\n"

    lockstep(1, "train", *options, "--out=bare")
    assert "--tokenizer" in lockstep(1, "sample", "--model=bare/model", status=2)
    save_tokenizer("other")
    lockstep(1, "export", "bare/model", "--tokenizer=other", "--out=whole")
    assert transformers.AutoTokenizer.from_pretrained("whole").chat_template
