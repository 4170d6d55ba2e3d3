"""The glossary at the end of the HTML page and of the model card."""

TERMS = {
    "Release": "The numbers that leave the client for one record. With fresh noise, each further "
    "release of the same record leaks more.",
    "Records of a person": "Different records, which a server can link and combine. Together they "
    "leak more than one does, even with no noise. Each person then counts once.",
    "Attribute": "What must stay hidden. Each of its values is a class.",
    "Accuracy": "The share of people whose class an attacker infers correctly.",
    "Balanced accuracy": "The same, with every class counted alike. It shows a small group that "
    "can be singled out, which plain accuracy hides.",
    "Exposure": "TPR − FPR at about 1% FPR: the share of one class that an attacker identifies "
    "(true positive rate), less the share of the others that it flags by mistake (false positive "
    "rate). It shows the few who can be identified with confidence, whom an average hides.",
    "Cut": "For ordered classes such as age bands, a question such as '40 or more?'. It can be "
    "easy to answer although the exact band is not.",
    "Chance": "What an attacker gets with no release at all. In accuracy that is the "
    "majority-class baseline, and in balanced accuracy one over the number of classes.",
    "Budget and pass threshold": "The budget is how many percentage points an attacker may gain. "
    "The pass threshold is chance plus the budget.",
    "Best attack": "The strongest of our attackers, chosen on validation rows and scored once on "
    "test rows. The true leak is at least this. In brackets is its confidence interval: the range "
    "that sampling error allows.",
    "Certificate": "A mathematical ceiling on every attacker, known or not, under the stated "
    "conditions. It is vacuous when it is so near 100% that it rules out nothing.",
    "Confidence": "How often an interval or a bound that is computed this way holds, over samples.",
    "New record": "One from the same population as the audited rows, and not used in training.",
    "Task label alone": "How well the attribute can be guessed from the true target alone. A "
    "prediction that is sometimes wrong may leak less.",
    "Raw input": "The same attack on the record without any protection, for comparison.",
    "Undefended model": "The same network, trained for the task alone.",
    "Noiseless mean": "An attack on the release without its noise, which many releases approach.",
    "Neighbours kept": "k-NN recall@10: the share of a record's ten nearest records, by cosine, "
    "that are still its ten nearest once all are released. It falls as the pool of records grows.",
    "F1": "How well the predicted words match the true ones. It is the harmonic mean of precision "
    "(the share of predicted words that are right) and recall (the share of true words found).",
    "Top 1 of N": "How often the attacker's first choice among N candidates is the right one.",
    "Recall": "The share of one class that the attacker recognises.",
    "AUC": "How often the attacker ranks a person of one kind above a person of the other. A "
    "half is chance.",
}
