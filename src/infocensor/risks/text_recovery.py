"""Text recovery: which words of a text can the server read from its release?

The adversary knows some texts with their releases, as anyone with the encoder does (Song and
Raghunathan, CCS 2020). A linear model proposes words. Trees then check how much of the release each
proposed word explains beside the others, which removes synonyms of the true words. The order of the
words is not attacked.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, normalize

from infocensor.attacks.attacker import attacker_view
from infocensor.data.dataset import AttackRows
from infocensor.models.layers import Adam
from infocensor.models.release import Release
from infocensor.risks.results import NotTested, RecoveredWords, Risk, RiskResult
from infocensor.support.randomness import seeded
from infocensor.support.statistics import ratio_interval

# Chinese, Japanese and Thai are written without spaces, so each of their characters is a word.
_UNSPACED = r"\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
# The vowel signs of Indian scripts are not word characters to Python.
_WORD = rf"[{_UNSPACED}]|(?:[^\W{_UNSPACED}]|[\u0900-\u0963\u0966-\u0dff]){{2,}}"

# The attacker learns a word if this many of its texts hold it.
MIN_TEXTS_WITH_WORD = 3
MAX_WORDS, MAX_TRAINING_ROWS, MAX_SCORED_ROWS = 5_000, 15_000, 3_000
# A real adversary can encode as many texts as it likes. With fewer texts than this, or with a
# vocabulary that covers less than this share of the words, ours would understate what it learns.
ENOUGH_TEXTS, ENOUGH_COVERAGE = 1_000, 0.5
EPOCHS, BATCH_ROWS = 3, 256
# For each text, so many words are proposed for each that it holds on average, within this range.
PROPOSALS_PER_WORD, PROPOSALS = 4, (24, 96)
EXAMPLES = 5


class _Words(NamedTuple):
    """Which content words each text holds."""

    # A sparse (texts, words) matrix of zeros and ones. The attacker's vocabulary comes first.
    matrix: Any
    names: NDArray[np.str_]
    vocabulary_size: int

    def known(self, rows: Tensor) -> Any:
        """Returns the sparse matrix of these rows, for the attacker's vocabulary."""
        return self.matrix[rows.numpy()][:, : self.vocabulary_size]

    def dense(self, rows: Tensor) -> Tensor:
        return torch.from_numpy(self.known(rows).toarray())

    def counts(self, rows: Tensor) -> Tensor:
        """Returns how many content words each text holds, in the vocabulary or not."""
        return torch.from_numpy(self.matrix[rows.numpy()].getnnz(1))


class _Guesses(NamedTuple):
    """Proposed words for some texts, as (texts, proposals) tensors."""

    words: Tensor
    scores: Tensor
    is_right: Tensor


def _content_words(texts: Sequence[str], train: Tensor) -> _Words | None:
    """Finds all words but English stop words. Returns None if too few of them recur."""
    from sklearn.feature_extraction.text import CountVectorizer

    counter = CountVectorizer(
        token_pattern=_WORD, stop_words="english", binary=True, dtype=np.float32
    )
    if not any(map(counter.build_analyzer(), texts)):
        return None
    matrix = counter.fit_transform(texts)
    frequencies = matrix[train.numpy()].getnnz(0)
    order = np.argsort(-frequencies, kind="stable")
    size = min(int((frequencies >= MIN_TEXTS_WITH_WORD).sum()), MAX_WORDS)
    return _Words(matrix[:, order], counter.get_feature_names_out()[order], size) if size else None


class _Attacker:
    """Linear models from whitened releases to words, and from words to releases."""

    def __init__(self, features: Tensor, words: _Words, train: Tensor) -> None:
        self.features, self.words = features, words
        known = words.known(train)
        self.frequencies = torch.from_numpy(known.getnnz(0)).float()
        self.shares = self.frequencies / len(train)
        # The features are centred, so these sums need no centring of the words.
        sums = torch.from_numpy(known.T @ features[train].numpy())
        self.directions = normalize(sums, dim=1)
        scatter = torch.from_numpy((known.T @ known).toarray())
        scatter.addr_(self.frequencies, self.shares, alpha=-1).diagonal().add_(1)
        self.word_vectors = torch.linalg.solve(scatter, sums)
        self.weight, self.bias = self._logistic_regression(train)
        wanted = round(PROPOSALS_PER_WORD * float(self.shares.sum()))
        self.proposals = min(int(np.clip(wanted, *PROPOSALS)), words.vocabulary_size)

    def _logistic_regression(self, train: Tensor) -> tuple[Tensor, Tensor]:
        """Trains a classifier for each word, starting from the mean of the texts that hold it."""
        # A strong start suits an embedding. A narrow release can hold few words, so starts weaker.
        strength = 1.5 * min(1.0, self.features.shape[1] / 100)
        weight = (strength * self.directions).requires_grad_()
        bias = (self.shares.log() - 2 * strength).requires_grad_()
        optimisers = Adam([weight], lr=3e-3), Adam([bias], lr=2e-2)
        for _ in range(EPOCHS):
            for batch in train[torch.randperm(len(train))].split(BATCH_ROWS):
                logits = torch.addmm(bias, self.features[batch], weight.T)
                weight.grad = bias.grad = None
                loss = binary_cross_entropy_with_logits(
                    logits, self.words.dense(batch), reduction="sum"
                )
                torch.autograd.backward(loss)
                for optimiser in optimisers:
                    optimiser.step()
        return weight.detach(), bias.detach()

    def _propose(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        released = self.features[rows]
        logits, words = torch.addmm(self.bias, released, self.weight.T).topk(self.proposals)
        vectors, likely = self.word_vectors[words], logits.sigmoid()
        overlaps = vectors @ vectors.mT
        along = vectors @ (released + self.shares @ self.word_vectors)[:, :, None]
        squares = overlaps.diagonal(0, 1, 2).clamp_min(1e-9)
        # What each word explains that the other likely words do not.
        explained = (along - overlaps @ likely[:, :, None])[:, :, 0] + likely * squares
        ridge = (released.shape[1] / 20) * torch.eye(self.proposals)
        evidence = [
            logits,
            explained / squares.sqrt(),
            explained / squares,
            torch.linalg.solve(overlaps + ridge, along)[:, :, 0],
            self.frequencies[words],
            squares,
            (released @ self.directions.T).gather(1, words),
            likely.sum(1, keepdim=True).expand_as(likely),
        ]
        return words, torch.stack(evidence, 2), self.words.dense(rows).gather(1, words).bool()

    def propose(self, rows: Tensor) -> tuple[Tensor, ...]:
        """Returns each text's likeliest words, the evidence for each, and which are right."""
        chunks = map(self._propose, rows.split(BATCH_ROWS))
        return tuple(torch.cat(parts) for parts in zip(*chunks, strict=True))


def _attack(features: Tensor, words: _Words, rows: AttackRows, seed: int) -> list[_Guesses]:
    """Returns the attack's guesses for the validation rows, and for the test rows."""
    from sklearn.ensemble import HistGradientBoostingClassifier

    attacker = _Attacker(features, words, rows.train)
    proposed = [attacker.propose(part) for part in (rows.validation, rows.test)]
    _, evidence, is_right = proposed[0]
    trees = HistGradientBoostingClassifier(
        max_iter=60,
        learning_rate=0.15,
        max_leaf_nodes=12,
        min_samples_leaf=100,
        early_stopping=False,
        random_state=seed,
    )
    trees.fit(evidence.flatten(0, 1).numpy(), is_right.flatten().numpy())
    return [
        _Guesses(
            candidates,
            torch.from_numpy(trees.decision_function(evidence.flatten(0, 1).numpy())).view_as(
                is_right
            ),
            is_right,
        )
        for candidates, evidence, is_right in proposed
    ]


def _commonest_words(words: _Words, rows: Tensor) -> _Guesses:
    """Returns the baseline's guesses, which are the same for every text."""
    ranks = torch.arange(min(words.vocabulary_size, 500)).expand(len(rows), -1)
    return _Guesses(ranks, -ranks.double(), words.dense(rows).gather(1, ranks).bool())


def _best_threshold(guesses: _Guesses, true_words: int) -> tuple[float, float]:
    """Returns the highest F1 that any threshold on the scores gives, and that threshold."""
    scores, order = guesses.scores.flatten().sort(descending=True)
    guessed = torch.arange(1, len(scores) + 1)
    f1 = 2 * guesses.is_right.flatten()[order].cumsum(0) / (guessed + true_words)
    # A threshold cannot fall between two equal scores.
    f1[:-1][scores[:-1] == scores[1:]] = 0
    return float(f1.max()), float(scores[f1.argmax()])


def _examples(words: _Words, rows: Tensor, guessed: Sequence[Tensor]) -> list[RecoveredWords]:
    examples = []
    for row, guess in zip(rows.tolist(), guessed, strict=False):
        true, ours = set(words.names[words.matrix[row].indices]), set(words.names[guess.tolist()])
        right, wrong, missed = (
            tuple(sorted(part)) for part in (ours & true, ours - true, true - ours)
        )
        examples.append(RecoveredWords(right=right, wrong=wrong, missed=missed))
    return examples


def _caveat(words: _Words, rows: AttackRows) -> str | None:
    if len(rows.train) < ENOUGH_TEXTS:
        return (
            f"the attacker learnt from only {len(rows.train):,} texts, and a real one can encode "
            f"many more. Give about {2 * ENOUGH_TEXTS:,} texts or more"
        )
    coverage = words.known(rows.test).nnz / max(1, int(words.counts(rows.test).sum()))
    if coverage < ENOUGH_COVERAGE:
        return (
            f"only {coverage:.0%} of the words recur often enough for the attacker to learn them. "
            "Give more texts"
        )
    return None


def _sample(rows: Tensor, limit: int) -> Tensor:
    return rows[torch.randperm(len(rows))[:limit]]


def text_recovery(
    releases: Release,
    texts: Sequence[str],
    rows: AttackRows,
    people: NDArray[np.intp],
    *,
    confidence: float,
    seed: int,
    show_words: bool = False,
) -> RiskResult:
    """Returns the attack's micro F1 against all content words of the test rows' texts."""
    with seeded("text recovery", seed):
        limits = MAX_TRAINING_ROWS, MAX_SCORED_ROWS, MAX_SCORED_ROWS
        sample = list(map(_sample, rows, limits))
        used, sizes = torch.cat(sample), [len(part) for part in sample]
        rows = AttackRows(*torch.arange(len(used)).split(sizes))
        words = _content_words([texts[row] for row in used.tolist()], rows.train)
        if words is None or not all(words.known(part).nnz for part in rows):
            return NotTested(not_tested="too few words recur in these texts")
        draw = attacker_view(Release(releases.once()[used]), rows.train, whiten=True)
        attack = _attack(draw(torch.arange(len(used))), words, rows, seed)
    baseline = [_commonest_words(words, part) for part in (rows.validation, rows.test)]
    validation_words, test_people = (
        int(words.counts(rows.validation).sum()),
        people[used[rows.test].numpy()],
    )

    def scored(validation: _Guesses, test: _Guesses) -> Risk:
        _, threshold = _best_threshold(validation, validation_words)
        is_guessed = test.scores >= threshold
        hits = (is_guessed & test.is_right).sum(1)
        attempts = is_guessed.sum(1) + words.counts(rows.test)
        f1 = ratio_interval(2 * hits.numpy(), attempts.numpy(), test_people, confidence)
        guessed = [test.words[row][is_guessed[row]] for row in range(min(EXAMPLES, len(hits)))]
        return Risk(
            **f1._asdict(),
            baseline=f1.value,
            people=len(np.unique(test_people)),
            examples=tuple(_examples(words, rows.test, guessed)) if show_words else (),
            caveat=_caveat(words, rows),
        )

    # An attacker can always fall back on the commonest words.
    guessing = scored(*baseline)
    best = max(guessing, scored(*attack), key=lambda risk: risk.value)
    return best.model_copy(update={"baseline": guessing.value})
