"""lockstep-tokenize on what the datasets library saves, and conversations against transformers."""

import json
import random
import re
import sys
from pathlib import Path

import datasets
import numpy
import pyarrow
import pyarrow.feather
import pytest
import tokenizers
import torch
import transformers
from launchers import lockstep

from _lockstep_text import command

WORDS = (Path(__file__).parents[1] / "fixtures/parity/text.txt").read_text().split()
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Reasoning stays only in the last turn, which gets an empty block if it has none.
REWRITING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% set parts = m.content.split('</think>') %}"
    "{% if m.role == 'assistant' and loop.last %}"
    "<think>{{ parts[0][7:] if parts[1:] }}</think>{% endif %}"
    "{{ parts[-1] }}{% for call in m.tool_calls %}{{ call | tojson }}{% endfor %}<|im_end|>\n"
    "{% endfor %}"
)


@pytest.fixture
def tokenize(tmp_path, monkeypatch, capsys):
    """In this process, which has imported the libraries already."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(command.signal, "signal", lambda *_: None)
    save_tokenizer(REWRITING)

    def run(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["", "--model", "model", *arguments])
        capsys.readouterr()
        assert command.main() == status, capsys.readouterr().err
        return "".join(capsys.readouterr())

    return run


def save_tokenizer(template):
    backend = tokenizers.ByteLevelBPETokenizer()
    special = ["<|im_start|>", "<|im_end|>"]
    backend.train_from_iterator([" ".join(WORDS)], 400, special_tokens=special, show_progress=False)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend._tokenizer, eos_token=special[1], chat_template=template
    )
    tokenizer.save_pretrained("model")


def conversations(count):
    choose = random.Random(0)

    def turn(role):
        thought = "<think>so</think>" * (role == "assistant" and choose.random() < 0.5)
        return {
            "role": role,
            "content": thought + " ".join(choose.sample(WORDS, choose.randint(1, 5))),
        }

    return [
        [turn(role) for role in ("user", "assistant") * choose.randint(1, 3)] for _ in range(count)
    ]


def shards_in(folder):
    return [file.read_bytes() for file in sorted(Path(folder).iterdir())]


@pytest.mark.parametrize("field", ["text", "messages"])
def test_one_data_set_in_each_form_gives_the_same_shards(tokenize, field):
    texts = ['a, "b";\n\tc', None, "déjà vu", "007", "NaN"]
    rows = {"n": range(5), field: texts if field == "text" else conversations(5)}
    data = datasets.Dataset.from_dict(rows)
    data.to_json("a.jsonl")
    data.to_json("a.json", lines=False)
    data.to_parquet("a.parquet")
    data.save_to_disk("saved", num_shards=2)
    datasets.load_from_disk("saved").map(lambda row: {"n": 0})  # It leaves a cache file there.
    datasets.DatasetDict(train=data, test=data.select([0])).save_to_disk("splits")
    files = {"train": "a.parquet", "test": "a.parquet"}
    cached = datasets.load_dataset("parquet", data_files=files, cache_dir="cache")
    pyarrow.feather.write_feather(data.data.table, "a.feather")
    with pyarrow.output_stream("a.jsonl.zst") as packed:
        packed.write(Path("a.jsonl").read_bytes())
    forms = [["a.json"], ["a.parquet"], ["saved"], ["a.feather"], ["a.jsonl.zst"]]
    for folder in "splits", str(Path(cached["test"].cache_files[0]["filename"]).parents[1]):
        assert "--split" in tokenize(folder, "--out", "none", status=2)
        forms.append([folder, "--split", "train"])
    if field == "text":
        data.to_csv("a.csv")
        forms.append(["a.csv"])

    tokenize("a.jsonl", "--out", "expected")
    for number, form in enumerate(forms):
        tokenize(*form, "--out", f"{number}")
        assert shards_in(f"{number}") == shards_in("expected"), form
    for name in "a.parquet", "a.feather":
        Path(name).write_bytes(Path(name).read_bytes()[:200])
        assert f"cannot read {name}" in tokenize(name, "--out", "none", status=2)


def labelled(tokenizer, messages):
    """By ChatML's own tokens."""
    ids = tokenizer.apply_chat_template(messages, return_dict=False)
    labels, turn = [], ""
    for id in ids:
        turn = "" if tokenizer.decode(id) == "<|im_start|>" else turn
        is_answer = turn.startswith("<|im_start|>assistant\n") and "<|im_end|>" not in turn
        labels.append(id if is_answer else -100)
        turn += tokenizer.decode(id)
    return torch.tensor([ids]), torch.tensor([labels])


@pytest.mark.parametrize("template", ["rewriting", SMOLLM2])
def test_packed_conversations_train_as_each_does_alone(tokenize, template):
    chats = conversations(24)
    if template == SMOLLM2:
        try:
            transformers.AutoTokenizer.from_pretrained(SMOLLM2).save_pretrained("model")
        except OSError:
            pytest.skip(f"{SMOLLM2} has not been downloaded")
    else:  # The empty block is the template's, and no target.
        for chat in chats:
            chat[-1]["content"] = "<think>well</think>" + chat[-1]["content"].split("</think>")[-1]
    tokenizer = transformers.AutoTokenizer.from_pretrained("model")
    torch.manual_seed(0)
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 256, "initializer_range": 0.2}
    sizes |= {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = (
        transformers.LlamaConfig(intermediate_size=24, num_key_value_heads=1, **sizes)
        if template == SMOLLM2
        else transformers.GPT2Config(**sizes)
    )
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    model.save_pretrained("model")
    Path("a.jsonl").write_text("\n".join(json.dumps({"messages": chat}) for chat in chats))
    tokenize("a.jsonl", "--out", "tokens", "--shard-tokens", "333")

    examples = [labelled(tokenizer, chat) for chat in chats]
    count = sum(int((labels >= 0).sum()) for _, labels in examples)
    loss = 0
    for ids, labels in examples:
        logits = model(ids).logits[0, :-1].double()
        part = torch.nn.functional.cross_entropy(logits, labels[0, 1:], reduction="sum") / count
        part.backward()
        loss += part.item()

    common = ["--model", "model", "--data", "tokens"]
    evaluated = json.loads(lockstep(3, "eval", "--json", *common))
    assert evaluated == {"tokens": count, "loss": pytest.approx(loss, abs=1e-5)}
    # With these the update is g / (1 + |g|).
    common += ["--lr=1", "--eps=1", "--clip=0", "--weight-decay=0", "--warmup=0", "--steps=1"]
    common += ["--schedule=constant", "--val-fraction=0"]
    epoch = re.search(r"data +(\d+)", lockstep(1, "train", *common, "--out", "trial"))[1]
    lockstep(2, "train", *common, "--out", "run", "--global-batch", epoch)
    trained = type(model).from_pretrained("run/model").state_dict()
    for name, weight in model.named_parameters():
        expected = weight.grad / (1 + weight.grad.abs())
        numpy.testing.assert_allclose(
            (weight - trained[name]).detach(), expected, atol=1e-5, rtol=0
        )


def test_a_preview_marks_the_targets(tokenize):
    turns = [
        {"from": "human", "value": "Who?\x1b"},
        {"role": "assistant", "content": None, "tool_calls": [{"name": "ask"}]},
        {"role": "tool", "content": [{"type": "text", "text": "He"}]},
        {"role": "assistant", "content": "<think>so</think>He"},
        {"role": "user", "content": "He"},
        {"role": "Assistant", "content": "Yes"},
    ]
    Path("a.json").write_text(json.dumps([{"messages": turns[:1]}, {"messages": turns}]))
    printed = tokenize("a.json", "--preview", "1")
    assert re.findall("«(.*?)»", printed) == [
        f"{x}<|im_end|>" for x in ('{"name": "ask"}', "He", "Yes")
    ]
    assert "Who?\\x1b" in printed


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (None, "model has no chat template"),
        ("{% for m in messages %}{{ m.content }}\n{% endfor %}", "no special token ends"),
        ("{{ messages[0].content }}<|im_end|>", "it shows 0 of 2"),
        ("{% for m in messages | reverse %}{{ m.content }}<|im_end|>{% endfor %}", "reorders"),
        (
            "{{ raise_exception('No system role') }}",
            "line 1: the chat template of model fails: No sys",
        ),
    ],
)
def test_a_template_whose_turns_cannot_be_told_apart_is_refused(tokenize, template, cause):
    Path("model/chat_template.jinja").unlink()
    save_tokenizer(template)
    turns = [{"role": role, "content": f"{i}"} for i, role in enumerate(["user", "assistant"] * 2)]
    Path("a.jsonl").write_text(json.dumps({"messages": turns}))
    assert cause in tokenize("a.jsonl", "--out", "tokens", status=2)
    assert not Path("tokens").exists()
