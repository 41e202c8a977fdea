"""In the manner of nanoGPT's train.py: a prefetched batch, a rate set by hand, and timings."""

import math
import sys
import time

import torch
from torch import nn

import onward

max_iters, warmup_iters, eval_interval, eval_iters, log_interval = 30, 4, 7, 2, 3
batch_size, block_size, vocab_size, gradient_accumulation_steps = 4, 8, 11, 2
learning_rate, min_lr, grad_clip = 3e-2, 3e-3, 1.0

torch.manual_seed(1337)
tokens = torch.randint(3, (600,)).cumsum(0) % vocab_size
splits = {"train": tokens[:500], "val": tokens[500:]}


class GPT(nn.Module):
    """Predicts the next token with one block, and shares its embedding with its head."""

    def __init__(self, width=8):
        super().__init__()
        self.wte, self.wpe = nn.Embedding(vocab_size, width), nn.Embedding(block_size, width)
        self.block = nn.TransformerEncoderLayer(width, 2, 16, dropout=0.1, batch_first=True)
        self.lm_head = nn.Linear(width, vocab_size, bias=False)
        self.lm_head.weight = self.wte.weight
        mask = nn.Transformer.generate_square_subsequent_mask(block_size)
        self.register_buffer("mask", mask, persistent=False)

    def forward(self, idx, targets):
        logits = self.lm_head(self.block(self.wte(idx) + self.wpe.weight, self.mask))
        return logits, nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())

    def estimate_mfu(self, sequences, dt):
        return 6 * sum(p.numel() for p in self.parameters()) * block_size * sequences / dt / 1e10


def get_batch(split):
    data = splits[split]
    starts = torch.randint(len(data) - block_size, (batch_size,))
    rows = torch.stack([data[i : i + block_size + 1] for i in starts])
    return rows[:, :-1], rows[:, 1:]


@torch.no_grad()
def estimate_loss():
    model.eval()
    out = {
        split: torch.stack([model(*get_batch(split))[1] for _ in range(eval_iters)]).mean()
        for split in splits
    }
    model.train()
    return out


def get_lr(it):
    if it < warmup_iters:
        return learning_rate * (it + 1) / (warmup_iters + 1)
    done = (it - warmup_iters) / (max_iters - warmup_iters)
    return min_lr + (learning_rate - min_lr) * (1 + math.cos(math.pi * done)) / 2


iter_num, best_val_loss = 0, 1e9
model = GPT()
scaler = torch.amp.GradScaler("cpu", growth_interval=4)
optimizer = torch.optim.AdamW(model.parameters(), lr=learning_rate, betas=(0.9, 0.95))
run = onward.Run(sys.argv[1], model=model, optimizer=optimizer, save_every=5)

X, Y = get_batch("train")
t0 = time.time()
local_iter_num = 0
running_mfu = -1.0
for _ in run.batches(steps=max_iters):
    lr = get_lr(iter_num)
    for param_group in optimizer.param_groups:
        param_group["lr"] = lr

    if iter_num % eval_interval == 0:
        losses = estimate_loss()
        run.log("val", loss=losses["val"])
        if losses["val"] < best_val_loss:
            best_val_loss = losses["val"]
            run.keep("best")

    for _micro_step in range(gradient_accumulation_steps):
        logits, loss = model(X, Y)
        loss = loss / gradient_accumulation_steps
        X, Y = get_batch("train")
        scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), grad_clip)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad(set_to_none=True)
    run.log(loss=loss, lr=lr)

    t1 = time.time()
    dt = t1 - t0
    t0 = t1
    if iter_num % log_interval == 0:
        if local_iter_num >= 2:
            mfu = model.estimate_mfu(batch_size * gradient_accumulation_steps, dt)
            running_mfu = mfu if running_mfu == -1.0 else 0.9 * running_mfu + 0.1 * mfu
        print(f"iter {iter_num}: loss {loss.item():.4f}, time {dt * 1000:.2f}ms, mfu {running_mfu:.2%}")
    iter_num += 1
    local_iter_num += 1  # noqa: SIM113

print("final:", iter_num, float(best_val_loss), scaler.get_scale())
