"""One epoch in a tuned PEFT loop or in TRL's trainers, doing the job of `ferrax finetune`.

`epochs.py` starts this, and reads the JSON on its last line. Against padding, chats of like length
share a micro-batch, and the micro-batches are shuffled. DPO's loss before training is log 2, so the
peers spend no time on it.
"""

import argparse
import contextlib
import itertools
import json
import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import epoch_data
import numpy as np
import peft
import torch
import transformers
from epoch_data import Chat, size
from torch.nn import functional

RANK, ALPHA, BETA, CLIP_NORM = 8, 16, 0.1, 1.0
Batch = list[list[Chat]]  # records, each of one chat or of a pair's two


class Clock:
    """What a pilot needs to estimate a whole epoch."""

    def __init__(self) -> None:
        self.scoring_seconds, self.scored_tokens = 0.0, 0
        self.update_ends: list[float] = []

    @contextlib.contextmanager
    def scoring(self, tokens: int) -> Iterator[None]:
        """Time a pass without gradients. It is too small a share of the work to compile."""
        start = time.perf_counter()
        with torch.no_grad(), eagerly(True):
            yield
        self.scoring_seconds += time.perf_counter() - start
        self.scored_tokens += tokens

    def end_update(self) -> None:
        self.update_ends.append(time.perf_counter())


def eagerly(is_wanted: bool) -> Any:
    return torch.compiler.set_stance("force_eager" if is_wanted else "default")


def micro_batches(records: Batch, tokens: int) -> list[Batch]:
    """Records of like length, up to `tokens` with their padding."""
    batches: list[Batch] = []
    for record in sorted(records, key=longest):
        if not batches or (len(batches[-1]) + 1) * len(record) * longest(record) > tokens:
            batches.append([])
        batches[-1].append(record)
    return batches


def longest(record: list[Chat]) -> int:
    return max(len(chat.ids) for chat in record)


def log_probabilities(model: Any, batch: Batch) -> torch.Tensor:
    """Of each answer, `(records, chats)`. Only the answers get logits."""
    chats, base = [chat for record in batch for chat in record], model.get_base_model()
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(x.ids) for x in chats], batch_first=True)
    is_learned = torch.zeros_like(ids, dtype=torch.bool)
    for row, chat in zip(is_learned, chats, strict=True):
        row[chat.start : len(chat.ids)] = True
    # Padding on the right needs no mask, so attention stays on SDPA's causal path.
    hidden = base.model(input_ids=ids[:, :-1], use_cache=False).last_hidden_state
    logits = base.lm_head(hidden[is_learned[:, 1:]])
    losses = functional.cross_entropy(logits, ids[is_learned], reduction="none")
    sums = [x.sum() for x in losses.split([chat.learned for chat in chats])]
    return -torch.stack(sums).view(len(batch), -1)


def summed_loss(model: Any, batch: Batch, reference: torch.Tensor | None) -> torch.Tensor:
    scores = log_probabilities(model, batch)
    if reference is None:
        return -scores.sum()
    chosen, rejected = (scores - reference).unbind(1)
    return -functional.logsigmoid(BETA * (chosen - rejected)).sum()


def terms(batch: Batch) -> int:
    """The loss is a mean over pairs, or else over learned tokens."""
    return sum(1 if len(record) == 2 else record[0].learned for record in batch)


def adam(model: Any, rate: float, updates: int) -> tuple[Any, Any]:
    """The optimizer and the schedule of `ferrax finetune`."""
    warmup = math.ceil(updates / 20)

    def factor(step: int) -> float:
        cosine = (1 + math.cos(math.pi * (step - warmup) / (updates + 1 - warmup))) / 2
        return 0.1 + 0.9 * (step / warmup if step < warmup else cosine)

    optimizer = torch.optim.Adam(trained(model), rate, fused=True)
    return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, factor)


def trained(model: Any) -> list[torch.Tensor]:
    return [x for x in model.parameters() if x.requires_grad]


class Epoch:
    """The model and the data, and the two ways to train. Each returns the held-out losses."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.clock, self.rng = args, Clock(), np.random.default_rng(0)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
        self.records = [epoch_data.read(path) for path in (args.training, args.held_out)]
        self.training, self.held_out = (
            [epoch_data.chats(x, self.tokenizer) for x in part] for part in self.records
        )
        self.has_pairs = len(self.training[0]) == 2
        torch.manual_seed(0)
        base = transformers.AutoModelForCausalLM.from_pretrained(
            args.model, dtype=torch.float32, attn_implementation="sdpa"
        )
        config = peft.LoraConfig(
            r=RANK, lora_alpha=ALPHA, target_modules="all-linear", task_type="CAUSAL_LM"
        )
        self.model = peft.get_peft_model(base, config)
        if args.compile:
            # All blocks then share one program. The first would need its own, as its input has no
            # gradient, and that takes longer to compile than it saves.
            for block in base.model.layers[1:]:
                block.compile(dynamic=True)

    def scored(self, records: Batch) -> list[tuple[Batch, torch.Tensor | None]]:
        """Micro-batches, with the reference's log-probabilities if they hold pairs."""
        batches = micro_batches(records, self.args.tokens)
        if not self.has_pairs:
            return [(batch, None) for batch in batches]
        with self.clock.scoring(sum(map(size, records))), self.model.disable_adapter():
            return [(batch, log_probabilities(self.model, batch)) for batch in batches]

    def held_out_loss(self, batches: list[tuple[Batch, torch.Tensor | None]]) -> float:
        with self.clock.scoring(sum(map(size, self.held_out))):
            return sum(summed_loss(self.model, *x).item() for x in batches) / terms(self.held_out)

    def in_a_loop(self) -> tuple[float, float]:
        batches, held_out = self.scored(self.training), self.scored(self.held_out)
        before = math.log(2) if self.has_pairs else self.held_out_loss(held_out)
        updates = min(self.args.updates, len(batches))
        optimizer, schedule = adam(self.model, self.args.rate, updates)
        self.model.train()
        for update in np.array_split(self.rng.permutation(len(batches)), updates):
            count = sum(terms(batches[i][0]) for i in update)
            for batch, reference in (batches[i] for i in update):
                with eagerly(len(batch) * len(batch[0]) == 1):  # one row would compile again
                    (summed_loss(self.model, batch, reference) / count).backward()
            torch.nn.utils.clip_grad_norm_(trained(self.model), CLIP_NORM)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            self.clock.end_update()
        return before, self.held_out_loss(held_out)

    def in_trl(self) -> tuple[float, float]:
        trainer = self.dpo_trainer() if self.has_pairs else self.sft_trainer()
        updates = math.ceil(
            len(trainer.get_train_dataloader()) / trainer.args.gradient_accumulation_steps
        )
        trainer.optimizer, trainer.lr_scheduler = adam(self.model, self.args.rate, updates)
        callback = transformers.TrainerCallback()
        callback.on_step_end = lambda *_, **__: self.clock.end_update()
        trainer.add_callback(callback)
        if self.has_pairs:
            trainer.train()
            with self.clock.scoring(sum(map(size, self.held_out))):
                return math.log(2), trainer.evaluate()["eval_loss"]
        # SFTTrainer's own held-out loss is a mean of its batches' means, and takes longer.
        held_out = self.scored(self.held_out)
        before = self.held_out_loss(held_out)
        trainer.train()
        return before, self.held_out_loss(held_out)

    def sft_trainer(self) -> Any:
        import datasets
        import trl

        options, rows = self.trl_options(), []
        for i in self.order(self.training):
            ((ids, start),) = self.training[i]
            rows.append({"input_ids": ids, "labels": [-100] * start + ids[start:]})
        if self.args.packing:
            length = max(self.args.tokens, *map(size, self.training))
            parts = round(sum(map(size, self.training)) / length / self.args.updates)
            options |= {"packing": True, "max_length": length, "train_sampling_strategy": "random"}
            options |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": parts or 1}
        return trl.SFTTrainer(
            self.model,
            trl.SFTConfig(**options),
            train_dataset=datasets.Dataset.from_list(rows),
            processing_class=self.tokenizer,
        )

    def dpo_trainer(self) -> Any:
        import datasets
        import trl

        clock = self.clock

        class Trainer(trl.DPOTrainer):
            def compute_ref_log_probs(self, model: Any, inputs: Any) -> Any:
                with clock.scoring(int(inputs["attention_mask"].sum())):
                    return super().compute_ref_log_probs(model, inputs)

        def ordered(records: list[epoch_data.Record], tokenized: Batch) -> Any:
            return datasets.Dataset.from_list([records[i] for i in self.order(tokenized)])

        return Trainer(
            self.model,
            args=trl.DPOConfig(**self.trl_options(), beta=BETA, precompute_ref_log_probs=True),
            train_dataset=ordered(self.records[0], self.training),
            eval_dataset=ordered(self.records[1], self.held_out),
            processing_class=self.tokenizer,
        )

    @property
    def trl_batch_size(self) -> int:
        return max(round(self.args.tokens / np.mean(list(map(size, self.training)))), 1)

    def order(self, records: Batch) -> list[int]:
        """Indices for TRL to take in turn. Its last batch may be short, so that stays last."""
        indices = np.argsort(list(map(longest, records)), kind="stable").tolist()
        step = self.trl_batch_size
        *batches, last = (indices[i : i + step] for i in range(0, len(indices), step))
        self.rng.shuffle(batches)
        return [*itertools.chain.from_iterable(batches), *last]

    def trl_options(self) -> dict[str, Any]:
        parts = round(len(self.training) / self.trl_batch_size / self.args.updates)
        return {
            "output_dir": str(self.args.out),
            "num_train_epochs": 1,
            "per_device_train_batch_size": self.trl_batch_size,
            "per_device_eval_batch_size": self.trl_batch_size,
            "gradient_accumulation_steps": parts or 1,
            "train_sampling_strategy": "sequential",
            "max_grad_norm": CLIP_NORM,
            "max_length": None,
            "activation_checkpointing": False,
            "bf16": False,
            "use_cpu": True,
            "dataloader_pin_memory": False,
            "save_strategy": "no",
            "logging_strategy": "no",
            "report_to": "none",
            "disable_tqdm": True,
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=["peft", "trl"])
    parser.add_argument("model")
    for name in ("training", "held_out", "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--updates", type=int, required=True)
    parser.add_argument("--rate", type=float, required=True)
    parser.add_argument("--tokens", type=int, required=True, help="in a micro-batch")
    parser.add_argument("--compile", action="store_true", help="torch.compile, a block at a time")
    parser.add_argument("--packing", action="store_true", help="SFTTrainer's")
    args = parser.parse_args()
    epoch = Epoch(args)
    before, after = epoch.in_a_loop() if args.library == "peft" else epoch.in_trl()
    epoch.model.save_pretrained(args.out)
    result = {"held_out_loss_before": before, "held_out_loss_after": after}
    result["learned_tokens"] = sum(chat.learned for record in epoch.training for chat in record)
    result["trained_parameters"] = sum(x.numel() for x in trained(epoch.model))
    print(json.dumps(result | {"updates": len(epoch.clock.update_ends)} | vars(epoch.clock)))


if __name__ == "__main__":
    main()
