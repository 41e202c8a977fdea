"""In the manner of PyTorch's word-level language model: a hidden state, and no optimizer at all."""

import sys
import time

import torch
from torch import nn

import onward

ntokens, bptt, batch_size, log_interval, clip = 12, 5, 4, 3, 0.25

torch.manual_seed(1111)
words = torch.randint(4, (228,)).cumsum(0) % ntokens
train_data, val_data = (part.view(batch_size, -1).t().contiguous() for part in words.split([164, 64]))


class RNNModel(nn.Module):
    """Predicts the next word with an LSTM."""

    def __init__(self, width=8):
        super().__init__()
        self.width = width
        self.drop = nn.Dropout(0.2)
        self.encoder = nn.Embedding(ntokens, width)
        self.rnn = nn.LSTM(width, width, 2, dropout=0.2)
        self.decoder = nn.Linear(width, ntokens)

    def forward(self, words, hidden):
        output, hidden = self.rnn(self.drop(self.encoder(words)), hidden)
        return self.decoder(self.drop(output)).view(-1, ntokens).log_softmax(1), hidden

    def init_hidden(self, size):
        return torch.zeros(2, size, self.width), torch.zeros(2, size, self.width)


model = RNNModel()
criterion = nn.NLLLoss()


def get_batch(source, i):
    length = min(bptt, len(source) - 1 - i)
    return source[i : i + length], source[i + 1 : i + 1 + length].view(-1)


@torch.no_grad()
def evaluate(source):
    model.eval()
    total_loss, hidden = 0.0, model.init_hidden(batch_size)
    for i in range(0, len(source) - 1, bptt):
        data, targets = get_batch(source, i)
        output, hidden = model(data, hidden)
        total_loss += len(data) * criterion(output, targets).item()
    return total_loss / (len(source) - 1)


def train():
    model.train()
    total_loss = 0.0
    start_time = time.time()
    hidden = model.init_hidden(batch_size)
    for batch, i in enumerate(run.batches(range(0, len(train_data) - 1, bptt), batch_size=1, shuffle=False)):
        data, targets = get_batch(train_data, int(i))
        model.zero_grad()
        hidden = tuple(part.detach() for part in hidden)
        output, hidden = model(data, hidden)
        loss = criterion(output, targets)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), clip)
        for p in model.parameters():
            p.data.add_(p.grad, alpha=-lr)
        run.log(loss=loss)

        total_loss += loss.item()
        if batch % log_interval == 0 and batch > 0:
            print(f"| epoch {epoch} | batch {batch} | {time.time() - start_time:.2f} s")
            run.log(cur_loss=total_loss / log_interval)
            total_loss = 0
            start_time = time.time()


lr = 20.0
best_val_loss = None
run = onward.Run(sys.argv[1], model=model, save_every=5)
try:
    for epoch in run.epochs(5):
        epoch_start_time = time.time()
        train()
        val_loss = evaluate(val_data)
        print(f"| end of epoch {epoch} | {time.time() - epoch_start_time:.2f} s | valid loss {val_loss:.2f}")
        run.log("valid", loss=val_loss, lr=lr)
        if not best_val_loss or val_loss < best_val_loss:
            run.keep("best")
            best_val_loss = val_loss
        else:
            lr /= 4.0
except KeyboardInterrupt:
    print("Exiting from training early")

print("final:", lr, best_val_loss, evaluate(val_data))
