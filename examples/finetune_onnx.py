"""Fine-tune an imported transformer, all-MiniLM-L6-v2, to tell questions from other sentences in a text.

The closing punctuation is removed, so the model must go by the words. Needs the `onnx` and `hub`
extras. The model, by the sentence-transformers project, comes from Hugging Face or a folder.
"""

import argparse
import random
import re
import sys
from pathlib import Path

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer
from tqdm import trange

import microtorch as torch
from microtorch import nn

Example = tuple[str, int]
PADDING = 0  # the token that fills out a short sentence


def balanced_sentences(text: str) -> list[Example]:
    found = {" ".join(words.split()): int(mark == "?") for words, mark in re.findall(r"([^.?!:]{12,90})([.?!])", text)}
    kinds = [[example for example in found.items() if example[1] == label] for label in (0, 1)]
    for kind in kinds:
        random.Random(0).shuffle(kind)
    return [example for pair in zip(*kinds) for example in pair]


class Classifier(nn.Module):
    def __init__(self, model: str, device: str) -> None:
        super().__init__()
        weights, vocabulary = (
            str(Path(model, name)) if Path(model).is_dir() else hf_hub_download(model, name)
            for name in ("onnx/model.onnx", "tokenizer.json")
        )
        self.tokenizer, self.device = Tokenizer.from_file(vocabulary).compile(), device
        self.encoder, self.head = torch.onnx.load(weights), nn.Linear(384, 2)
        self.to(device)

    def forward(self, examples: list[Example]) -> tuple[torch.Tensor, torch.Tensor]:
        """The scores, and the right labels."""
        rows = [
            [token for token in self.tokenizer.encode(sentence).ids if token != PADDING] for sentence, _ in examples
        ]
        longest = max(map(len, rows))
        ids = torch.tensor([row + [PADDING] * (longest - len(row)) for row in rows], device=self.device)
        mask = (ids != PADDING).long()
        states = self.encoder(input_ids=ids, attention_mask=mask, token_type_ids=torch.zeros_like(ids))
        mean = (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        return self.head(mean), torch.tensor([label for _, label in examples], device=self.device)

    @torch.no_grad()
    def accuracy(self, examples: list[Example]) -> float:
        scores, labels = self(examples)
        return (scores.argmax(1) == labels).float().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a UTF-8 text, such as Tiny Shakespeare")
    parser.add_argument(
        "--model", default="Xenova/all-MiniLM-L6-v2", help="a repository, or a folder laid out like it (%(default)s)"
    )
    parser.add_argument("--steps", type=int, default=60, help="of training (%(default)s)")
    parser.add_argument("--device", default="cpu", help="cpu or cuda (%(default)s)")
    args = parser.parse_args()

    examples = balanced_sentences(args.data.read_text(encoding="utf-8-sig"))
    if len(examples) < 400:
        sys.exit(f"{args.data} has {len(examples) // 2} questions of a usable length; 200 are needed")
    held_out, training = examples[:200], examples[200:]
    torch.manual_seed(0)
    model = Classifier(args.model, args.device)
    groups = [{"params": model.encoder.parameters(), "lr": 1e-4}, {"params": model.head.parameters(), "lr": 3e-3}]
    optimizer, sampler = torch.optim.AdamW(groups), random.Random(0)
    print(f"held-out accuracy before: {model.accuracy(held_out):.3f}")
    for _ in trange(args.steps):
        optimizer.zero_grad()
        nn.functional.cross_entropy(*model(sampler.sample(training, 16))).backward()
        optimizer.step()
    print(f"held-out accuracy after: {model.accuracy(held_out):.3f}")


if __name__ == "__main__":
    main()
