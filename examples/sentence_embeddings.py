"""Censors a pretrained sentence encoder in a training loop of your own.

    python examples/sentence_embeddings.py

It needs `transformers`, and downloads the encoder from Hugging Face. The sentences are generated:
the task is their topic, and the attribute is the gender of the relative whom they mention.
"""

from itertools import product

import torch
from torch import Tensor, nn
from transformers import AutoModel, AutoTokenizer

import infocensor

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
RELATIVES = (
    ("mother", "sister", "aunt", "daughter", "niece", "wife"),
    ("father", "brother", "uncle", "son", "nephew", "husband"),
)
TOPICS = (
    ("baked bread", "made a soup", "fried some fish", "grilled peppers", "cooked rice"),
    ("ran a race", "played tennis", "swam ten lengths", "scored a goal", "lifted weights"),
    ("paid a bill", "sold some shares", "took out a loan", "filed the taxes", "got a mortgage"),
)
TIMES = ("today", "last week", "on Monday", "at noon", "again", "in May", "at last", "once")


@torch.no_grad()
def embed(sentences: list[str]) -> Tensor:
    tokens = AutoTokenizer.from_pretrained(MODEL)(sentences, padding=True, return_tensors="pt")
    states: Tensor = AutoModel.from_pretrained(MODEL).eval()(**tokens).last_hidden_state
    present: Tensor = tokens["attention_mask"][:, :, None]
    return (states * present).sum(1) / present.sum(1)


def main() -> dict[str, float]:
    torch.manual_seed(0)
    rows = [
        (f"My {who} {what} {when}.", topic, gender)
        for (gender, people), (topic, deeds) in product(enumerate(RELATIVES), enumerate(TOPICS))
        for who, what, when in product(people, deeds, TIMES)
    ]
    sentences, topics, genders = zip(*rows, strict=True)
    x, y, s = embed(list(sentences)), torch.tensor(topics), torch.tensor(genders)
    train, test = torch.randperm(len(x)).chunk(2)

    censor = infocensor.Censor(nn.Sequential(nn.Linear(x.shape[1], 64), nn.ReLU()), 64, dim=8)
    head, penalty = nn.Linear(8, len(TOPICS)), infocensor.InfoCensorLoss(lambda_=0.5, kappa=0.5)
    optimiser = torch.optim.Adam([*censor.parameters(), *head.parameters()], 2e-3)
    for _ in range(600):
        batch = train[torch.randperm(len(train))[:128]]
        gaussian = censor.distribution(x[batch])
        z = gaussian.sample()
        logits = head(z)
        loss = nn.functional.cross_entropy(logits, y[batch]) + penalty(
            gaussian, z, logits, s[batch]
        )
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()

    with torch.no_grad():
        released, gaussian = censor.eval()(x[test]), censor.distribution(x[test])
    before, after = (
        infocensor.audit(v, {"gender": s[test]}).attributes["gender"] for v in (x[test], released)
    )
    return {
        "topic accuracy": float((head(released).argmax(1) == y[test]).float().mean()),
        "attack before": before.best_attack.accuracy,
        "attack after": after.best_attack.accuracy,
        "certified": infocensor.certify(gaussian.mean, gaussian.scale, s[test]).upper_bound,
    }


if __name__ == "__main__":
    for name, value in main().items():
        print(f"{name}: {value:.1%}")
