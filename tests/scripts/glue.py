"""In the manner of Hugging Face's run_glue_no_trainer.py: gradients accumulated by `enumerate`."""

import argparse
import math

import torch
from tqdm.auto import tqdm
from transformers import BertConfig, BertForSequenceClassification, get_scheduler, set_seed

import onward


def collate(examples):
    ids = [torch.tensor(example["input_ids"]) for example in examples]
    ids = torch.nn.utils.rnn.pad_sequence(ids, batch_first=True)
    labels = torch.tensor([example["label"] for example in examples])
    return {"input_ids": ids, "attention_mask": ids > 0, "labels": labels}


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("output_dir")
    parser.add_argument("--batch_size", type=int, default=4)
    parser.add_argument("--gradient_accumulation_steps", type=int, default=3)
    parser.add_argument("--num_train_epochs", type=int, default=4)
    args = parser.parse_args()

    set_seed(42)
    sentences = [torch.randint(1, 20, (3 + n % 5,)).tolist() for n in range(40)]
    examples = [{"input_ids": ids, "label": ids[0] % 2} for ids in sentences]
    train_dataset = examples[:32]
    eval_dataloader = torch.utils.data.DataLoader(examples[32:], args.batch_size, collate_fn=collate)
    config = BertConfig(
        vocab_size=20, hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16
    )
    model = BertForSequenceClassification(config)
    groups = [
        {"params": [p for p in model.parameters() if p.dim() > 1], "weight_decay": 0.01},
        {"params": [p for p in model.parameters() if p.dim() == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=0.01)
    num_batches = math.ceil(len(train_dataset) / args.batch_size)
    args.max_train_steps = args.num_train_epochs * math.ceil(num_batches / args.gradient_accumulation_steps)
    lr_scheduler = get_scheduler("linear", optimizer, 2, args.max_train_steps)  # a LambdaLR

    run = onward.Run(args.output_dir, model=model, optimizer=optimizer, save_every=5)
    progress_bar = tqdm(range(args.max_train_steps))
    completed_steps = 0
    for epoch in run.epochs(args.num_train_epochs):
        model.train()
        total_loss = 0
        active_dataloader = run.batches(train_dataset, args.batch_size, collate=collate)
        for step, batch in enumerate(active_dataloader):
            loss = model(**batch).loss
            total_loss += loss.detach().float()
            run.log(loss=loss)
            loss = loss / args.gradient_accumulation_steps
            loss.backward()
            if (step + 1) % args.gradient_accumulation_steps == 0 or step == num_batches - 1:
                optimizer.step()
                lr_scheduler.step()
                optimizer.zero_grad()
                progress_bar.update(1)
                completed_steps += 1
            if completed_steps >= args.max_train_steps:
                break

        model.eval()
        correct = samples_seen = 0
        for batch in eval_dataloader:
            with torch.no_grad():
                predictions = model(**batch).logits.argmax(dim=-1)
            correct += (predictions == batch["labels"]).sum().item()
            samples_seen += len(predictions)
        eval_metric = {"accuracy": correct / samples_seen}
        run.log("valid", **eval_metric, train_loss=total_loss.item() / num_batches, number=epoch)

    print("final:", completed_steps, eval_metric, lr_scheduler.get_last_lr())


if __name__ == "__main__":
    main()
