#!/usr/bin/env bash
# A user's script, with each command of the release. It runs in a copy of stored/, where the
# release's own run of it left tokens/, answers/ and run/. outputs/ has what the release printed.
set -euo pipefail
two_ranks() { mpirun --oversubscribe --bind-to none -np 2 lockstep "$@"; }

recipe=(--model config.json --steps 4 --warmup 1 --lr 3e-2 --global-batch 4)
tokenize() { python3 "$(command -v lockstep-tokenize)" --model tokenizer "$@"; }
tokenize --out new-tokens --shard-tokens 400 text.txt
tokenize --out new-answers --field text --prompt-field ask --no-eos answers.jsonl
if [[ ! -e run ]]; then
  cp -r new-tokens tokens
  cp -r new-answers answers
  lockstep train "${recipe[@]}" --data text.txt --out run --stop-after 2
  exit
fi

mkdir outputs disk
lockstep eval --json --model run/model --data tokens --seq-len 8 >outputs/eval.json
lockstep eval --json --model run/model --data answers --data-format auto >outputs/eval-answers.json
lockstep eval --json --model run/model --data new-tokens --seq-len 8 >outputs/eval-new.json
lockstep eval --json --model run/model --data new-answers >outputs/eval-new-answers.json
lockstep sample --model run/model --prompt The --tokens 8 --temperature 0.8 --top-k 3 --seed 1 >outputs/sample.txt
two_ranks train "${recipe[@]}" --data text.txt --out run --resume --json >outputs/resumed.json
cp run/metrics.jsonl outputs/resumed.jsonl

two_ranks train "${recipe[@]}" --json --data tokens --val-data answers --out all --seq-len 8 \
  --micro-batch 1 --recompute --seed 3 --no-shuffle --min-lr 1e-3 --schedule wsd --beta1 0.8 \
  --beta2 0.9 --eps 1e-6 --weight-decay 0.2 --clip 0.5 --dtype fp32 --grad-dtype fp32 \
  --loss-scale 4 --max-skips 3 --reduce ordered --zero 0 --bucket-size 100 --no-overlap \
  --check-every 2 --eval-every 2 --compare-every 2 --peak-tflops 1 --checkpoint-every 3 --keep 1 \
  --time-limit 1000 --device cpu --threads 1 --transport messages --timeout 100 >outputs/all.json
cp all/metrics.jsonl outputs/all.jsonl

lockstep doctor --json --bytes 65536 >outputs/doctor.json
lockstep plan --json --model nano --ranks 2 --batch-per-rank 2 --machine outputs/doctor.json \
  --tflops 1 --memory-gbs 10 --link-gbs 5 --network-gbs 1 --latency-us 5 --ranks-per-host 2 >outputs/plan.json
lockstep scale --json --model config.json --data text.txt --ranks 1 --mode strong --reduce scatter \
  --zero 1 --steps 3 --launcher mpirun --out speeds >outputs/scale.json
lockstep report run all speeds --out report.html
lockstep bench step --json --params 1000 --tensors 2 --steps 2 --buffers caller --no-check >outputs/bench-step.json
lockstep bench save --json --model config.json --out disk --rounds 1 >outputs/bench-save.json
